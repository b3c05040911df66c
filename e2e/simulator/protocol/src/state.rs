//! A snapshot of the node, as the libraries read it and `nvidia-sim state` prints it.

use std::collections::BTreeMap;
use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Health, InstanceId, Mig, Model};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct State {
    pub loaded: bool,
    pub driver_version: DriverVersion,
    pub gpus: Vec<Gpu>,
    pub mps_servers: Vec<MpsServer>,
    /// The PIDs that `terminate_client` has ended, oldest first.
    pub terminated_clients: Vec<u32>,
    /// The PIDs of MPS clients that exited with work in flight, which can wreck a real server.
    pub clients_killed_at_work: Vec<u32>,
}

impl State {
    pub fn is_faulted(&self, server: u32) -> bool {
        (self.mps_servers.iter()).any(|running| running.pid == server && running.faulted)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Gpu {
    pub index: usize,
    pub minor: u32,
    pub uuid: String,
    pub model: Model,
    pub compute_mode: ComputeMode,
    pub timeslice: Timeslice,
    pub setting_changes: u32,
    pub faults: Vec<Fault>,
    pub vgpu: bool,
    pub mig: Mig,
    pub health: Health,
    /// Held by processes and MPS servers; the driver's reserve is not included.
    #[serde(rename = "usedMiB")]
    pub used_mib: u64,
    /// How long it has spent paging, because the memory of its busy processes did not fit.
    pub thrashed_ms: u64,
    pub processes: Vec<Process>,
    /// The PID and the MiB of each process that only draws.
    pub drawing: Vec<(u32, u64)>,
}

impl Gpu {
    pub fn pci_bus(&self) -> u32 {
        0x18 + u32::try_from(self.index).expect("a node has few GPUs") * 4
    }

    pub fn pci_bus_id(&self) -> String {
        format!("00000000:{:02X}:00.0", self.pci_bus())
    }

    /// The machine has two sockets, and the first has the first half of its `gpus`.
    pub fn numa_node(&self, gpus: usize) -> u32 {
        (self.index >= gpus.div_ceil(2)).into()
    }

    pub fn has_nvlink_to(&self, other: &Self) -> bool {
        match (self.model, other.model) {
            (Model::H100, Model::H100) => true,
            (Model::A100, Model::A100) => self.index / 2 == other.index / 2,
            _ => false,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Process {
    pub pid: u32,
    pub uid: u32,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: u64,
    #[serde(rename = "managedMiB")]
    pub managed_mib: u64,
    /// The GPU time that its kernels have had.
    pub busy_ms: u64,
    /// The percentage of its device's time that they had in the last fifth of a second.
    pub utilization: u32,
    /// The PID of its MPS server.
    pub server: Option<u32>,
    pub instance: Option<InstanceId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MpsServer {
    pub pid: u32,
    pub uid: u32,
    /// The PID of the control daemon that started it.
    pub daemon: u32,
    pub multi_user: bool,
    /// The UUIDs of its GPUs or MIG devices.
    pub gpus: Vec<String>,
    pub faulted: bool,
    pub defaults: MpsDefaults,
    pub clients: Vec<u32>,
}

impl MpsServer {
    /// What a server takes on each of its GPUs.
    pub const MEMORY_MIB: u64 = 28;
}

/// The limits that a server gives to each of its clients.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MpsDefaults {
    pub active_thread_percentage: f64,
    /// By GPU UUID.
    #[serde(rename = "pinnedMemoryLimitsMiB")]
    pub pinned_memory_limits_mib: BTreeMap<String, u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ComputeMode {
    Default,
    Prohibited,
    ExclusiveProcess,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Timeslice {
    Default,
    Short,
    Medium,
    Long,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    SetTimeslice,
    SetComputeMode,
    MpsServer,
    CreateComputeInstance,
    /// A client with no context holds the GPU and its instances, as DCGM can.
    Monitored,
    /// A dead process's memory stays taken for half a second.
    SlowFree,
    /// An MPS client that dies with work in flight faults the server's other clients.
    FragileMps,
}

/// A version such as `580.95.05`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DriverVersion(String);

impl DriverVersion {
    /// The newest CUDA that this driver runs, as 1000 × major + 10 × minor.
    pub fn cuda(&self) -> i32 {
        match self.branch() {
            ..550 => 12_020,
            550..570 => 12_040,
            570..580 => 12_080,
            580.. => 13_000,
        }
    }

    /// r550 lacks it and r580 has it; r570 is a guess at the first branch that does.
    pub fn has_multi_user_mps(&self) -> bool {
        self.branch() >= 570
    }

    /// r550's clients need their server's `/dev/shm`, and r580's do not. Those between are taken to.
    pub fn shares_shm_under_mps(&self) -> bool {
        self.branch() < 580
    }

    fn branch(&self) -> u32 {
        let branch = self.0.split('.').next().and_then(|n| n.parse().ok());
        branch.expect("a version is checked when it is parsed")
    }
}

impl FromStr for DriverVersion {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let valid = text.contains('.') && text.split('.').all(|n| n.parse::<u32>().is_ok());
        let version = valid.then(|| Self(text.to_owned()));
        version.ok_or("expected a version such as 580.95.05")
    }
}

impl fmt::Display for DriverVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

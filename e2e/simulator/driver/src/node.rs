//! The kernel module's rules, with no I/O. This file has the GPUs and their settings.

mod contexts;
mod health;
mod meter;
mod mig;
mod servers;

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use nvidia_sim_protocol::{
    ComputeMode, Control, Device, DriverVersion, Event, Fault, Gpu, Health, MIB, Mig, Model,
    Refusal, State, Target, Timeslice,
};
use uuid::Uuid;

use crate::engine::SAMPLE_PERIOD;
use contexts::Context;
use meter::Meter;
use servers::Server;

/// The real driver's limit.
pub const MOST_GPUS: usize = 32;

type Result<T> = std::result::Result<T, Refusal>;

/// One connection to the module.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Caller {
    pub connection: usize,
    pub pid: u32,
    pub uid: u32,
}

pub struct Node {
    name: String,
    pub version: DriverVersion,
    /// Their memory and processes are worked out only for a [`State`].
    gpus: Vec<Gpu>,
    contexts: BTreeMap<(Target, Caller), Context>,
    /// The bytes of dead processes that are still taken, and for how much longer.
    unfreed: Vec<(Target, u64, Duration)>,
    servers: BTreeMap<Caller, Server>,
    /// By GPU.
    thrashed: Vec<Duration>,
    /// By GPU.
    meters: Vec<Meter>,
    until_sample: Duration,
    /// All there have been, oldest first.
    pub events: Vec<Event>,
    terminated_clients: Vec<u32>,
    clients_killed_at_work: Vec<u32>,
}

impl Node {
    pub fn new(name: &str, models: &[Model], version: DriverVersion) -> Self {
        let mut node = Self {
            name: name.to_owned(),
            version,
            gpus: Vec::new(),
            contexts: BTreeMap::new(),
            unfreed: Vec::new(),
            servers: BTreeMap::new(),
            thrashed: Vec::new(),
            meters: Vec::new(),
            until_sample: SAMPLE_PERIOD,
            events: Vec::new(),
            terminated_clients: Vec::new(),
            clients_killed_at_work: Vec::new(),
        };
        node.fit(models);
        node
    }

    /// Replaces the cards of a node that nothing is using.
    pub fn fit(&mut self, models: &[Model]) {
        // Minors are the indexes rotated by one, so that taking one for the other finds the wrong
        // GPU, or none when there is only one.
        let minors = (0..).take(models.len().max(2)).cycle().skip(1);
        let gpu = |(index, (&model, minor))| Gpu {
            index,
            minor,
            uuid: uuid("GPU", (&self.name, index, model)),
            model,
            compute_mode: ComputeMode::Default,
            timeslice: Timeslice::Default,
            setting_changes: 0,
            faults: Vec::new(),
            vgpu: false,
            mig: Mig::default(),
            health: Health::default(),
            used_mib: 0,
            thrashed_ms: 0,
            processes: Vec::new(),
            drawing: Vec::new(),
        };
        self.gpus = models.iter().zip(minors).enumerate().map(gpu).collect();
        self.thrashed = vec![Duration::ZERO; models.len()];
        self.meters = vec![Meter::default(); models.len()];
    }

    pub fn state(&self, loaded: bool) -> State {
        let gpu = |gpu: &Gpu| Gpu {
            used_mib: self.used_bytes(|on| on.gpu == gpu.index).div_ceil(MIB),
            thrashed_ms: milliseconds(self.thrashed[gpu.index]),
            processes: self.processes(gpu.index),
            ..gpu.clone()
        };
        State {
            loaded,
            driver_version: self.version.clone(),
            gpus: self.gpus.iter().map(gpu).collect(),
            mps_servers: self.describe_servers(),
            terminated_clients: self.terminated_clients.clone(),
            clients_killed_at_work: self.clients_killed_at_work.clone(),
        }
    }

    /// Forgets what a real driver forgets when it is unloaded. Only Ampere stores its MIG mode.
    pub fn reboot(&mut self) {
        self.contexts.clear();
        self.unfreed.clear();
        self.servers.clear();
        for gpu in &mut self.gpus {
            gpu.compute_mode = ComputeMode::Default;
            gpu.timeslice = Timeslice::Default;
            gpu.mig.pending &= gpu.model == Model::A100;
            reset(gpu);
        }
    }

    pub fn control(&mut self, gpu: usize, control: Control) -> Result<()> {
        self.gpu_mut(gpu)?;
        match control {
            Control::EnableMig => self.force_mig_mode(gpu, true)?,
            Control::DisableMig => self.force_mig_mode(gpu, false)?,
            Control::CreateInstance {
                profile,
                start,
                bare,
            } => self.create_by_name(gpu, &profile, start, bare)?,

            Control::DelayMig { milliseconds } => self.gpus[gpu].mig.delay_ms = milliseconds,
            Control::Xid {
                number,
                instance,
                fault_mps,
            } => {
                if fault_mps {
                    self.fault_servers(gpu, instance, false);
                }
                self.raise_xid(gpu, number, instance);
            }
            Control::EccError { double } => self.raise_ecc_error(gpu, double),
            Control::Recovery { action } => self.recommend(gpu, action),
            Control::Fabric { state } => self.gpus[gpu].health.fabric = state,
            Control::Virtualize => self.gpus[gpu].vgpu = true,
            Control::Draw { pid, mib } => {
                let drawing = &mut self.gpus[gpu].drawing;
                drawing.retain(|(other, _)| *other != pid);
                drawing.extend((mib > 0).then_some((pid, mib)));
            }
            Control::Lose => self.lose(gpu),
            Control::Heal => self.gpus[gpu].health = Health::default(),
            Control::Reset => {
                self.ensure_idle(|on| on.gpu == gpu)?;
                reset(&mut self.gpus[gpu]);
            }
            Control::FaultMps { stuck } => self.fault_servers(gpu, None, stuck),
        }
        Ok(())
    }

    pub fn set_compute_mode(&mut self, gpu: usize, mode: ComputeMode) -> Result<()> {
        let suits_mig = mode == ComputeMode::Default;
        self.change(gpu, Fault::SetComputeMode, suits_mig)?
            .compute_mode = mode;
        Ok(())
    }

    pub fn set_timeslice(&mut self, gpu: usize, timeslice: Timeslice) -> Result<()> {
        self.change(gpu, Fault::SetTimeslice, false)?.timeslice = timeslice;
        Ok(())
    }

    /// Counts a change to a setting and returns the GPU to make it on, unless it has the fault.
    fn change(&mut self, gpu: usize, unless: Fault, suits_mig: bool) -> Result<&mut Gpu> {
        let gpu = self.reachable(gpu)?;
        if gpu.faults.contains(&unless) || (gpu.mig.enabled && !suits_mig) {
            return Err(Refusal::NotSupported);
        }
        gpu.setting_changes += 1;
        Ok(gpu)
    }

    pub fn gpu_mut(&mut self, gpu: usize) -> Result<&mut Gpu> {
        self.gpus.get_mut(gpu).ok_or(Refusal::NoSuchGpu)
    }

    fn reachable(&mut self, gpu: usize) -> Result<&mut Gpu> {
        let gpu = self.gpu_mut(gpu)?;
        (!gpu.health.lost).then_some(gpu).ok_or(Refusal::Lost)
    }

    fn device(&self, target: Target) -> Result<Device> {
        let gpu = self.gpus.get(target.gpu).ok_or(Refusal::NoSuchGpu)?;
        if gpu.health.lost {
            return Err(Refusal::Lost);
        }
        gpu.device(target.instance).ok_or(Refusal::Unavailable)
    }
}

fn reset(gpu: &mut Gpu) {
    gpu.health = Health::default();
    gpu.mig.instances.clear();
    gpu.mig.enabled = gpu.mig.pending;
}

fn milliseconds(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

fn uuid(kind: &str, seed: impl Hash) -> String {
    let half = |which: u8| {
        // `new` always uses the same keys, unlike the hasher of a map.
        let mut hasher = DefaultHasher::new();
        (&seed, which).hash(&mut hasher);
        hasher.finish()
    };
    format!("{kind}-{}", Uuid::from_u64_pair(half(0), half(1)))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    pub fn node(name: &str, gpus: usize) -> Node {
        Node::new(name, &vec![Model::H100; gpus], "580.95.05".parse().unwrap())
    }

    #[test]
    fn minors_are_distinct_and_differ_from_indexes() {
        for count in 1..=8 {
            let gpus = node("a", count).gpus;
            assert!(gpus.iter().all(|gpu| gpu.minor as usize != gpu.index));
            assert_eq!(
                BTreeSet::from_iter(gpus.iter().map(|gpu| gpu.minor)).len(),
                count
            );
        }
    }

    #[test]
    fn uuids_depend_on_the_node_and_the_card_alone() {
        let uuid = |name, index: usize| node(name, 2).gpus.remove(index).uuid;
        assert_eq!(uuid("a", 0), uuid("a", 0));
        assert_ne!(uuid("a", 0), uuid("a", 1));
        assert_ne!(uuid("a", 0), uuid("b", 0));
    }
}

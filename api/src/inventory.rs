//! What a node has, as its plugin found it.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Bytes, GpuUuid, Mig, MigProfile};

/// A node's NVIDIA driver and GPUs. Both fields are absent while the node has no driver.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Inventory {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub driver: Option<Driver>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<Gpu>,
    /// By product name, for the GPUs that have MIG.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub mig_profiles: BTreeMap<String, Vec<MigProfile>>,
    /// Why the driver, or some GPU, is not listed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

impl Inventory {
    /// The `problem` of a node whose driver has never answered. It is also why GPUs are unhealthy
    /// once their driver has stopped answering.
    pub const HANGS: &str = "a call to the NVIDIA driver hangs";

    /// Adds reserved memory back to the bookable memory. A grant is checked against this, since it
    /// may be older than the reservation.
    #[must_use]
    pub fn without_reservations(mut self) -> Self {
        for gpu in &mut self.gpus {
            gpu.bookable_memory =
                gpu.bookable_memory + gpu.reserved_memory.take().unwrap_or_default();
        }
        self
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Driver {
    pub version: Version,
    pub cuda_version: Version,
    /// Whether the MPS programs are installed.
    pub mps: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Gpu {
    pub uuid: GpuUuid,
    #[schemars(with = "i32")]
    pub index: u32,
    pub product_name: String,
    pub brand: String,
    pub architecture: String,
    pub cuda_compute_capability: Version,
    pub pci_bus_id: String,
    /// The PCIe root complex above it, such as `pci0000:00`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pcie_root: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>")]
    pub numa_node: Option<u32>,
    /// The indexes of the GPUs that it reaches over NVLink, directly or through a switch.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<i32>")]
    pub nvlink_peers: Vec<u32>,
    pub memory: Bytes,
    /// The memory less what the driver and an MPS server keep for themselves, and less any reserve.
    pub bookable_memory: Bytes,
    /// What an admin has reserved for processes that have no claim.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reserved_memory: Option<Bytes>,
    /// Why it takes no MPS claims, even if the driver has MPS.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub no_mps: Option<String>,
    /// Why it takes no claims that set a time-slice interval.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub no_interval: Option<String>,
    /// `None` on a GPU without MIG.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mig: Option<Mig>,
    /// What is wrong with it. While anything is, it takes no new claims.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unhealthy: Option<String>,
    /// A process that no claim accounts for runs on it, and exceeds any reserved memory. While one
    /// does, it takes no new claims.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub used_from_outside: bool,
    /// Why an MPS daemon on it cannot serve. Meanwhile it takes no new claims, except for MIG
    /// instances.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mps_failure: Option<String>,
}

impl Gpu {
    /// How `unhealthy` begins while the GPU waits for NVIDIA's fabric manager.
    pub const NO_FABRIC: &str = "its NVLink fabric is not ready";

    /// The GPU's name in an allocation.
    pub fn device_name(&self) -> String {
        format!("gpu-{}", self.index)
    }
}

/// A dotted version, spelled as NVIDIA spells it: `580.82.07`, `9.0`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Version(String);

impl Version {
    /// The first driver branch whose MPS clients have been seen to do without their server's `/dev/shm`.
    pub const FIRST_WITH_OWN_SHM: u64 = 580;

    pub fn new(version: impl Into<String>) -> Self {
        Self(version.into())
    }

    /// Whether this driver's MPS clients must have their server's `/dev/shm`.
    pub fn mps_shares_shm(&self) -> bool {
        self.parts()[0] < Self::FIRST_WITH_OWN_SHM
    }

    /// Major, minor and patch. A part that is missing is 0.
    pub fn parts(&self) -> [u64; 3] {
        let mut parts = self.0.split('.').map(|part| part.parse().unwrap_or(0));
        std::array::from_fn(|_| parts.next().unwrap_or(0))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

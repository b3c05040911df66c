//! What a node has, as its plugin found it.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Bytes, GpuUuid, Mig, MigProfile};

/// A node's NVIDIA driver and GPUs. Both are absent while the driver is.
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
    /// The memory less what the driver and an MPS server keep for themselves.
    pub bookable_memory: Bytes,
    /// `None` on a GPU without MIG.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mig: Option<Mig>,
    /// What is wrong with it. While anything is, it takes no new claims.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unhealthy: Option<String>,
    /// A process that no claim accounts for runs on it. While one does, it takes no new claims.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub used_from_outside: bool,
    /// Why an MPS daemon on it cannot serve. Meanwhile it takes no new claims, but for MIG instances.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mps_failure: Option<String>,
}

impl Gpu {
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
    pub fn new(version: impl Into<String>) -> Self {
        Self(version.into())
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

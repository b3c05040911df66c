//! MIG: the partitions that a GPU can be cut into, and the ones that exist.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Bytes, Percent};

/// One shape of partition, as NVML describes it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct MigProfile {
    /// Such as `1g.10gb`.
    pub name: String,
    /// What one instance can use.
    pub memory: Bytes,
    /// Its part of the GPU's compute slices, rounded down.
    pub compute: Percent,
    /// How many memory slices it covers.
    #[schemars(with = "i32")]
    pub size: u8,
    /// The memory slices at which it can start.
    #[schemars(with = "Vec<i32>")]
    pub starts: Vec<u8>,
    /// The most instances of it on one GPU. Media engines make this fewer than `starts`.
    #[schemars(with = "i32")]
    pub most: u8,
}

/// Where on a GPU an instance lies. Its IDs and its UUID change when it is made again; this does not.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
pub struct MigPlacement {
    pub profile: String,
    #[schemars(with = "i32")]
    pub start: u8,
    #[schemars(with = "i32")]
    pub size: u8,
}

impl MigPlacement {
    pub fn overlaps(&self, other: &Self) -> bool {
        let end = |placement: &Self| placement.start.saturating_add(placement.size);
        self.start < end(other) && other.start < end(self)
    }
}

impl fmt::Display for MigPlacement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at slice {}", self.profile, self.start)
    }
}

/// What an admin has decided about a GPU that has MIG. Aliquot's own changes never show here.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Mig {
    pub mode: MigMode,
    /// The instances that an admin made. Each is offered as it is, and never destroyed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub instances: Vec<MigPlacement>,
    /// The admin's instances that no claim can use, since they have no compute instance or several.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unusable_instances: Vec<MigPlacement>,
    /// Why its mode cannot be changed, and no instance can be made on it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refusal: Option<String>,
}

impl Mig {
    /// The `refusal` of a vGPU, seen from inside its virtual machine.
    pub const VGPU: &str = "it is a vGPU, which only its host can partition";

    /// Records that the GPU refuses MIG changes, which fixes it in its current mode.
    pub fn refuse(&mut self, why: String, is_enabled: bool) {
        self.refusal.get_or_insert(why);
        if self.mode == MigMode::OnDemand {
            self.mode = if is_enabled {
                MigMode::On
            } else {
                MigMode::Off
            };
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum MigMode {
    /// While it is idle, the GPU can enter MIG mode and leave it.
    #[default]
    OnDemand,
    /// It stays in MIG mode: leaving needs a reset, is refused, or would destroy an admin's instances.
    On,
    /// It stays out of MIG mode, since entering needs a reset or is refused.
    Off,
}

//! MIG's profiles, and the instances that a GPU is cut into.

use serde::{Deserialize, Serialize};

use crate::Model;

/// The compute slices of each compute instance profile, by its index, which is also its id.
pub const COMPUTE_PROFILES: [u32; 5] = [1, 2, 3, 4, 7];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mig {
    pub enabled: bool,
    /// What `enabled` will be after a reset.
    pub pending: bool,
    pub instances: Vec<GpuInstance>,
    /// How long each call that changes any of the above takes.
    pub delay_ms: u64,
    /// Whether such a call is under way.
    pub changing: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GpuInstance {
    pub id: u32,
    /// Such as `1g.10gb`.
    pub profile: String,
    /// Its first memory slice.
    pub start: u32,
    pub compute_instances: Vec<ComputeInstance>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ComputeInstance {
    pub id: u32,
    pub slices: u32,
    pub uuid: String,
}

/// A compute instance, within its GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct InstanceId {
    pub gi: u32,
    pub ci: u32,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum MigChange {
    /// Replies with why the mode is only pending, if it is.
    SetMode(bool),
    /// Replies with its id.
    CreateGpuInstance {
        profile: u32,
        start: u32,
        size: u32,
    },
    /// Replies with its id.
    CreateComputeInstance {
        gi: u32,
        slices: u32,
    },
    DestroyComputeInstance(InstanceId),
    DestroyGpuInstance(u32),
}

#[derive(Clone, Copy)]
pub struct Profile {
    pub name: &'static str,
    pub memory_mib: u64,
    pub multiprocessors: u32,
    pub shape: Shape,
}

/// What a profile has in common with its like on other models.
#[derive(Clone, Copy)]
pub struct Shape {
    pub index: u32,
    pub id: u32,
    /// Compute slices.
    pub slices: u32,
    /// Memory slices.
    pub size: u32,
    pub starts: &'static [u32],
    pub most: u32,
}

const fn shape(
    index: u32,
    id: u32,
    [slices, size, most]: [u32; 3],
    starts: &'static [u32],
) -> Shape {
    Shape {
        index,
        id,
        slices,
        size,
        starts,
        most,
    }
}

const SHAPES: [Shape; 7] = [
    shape(0, 19, [1, 1, 7], &[0, 1, 2, 3, 4, 5, 6]),
    shape(7, 20, [1, 1, 1], &[0, 1, 2, 3, 4, 5, 6]),
    shape(9, 15, [1, 2, 4], &[0, 2, 4, 6]),
    shape(1, 14, [2, 2, 3], &[0, 2, 4]),
    shape(2, 9, [3, 4, 2], &[0, 4]),
    shape(3, 5, [4, 4, 1], &[0]),
    shape(4, 0, [7, 8, 1], &[0]),
];

impl Model {
    /// None for a model without MIG.
    pub fn profiles(self) -> impl Iterator<Item = Profile> {
        let sizes: &[_] = match self {
            Self::H100 => &[
                ("1g.10gb", 9984, 16),
                ("1g.10gb+me", 9984, 16),
                ("1g.20gb", 20_096, 26),
                ("2g.20gb", 20_096, 32),
                ("3g.40gb", 40_448, 60),
                ("4g.40gb", 40_448, 64),
                ("7g.80gb", 81_152, 132),
            ],
            Self::A100 => &[
                ("1g.5gb", 4864, 14),
                ("1g.5gb+me", 4864, 14),
                ("1g.10gb", 9856, 14),
                ("2g.10gb", 9856, 28),
                ("3g.20gb", 19_968, 42),
                ("4g.20gb", 19_968, 56),
                ("7g.40gb", 40_192, 98),
            ],
            Self::T4 | Self::GB10 => &[],
        };
        let profile = |(&(name, memory_mib, multiprocessors), shape)| Profile {
            name,
            memory_mib,
            multiprocessors,
            shape,
        };
        sizes.iter().zip(SHAPES).map(profile)
    }

    pub fn profile_with_id(self, id: u32) -> Option<Profile> {
        self.profiles().find(|profile| profile.shape.id == id)
    }

    pub fn profile_of(self, instance: &GpuInstance) -> Profile {
        let profile = self
            .profiles()
            .find(|profile| profile.name == instance.profile);
        profile.expect("an instance has one of its GPU's profiles")
    }
}

impl Profile {
    /// Those of a compute instance with this many slices. They come in pairs.
    pub fn multiprocessors_of(&self, slices: u32) -> u32 {
        self.multiprocessors * slices / self.shape.slices / 2 * 2
    }

    /// A GPU has one set of these, which goes to the `+me` profile or to the whole.
    pub fn has_media_engines(&self) -> bool {
        self.name.ends_with("+me") || self.shape.slices == 7
    }
}

impl Mig {
    pub fn instance(&self, id: u32) -> Option<&GpuInstance> {
        self.instances.iter().find(|instance| instance.id == id)
    }
}

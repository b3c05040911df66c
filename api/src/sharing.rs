//! The types that say how a GPU is shared. Every crate uses these.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Audience, GpuUuid, Interval, MpsClient};

/// The name of one way to hand a GPU out, without the settings that [`Sharing`] and [`Mode`] have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Strategy {
    Whole,
    TimeSlicing,
    #[serde(rename = "MPS")]
    Mps,
    #[serde(rename = "MIG")]
    Mig,
}

impl Strategy {
    pub const ALL: [Self; 4] = [Self::Whole, Self::TimeSlicing, Self::Mps, Self::Mig];

    /// Its spelling in configs, annotations, the catalog and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Whole => "Whole",
            Self::TimeSlicing => "TimeSlicing",
            Self::Mps => "MPS",
            Self::Mig => "MIG",
        }
    }
}

/// How one request's processes take turns on what it gets, which unlike a [`Mode`] does not say
/// whether that is a whole GPU, a share or a MIG instance.
///
/// `Mps` is [`MpsSettings`](crate::MpsSettings) in a config, and [`MpsClient`] in a grant. Grants
/// are stored, so no variant or field may be renamed.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(description = "How processes take turns on the request's GPUs.")]
pub enum Sharing<Mps = MpsClient> {
    TimeSlicing { interval: Interval },
    Mps(Mps),
}

impl Sharing {
    /// Whether it changes its GPUs' time slice.
    pub fn sets_interval(&self) -> bool {
        matches!(self, Self::TimeSlicing { interval } if *interval != Interval::Default)
    }
}

/// The state of a GPU that is in use, which unlike [`Sharing`] must be equal for all its requests.
///
/// `Mps` identifies the daemon: by default, its audience and its GPUs. The allocator uses cheaper
/// forms of that, and keeps the layout of the GPU's instances in `Mig`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mode<Mps = (Audience, BTreeSet<GpuUuid>), Mig = ()> {
    Whole,
    TimeSliced(Interval),
    /// Time-sliced, with managed memory.
    Managed(Interval),
    Mig(Mig),
    Mps(Mps),
}

impl<Mps, Mig> Mode<Mps, Mig> {
    pub fn strategy(&self) -> Strategy {
        match self {
            Self::Whole => Strategy::Whole,
            Self::TimeSliced(_) | Self::Managed(_) => Strategy::TimeSlicing,
            Self::Mig(_) => Strategy::Mig,
            Self::Mps(_) => Strategy::Mps,
        }
    }
}

//! What can be wrong with a GPU, and the events that tell of it.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Health {
    pub lost: bool,
    pub recovery: Recovery,
    pub corrected_errors: u32,
    pub uncorrected_errors: u32,
    pub remapping_failed: bool,
    pub fabric: Fabric,
}

/// How far the fabric manager has got with a GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Fabric {
    NotStarted,
    InProgress,
    Failed,
    #[default]
    Ready,
}

/// The values of `nvmlDeviceGpuRecoveryAction_t`.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, PartialOrd, Serialize, Deserialize, clap::ValueEnum,
)]
pub enum Recovery {
    #[default]
    None = 0,
    Reset = 1,
    Reboot = 2,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Event {
    pub gpu: usize,
    pub kind: EventKind,
    pub data: u32,
    /// A GPU instance's id.
    pub instance: Option<u32>,
}

/// With their bits in NVML's mask.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum EventKind {
    SingleBitEcc = 0x1,
    DoubleBitEcc = 0x2,
    Xid = 0x8,
    Recovery = 0x8000,
}

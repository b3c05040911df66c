//! The Multi-Process Service's two programs, with the classic (v2) interface.

mod commands;
pub mod control;
mod daemon;
pub mod server;

use std::collections::BTreeMap;

use nvidia_sim_protocol::MpsDefaults;
use serde::{Deserialize, Serialize};

pub const CONTROL_PROGRAM: &str = "nvidia-cuda-mps-control";
pub const SERVER_PROGRAM: &str = "nvidia-cuda-mps-server";

/// The daemon's defaults, or the copy that a server took of them when it started.
#[derive(Clone, Serialize, Deserialize)]
struct Settings {
    multi_user: bool,
    active_thread_percentage: f64,
    /// By ordinal, since the daemon never looks at the GPUs.
    memory_limits_mib: BTreeMap<usize, u64>,
}

impl Settings {
    /// The limits on a server that has these GPUs. Those for other ordinals are dropped.
    fn on(&self, uuids: &[String]) -> MpsDefaults {
        let limits = self.memory_limits_mib.iter();
        MpsDefaults {
            active_thread_percentage: self.active_thread_percentage,
            pinned_memory_limits_mib: limits
                .filter_map(|(&ordinal, &mib)| Some((uuids.get(ordinal)?.clone(), mib)))
                .collect(),
        }
    }
}

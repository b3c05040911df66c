//! What a daemon serves, and what makes a process its client.

use std::collections::BTreeMap;

use aliquot_api::{Bytes, GpuUuid, Percent};
use serde::{Deserialize, Serialize};

/// What a daemon serves, and the ceilings that it gives every client.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MpsPlan {
    /// Each GPU or MIG instance with its memory limit. Clients number the GPUs in this order.
    pub gpus: BTreeMap<GpuUuid, Option<Bytes>>,
    pub thread_percentage: Option<Percent>,
    /// The clients' UID, or `None` for a multi-user server.
    pub user: Option<u32>,
    /// Whether a server for root must be for root alone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub root_only: bool,
}

impl MpsPlan {
    /// The multi-user plan to prefer to this one. Its server runs as root too, and also admits the
    /// users that images name.
    pub fn opened_to_all_users(&self) -> Option<Self> {
        (self.user == Some(0) && !self.root_only).then(|| Self {
            user: None,
            ..self.clone()
        })
    }

    /// The variables that make a process a client under these limits, which can only lower the
    /// daemon's. GPUs go by ordinal, because drivers up to 550 ignore a limit that names a UUID.
    pub fn client_env(&self, pipe_dir: &str, log_dir: &str) -> Vec<String> {
        let mut env = vec![
            format!("CUDA_MPS_PIPE_DIRECTORY={pipe_dir}"),
            format!("CUDA_MPS_LOG_DIRECTORY={log_dir}"),
        ];
        if let Some(threads) = self.thread_percentage {
            env.push(format!(
                "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE={}",
                threads.get()
            ));
        }
        let limits: Vec<_> = self
            .memory_limits()
            .map(|(gpu, mib)| format!("{gpu}={mib}M"))
            .collect();
        if !limits.is_empty() {
            env.push(format!(
                "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT={}",
                limits.join(",")
            ));
        }
        env
    }

    /// Each GPU's ordinal, with its memory limit in MiB.
    pub(super) fn memory_limits(&self) -> impl Iterator<Item = (usize, u64)> {
        let limits = self.gpus.values().enumerate();
        limits.filter_map(|(ordinal, limit)| Some((ordinal, (*limit)?.as_mib())))
    }
}

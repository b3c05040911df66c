//! What a granted request needs done to its GPUs.

use std::collections::BTreeSet;

use aliquot_api::{GpuUuid, GrantedRequest, Interval, MpsClient, Sharing};
use aliquot_gpu::MpsPlan;
use serde::{Deserialize, Serialize};

/// A state to put GPUs in. Requests with equal needs share one setup.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Need {
    /// The default compute mode. The time slice is touched only if `interval` is not the default.
    TimeSlicing { gpu: GpuUuid, interval: Interval },
    /// Exclusive-process mode, and a daemon that serves `scope`.
    Mps { scope: String, plan: MpsPlan },
}

impl Need {
    pub fn of(request: &GrantedRequest) -> Vec<Self> {
        match &request.sharing {
            _ if request.admin => Vec::new(),
            Sharing::TimeSlicing { interval } => (request.gpus.keys().cloned())
                .map(|gpu| Self::TimeSlicing {
                    gpu,
                    interval: *interval,
                })
                .collect(),
            Sharing::Mps(client) => {
                let mut plan = client_plan(request, client);
                // A server has one ceiling, so a share's limits go to its own clients instead.
                if !request.whole {
                    plan.thread_percentage = None;
                    plan.gpus.values_mut().for_each(|limit| *limit = None);
                }
                vec![Self::Mps {
                    scope: client.audience.scope.clone(),
                    plan,
                }]
            }
        }
    }

    pub fn gpus(&self) -> BTreeSet<&GpuUuid> {
        match self {
            Self::TimeSlicing { gpu, .. } => [gpu].into(),
            Self::Mps { plan, .. } => plan.gpus.keys().collect(),
        }
    }

    /// Whether a later claim could use the same setup, and save much by it.
    pub fn is_worth_keeping(&self) -> bool {
        matches!(self, Self::Mps { scope, .. } if !scope.starts_with("claim/"))
    }
}

/// The GPUs and limits of each of an MPS request's processes.
pub fn client_plan(request: &GrantedRequest, client: &MpsClient) -> MpsPlan {
    let limits = (request.gpus.iter()).map(|(gpu, held)| (gpu.clone(), held.process_memory_limit));
    MpsPlan {
        gpus: limits.collect(),
        thread_percentage: client.thread_percentage,
        user: client.audience.user,
    }
}

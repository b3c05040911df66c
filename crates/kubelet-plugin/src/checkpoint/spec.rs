//! The state that a granted request's GPUs must be put in.

use std::collections::BTreeSet;

use aliquot_api::{GpuUuid, GrantedRequest, Interval, MigPlacement, MpsClient, Sharing};
use aliquot_gpu::MpsPlan;
use serde::{Deserialize, Serialize};

/// The desired state of some GPUs. Requests with equal specs share one setup.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum SetupSpec {
    /// The default compute mode. The time slice is touched only if `interval` is not the default.
    TimeSlicing {
        gpu: GpuUuid,
        interval: Interval,
    },
    /// Exclusive-process mode, and a daemon.
    Mps(Daemon),
    MigMode {
        gpu: GpuUuid,
    },
    /// An instance on a GPU that is in MIG mode, perhaps with a daemon inside.
    Instance {
        gpu: GpuUuid,
        at: MigPlacement,
        daemon: Option<Daemon>,
    },
}

/// An MPS daemon that serves `scope`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Daemon {
    pub scope: String,
    pub plan: MpsPlan,
}

impl SetupSpec {
    /// The request's specs, in the order in which they are to be set up.
    pub fn of(request: &GrantedRequest) -> Vec<Self> {
        if request.admin {
            return Vec::new();
        }
        let (daemon, interval) = match &request.sharing {
            Sharing::Mps(client) => (Some(Daemon::of(request, client)), Interval::Default),
            Sharing::TimeSlicing { interval } => (None, *interval),
        };
        if let Some(daemon) = daemon.clone().filter(|_| !request.is_mig()) {
            return vec![Self::Mps(daemon)];
        }
        let on_gpu = |(gpu, at): (GpuUuid, _)| match at {
            None => vec![Self::TimeSlicing { gpu, interval }],
            Some(at) => vec![
                Self::MigMode { gpu: gpu.clone() },
                Self::Instance {
                    gpu,
                    at,
                    daemon: daemon.clone(),
                },
            ],
        };
        let gpus = (request.gpus.iter()).map(|(gpu, held)| (gpu.clone(), held.mig.clone()));
        gpus.flat_map(on_gpu).collect()
    }

    pub fn serves(&self, request: &GrantedRequest) -> bool {
        Self::of(request).contains(self)
    }

    pub fn gpus(&self) -> BTreeSet<&GpuUuid> {
        match self {
            Self::Mps(daemon) => daemon.plan.gpus.keys().collect(),
            Self::TimeSlicing { gpu, .. } | Self::MigMode { gpu } | Self::Instance { gpu, .. } => {
                [gpu].into()
            }
        }
    }

    pub fn daemon(&self) -> Option<&Daemon> {
        match self {
            Self::Mps(daemon) => Some(daemon),
            Self::Instance { daemon, .. } => daemon.as_ref(),
            Self::TimeSlicing { .. } | Self::MigMode { .. } => None,
        }
    }

    /// Whether its GPUs must be in MIG mode, or else out of it.
    pub fn is_mig(&self) -> bool {
        matches!(self, Self::MigMode { .. } | Self::Instance { .. })
    }

    /// Whether this must be set up after `other`, and undone before it.
    pub fn depends_on(&self, other: &Self) -> bool {
        matches!((self, other), (Self::Instance { gpu, .. }, Self::MigMode { gpu: base }) if gpu == base)
    }

    /// Whether both concern the same part of some GPU. If so, they can coexist only if equal.
    pub fn overlaps(&self, other: &Self) -> bool {
        let apart = match (self, other) {
            (Self::Instance { at, .. }, Self::Instance { at: theirs, .. }) => !at.overlaps(theirs),
            _ => self.depends_on(other) || other.depends_on(self),
        };
        !apart && !self.gpus().is_disjoint(&other.gpus())
    }

    /// Whether a later claim could reuse the setup, and would start much sooner for it.
    pub fn is_worth_keeping(&self) -> bool {
        match self {
            Self::Mps(daemon) => !daemon.scope.starts_with("claim/"),
            Self::MigMode { .. } => true,
            Self::TimeSlicing { .. } | Self::Instance { .. } => false,
        }
    }
}

impl Daemon {
    fn of(request: &GrantedRequest, client: &MpsClient) -> Self {
        let mut plan = client_plan(request, client);
        // A server has one set of limits for all, so a share's limits are set on its clients instead.
        if !request.whole && !request.is_mig() {
            plan.thread_percentage = None;
            plan.gpus.values_mut().for_each(|limit| *limit = None);
        }
        Self {
            scope: client.audience.scope.clone(),
            plan,
        }
    }
}

/// The GPUs and limits of each of an MPS request's processes.
pub fn client_plan(request: &GrantedRequest, client: &MpsClient) -> MpsPlan {
    let limits = (request.gpus.iter()).map(|(gpu, held)| (gpu.clone(), held.process_memory_limit));
    MpsPlan {
        gpus: limits.collect(),
        thread_percentage: client.thread_percentage,
        user: client.audience.user,
        root_only: client.audience.root_only,
    }
}

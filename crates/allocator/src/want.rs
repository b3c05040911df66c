//! What a pod asks for.

use std::collections::BTreeSet;
use std::fmt;

use aliquot_api::{
    Audience, Bytes, ClaimRef, Demand, GpuUuid, MpsClient, Scope, Sharing, Strategy,
};

/// Enough for a PyTorch data loader with dozens of workers. A tmpfs takes only the memory that is
/// written to it, and that counts against the writer's own limit.
const DEFAULT_SHM_SIZE: Bytes = Bytes::gib(8);

/// The requests of one pod that have no GPUs yet. They are placed together, on one node.
#[derive(Clone, Debug, Default)]
pub struct Pod {
    pub wants: Vec<Want>,
}

/// One request of a claim.
#[derive(Clone, Debug)]
pub struct Want {
    pub claim: ClaimRef,
    pub name: String,
    /// How many different GPUs.
    pub count: usize,
    pub demand: Demand,
    /// The UID that its containers run as.
    pub user: u32,
    /// The size of the `/dev/shm` volume that its containers bring, which MPS replaces.
    pub own_shm: Option<Bytes>,
    /// The containers that name it. No container may hold two shares of one GPU.
    pub containers: BTreeSet<String>,
    /// GPUs that those containers already hold through other claims.
    pub excluded: BTreeSet<GpuUuid>,
}

impl Want {
    /// How this request would share any GPUs that it got.
    pub(crate) fn sharing(&self) -> Sharing {
        let settings = match &self.demand.strategy {
            Strategy::TimeSlicing(interval) => {
                return Sharing::TimeSlicing {
                    interval: *interval,
                };
            }
            Strategy::Mps(settings) => settings,
        };
        let share = self.demand.share;
        let scope = match share.map_or(Scope::Claim, |_| settings.scope) {
            Scope::Claim => format!("claim/{}", self.claim.uid),
            Scope::Namespace => format!("namespace/{}", self.claim.namespace),
            Scope::Cluster => "cluster".to_owned(),
        };
        let user = (!settings.multi_user).then_some(self.user);
        let compute = share.and_then(|share| share.compute);
        let shm_size = settings.shm_size.or(self.own_shm);
        Sharing::Mps(MpsClient {
            audience: Audience { scope, user },
            thread_percentage: settings.thread_percentage.or(compute),
            shm_size: shm_size.unwrap_or(DEFAULT_SHM_SIZE),
        })
    }
}

impl fmt::Display for Want {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            claim,
            name,
            count,
            demand,
            ..
        } = self;
        write!(f, "request {name} of claim {} asks for ", claim.name)?;
        match (demand.share, count) {
            (None, 1) => f.write_str("a whole GPU")?,
            (None, _) => write!(f, "{count} whole GPUs")?,
            (Some(share), _) => {
                write!(f, "memory {}", share.memory)?;
                if let Some(compute) = share.compute {
                    write!(f, " and compute {}", compute.get())?;
                }
                if *count > 1 {
                    write!(f, " on each of {count} GPUs")?;
                }
            }
        }
        match demand.strategy {
            Strategy::Mps(_) => f.write_str(" under MPS"),
            Strategy::TimeSlicing(_) => Ok(()),
        }
    }
}

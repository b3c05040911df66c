//! What a pod asks for.

use std::collections::BTreeSet;
use std::sync::Arc;

use aliquot_api::{
    Allowance, Attribute, Audience, Bytes, ClaimRef, GpuConfig, GpuUuid, InvalidConfig,
    ManagedMemory, Memory, MpsClient, MpsSettings, Percent, Policy, ResolvedConfig, Scope, Sharing,
    Toleration, names_request,
};
use aliquot_selector::Selector;

/// This is enough for a PyTorch data loader with dozens of workers. A tmpfs takes only the memory
/// that is written to it, and that counts against the writer's own limit.
const DEFAULT_SHM_SIZE: Bytes = Bytes::gib(8);

/// The claims of one pod that have no GPUs yet. They are placed together, on one node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    pub claims: Vec<Claim>,
    /// What it needs of its node.
    pub resources: Resources,
    pub priority: i32,
    /// The UID of its controller.
    pub owner: Option<String>,
    /// How its node is chosen.
    pub policy: Policy,
    /// The most that its claims may cost together.
    pub allowance: Allowance,
}

/// What a node has, or a pod needs, beside GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Resources {
    pub cpu_millis: u64,
    pub memory_bytes: u64,
    pub pods: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    pub claim: ClaimRef,
    /// Each request's alternatives, best first.
    pub requests: Vec<Vec<Subrequest>>,
    /// At most 32, as in Kubernetes.
    pub constraints: Vec<Constraint>,
}

/// A rule over all the GPUs that some of a claim's requests get. Each must have the attribute.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Constraint {
    /// Each is `request` or `request/alternative`. An empty list covers all the claim's requests.
    pub requests: Vec<String>,
    /// `None` if GPUs have no such attribute.
    pub attribute: Option<Attribute>,
    /// The attribute, as it was written.
    pub name: String,
    pub relation: Relation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relation {
    Match,
    Distinct,
}

/// How many different GPUs a request needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Count {
    Exactly(usize),
    /// Every GPU of the node that the selectors match, and at least one.
    All,
}

/// One way to satisfy a request: an entry of its `firstAvailable`, or else its `exactly`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subrequest {
    /// `request`, or `request/alternative`.
    pub name: String,
    /// Its DeviceClass.
    pub class: String,
    pub count: Count,
    /// Admin access, which takes GPUs whoever else uses them, and books nothing.
    pub admin: bool,
    /// A GPU must match them all.
    pub selectors: Vec<Selector>,
    /// It takes no GPU with a taint that none of these tolerates, even for admin access.
    pub tolerations: Vec<Toleration>,
    /// How its GPUs are chosen within the node.
    pub policy: Policy,
    pub config: ResolvedConfig,
    /// What `config` was resolved from. Without it, an explanation cannot suggest a smaller request.
    pub sources: Option<Arc<ConfigSources>>,
    /// It joins no GPU that already has this many requests. `None` means 48, which is also the most
    /// under MPS.
    pub most_claims: Option<u32>,
    /// The UID that its containers run as. `None` if that is left to an image.
    pub user: Option<u32>,
    /// The size of the `/dev/shm` volume that its containers bring.
    pub own_shm: Option<Bytes>,
    /// The containers that name it. No container may hold two shares of one GPU.
    pub containers: BTreeSet<String>,
    /// GPUs that those containers already hold through other claims.
    pub excluded: BTreeSet<GpuUuid>,
}

/// Everything that a request's config is resolved from.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ConfigSources {
    pub config: GpuConfig,
    /// Its DeviceClass's config.
    pub class: GpuConfig,
    /// The cluster's setting.
    pub managed_memory: ManagedMemory,
}

impl Eq for ConfigSources {}

impl ConfigSources {
    /// What the config requests of each GPU, in a request for `count` of them.
    pub fn resolve(&self, count: usize) -> Result<ResolvedConfig, InvalidConfig> {
        let config = self.config.under_class(&self.class)?;
        config.resolve(count, self.managed_memory)
    }
}

impl Resources {
    pub fn saturating_sub(self, other: Self) -> Self {
        Self {
            cpu_millis: self.cpu_millis.saturating_sub(other.cpu_millis),
            memory_bytes: self.memory_bytes.saturating_sub(other.memory_bytes),
            pods: self.pods.saturating_sub(other.pods),
        }
    }

    pub fn covers(self, other: Self) -> bool {
        other.saturating_sub(self) == Self::default()
    }
}

impl Constraint {
    pub(crate) fn covers(&self, subrequest: &Subrequest) -> bool {
        let mut entries = self.requests.iter();
        self.requests.is_empty() || entries.any(|entry| names_request(entry, &subrequest.name))
    }
}

impl Subrequest {
    pub(crate) fn mps(&self) -> Option<&MpsSettings> {
        match &self.config.sharing {
            Sharing::Mps(settings) if !self.admin => Some(settings),
            _ => None,
        }
    }

    /// Whether other claims could be clients of its MPS daemon.
    pub(crate) fn shares_its_daemon(&self) -> bool {
        self.config.share.is_some() && self.mps().is_some_and(|mps| mps.scope != Scope::Claim)
    }

    /// Whom its MPS daemon would serve.
    pub(crate) fn audience(&self, claim: &ClaimRef, settings: &MpsSettings) -> Audience {
        let scope = match self.config.share.map_or(Scope::Claim, |_| settings.scope) {
            Scope::Claim => ["claim/", claim.uid.as_str()].concat(),
            Scope::Namespace => ["namespace/", &claim.namespace].concat(),
            Scope::Cluster => "cluster".to_owned(),
        };
        let user = settings.served_user(self.user);
        let root_only = user == Some(0) && settings.multi_user == Some(false);
        Audience {
            scope,
            user,
            root_only,
        }
    }

    /// How it would share any GPUs that it got.
    pub(crate) fn sharing(&self, claim: &ClaimRef) -> Sharing {
        let Some(settings) = self.mps() else {
            let interval = match self.config.sharing {
                Sharing::TimeSlicing { interval } if !self.admin => interval,
                _ => Default::default(),
            };
            return Sharing::TimeSlicing { interval };
        };
        let compute = self.config.share.and_then(|share| share.compute);
        let shm_size = settings.shm_size.or(self.own_shm);
        Sharing::Mps(MpsClient {
            audience: self.audience(claim, settings),
            thread_percentage: settings.thread_percentage.or(compute),
            shm_size: shm_size.unwrap_or(DEFAULT_SHM_SIZE),
            any_user: self.user.is_none() && settings.multi_user.is_none(),
        })
    }

    /// Says what the request asks for, as the start of a message.
    pub(crate) fn describe(&self, claim: &ClaimRef) -> String {
        let gpus = |kind| match self.count {
            Count::Exactly(1) => format!("a {kind}GPU"),
            Count::Exactly(count) => format!("{count} {kind}GPUs"),
            Count::All => "all of a node's matching GPUs".to_owned(),
        };
        let each = match self.count {
            Count::Exactly(1) => String::new(),
            _ => format!(" on each of {}", gpus("")),
        };
        let what = match (&self.config.mig, self.config.share) {
            _ if self.admin => format!("admin access to {}", gpus("")),
            (Some(mig), _) => {
                let profile = mig.profile.as_ref().map(|name| format!("profile {name}"));
                let terms = profile.into_iter().chain(size(mig.memory, mig.compute));
                let terms: Vec<_> = terms.collect();
                let with = if terms.is_empty() { "" } else { " with " };
                format!("a MIG instance{with}{}{each}", terms.join(" and "))
            }
            (None, Some(share)) => size(Some(share.memory), share.compute).join(" and ") + &each,
            (None, None) => gpus("whole "),
        };
        let how = match (self.mps(), self.config.paging) {
            (Some(_), _) => " under MPS",
            (None, Some(_)) => " with managed memory",
            (None, None) => "",
        };
        let (request, claim) = (&self.name, &claim.name);
        format!("request {request} of claim {claim} asks for {what}{how}")
    }
}

fn size(memory: Option<Memory>, compute: Option<Percent>) -> Vec<String> {
    let memory = memory.map(|memory| format!("memory {memory}"));
    let compute = compute.map(|compute| format!("compute {}", compute.get()));
    memory.into_iter().chain(compute).collect()
}

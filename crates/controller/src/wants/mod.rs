//! From a pod, its claims and their classes to what the allocator is asked, or to a refusal.

mod ahead;
mod claim;
mod containers;
mod maximum;

use std::collections::HashMap;

use aliquot_allocator::Resources;
use aliquot_api::{ClusterDefaults, InvalidConfig, MAX_DEVICES};
use aliquot_selector::{InvalidSelector, Selectors};

pub use self::ahead::check_class_config;
pub use self::claim::class_names;
pub use self::maximum::{OverMaximum, held};
use crate::objects::{Claim, ClaimState, Class, ExtendedNames, Key, Pod};

/// For the different selectors of one pod's claims together. Kubernetes allows megabytes, which would
/// take seconds to compile.
const MAX_CEL_KIB: usize = 64;

/// Why a pod's claims cannot be served, however much room there is.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("claim {claim}: {problem}")]
    Claim { claim: String, problem: Problem },
    #[error(
        "container {0} names an MPS request beside another GPU request, but a process can reach \
         only one MPS daemon; name one request, with the count of GPUs that it needs"
    )]
    TwoDaemons(String),
    #[error("container {0} names two shares of one GPU")]
    TwoShares(String),
    #[error(
        "container {container} runs as user {user}, but the MPS server of claim {claim} serves user \
         {served} alone; use one runAsUser, or set sharing.mpsConfig.multiUser"
    )]
    User {
        container: String,
        claim: String,
        user: u32,
        served: u32,
    },
    #[error("claim {0} is allocated on another node than the pod, or than its other claims")]
    TwoNodes(String),
    #[error("the selectors of the pod's claims come to more than {MAX_CEL_KIB} KiB")]
    TooMuchCel,
}

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error(transparent)]
    Config(#[from] InvalidConfig),
    #[error("selector: {0}")]
    Selector(#[from] InvalidSelector),
    #[error("DeviceClass {class}: {problem}")]
    Class { class: String, problem: String },
    #[error("DeviceClass {0} is not one of Aliquot's; ask for its devices in a claim of their own")]
    OtherDriver(String),
    #[error("DeviceClass {0} does not exist")]
    NoClass(String),
    #[error("capacity.requests names {0}, but a GPU's only capacity is memory")]
    Capacity(String),
    #[error("capacity.requests and the GpuConfig ask for different amounts of memory")]
    TwoSizes,
    /// The config's error starts with the field, `memory`.
    #[error("capacity.requests.{0}")]
    FixedCapacity(InvalidConfig),
    #[error("a constraint has both matchAttribute and distinctAttribute; give each its own")]
    TwoRelations,
    #[error("Aliquot does not support {0}")]
    Unsupported(&'static str),
    #[error("it asks for more than {MAX_DEVICES} GPUs")]
    TooMany,
}

/// One of a pod's claims.
pub struct Named<'a> {
    pub key: Key,
    pub claim: &'a Claim,
    /// What the pod's containers call it.
    pub aliases: Vec<&'a str>,
}

/// What a pod still needs.
#[derive(Debug)]
pub struct Needs {
    /// It has no claims if all are allocated.
    pub ask: aliquot_allocator::Pod,
    /// The node that the pod is bound to, or that some of its claims are allocated on.
    pub node: Option<String>,
}

/// What admins have set up for claims to refer to.
#[derive(Default)]
pub struct Offer {
    pub classes: HashMap<String, Class>,
    pub extended_names: ExtendedNames,
    pub defaults: ClusterDefaults,
    pub selectors: Selectors,
}

impl Offer {
    /// Whether a class of that name exists, and is Aliquot's.
    pub fn has_class(&self, name: &str) -> bool {
        self.classes.get(name).is_some_and(Class::is_ours)
    }

    /// Whether a claim is ours to allocate, or allocated by us.
    pub fn covers(&self, claim: &Claim) -> bool {
        match &claim.state {
            ClaimState::Allocated(_) => true,
            ClaimState::Foreign(_) => false,
            ClaimState::Pending(spec) => class_names(spec).any(|name| self.has_class(name)),
        }
    }

    /// What `pod` needs beside what it has. Each of `claims` is ours.
    pub fn needs(&mut self, pod: &Pod, claims: &[Named<'_>]) -> Result<Needs, Refusal> {
        if claim::cel_bytes(claims) > MAX_CEL_KIB << 10 {
            return Err(Refusal::TooMuchCel);
        }
        let mut node = pod.node.clone();
        let mut wanted = Vec::new();
        for named in claims {
            let claim = || named.key.name.clone();
            match &named.claim.state {
                ClaimState::Allocated(held)
                    if *node.get_or_insert_with(|| held.node.clone()) != held.node =>
                {
                    return Err(Refusal::TwoNodes(claim()));
                }
                ClaimState::Pending(spec) => {
                    let wants = self.read(named, spec);
                    wanted.push((
                        named,
                        wants.map_err(|problem| Refusal::Claim {
                            claim: claim(),
                            problem,
                        })?,
                    ));
                }
                ClaimState::Allocated(_) | ClaimState::Foreign(_) => {}
            }
        }
        containers::connect(pod, claims, &mut wanted)?;

        let claims: Vec<_> = wanted.into_iter().map(|(_, claim)| claim).collect();
        let mut wants = claims
            .iter()
            .flat_map(|claim| claim.requests.iter().flatten());
        let policy = wants
            .find_map(|want| want.demand.placement.node)
            .or(self.defaults.placement.node);
        let ask = aliquot_allocator::Pod {
            claims,
            // A pod that is bound has been counted on its node already.
            resources: if pod.node.is_some() {
                Resources::default()
            } else {
                pod.profile.resources()
            },
            priority: pod.priority,
            owner: pod.owner.clone(),
            policy: policy.unwrap_or_default(),
            allowance: Default::default(),
        };
        Ok(Needs { ask, node })
    }
}

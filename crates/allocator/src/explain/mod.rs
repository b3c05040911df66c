//! Why a pod fits nowhere, and what would fit.

mod diagnosis;
mod explainer;
mod largest;
mod remedy;

use aliquot_api::{ClaimRef, ClaimUid, MAX_DEVICES, Measure};

use self::diagnosis::Diagnosis;
use self::explainer::Explainer;
pub use self::largest::{Largest, Size};
use crate::decision::Caches;
use crate::node_info::NodeInfo;
use crate::{NodeId, Pod, Relation};

/// How many causes are cached. Thousands of waiting pods are usually replicas of a few.
const MAX_KEPT: usize = 32;

/// The reason that no node can take a pod. Its message names no node and no other claim.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoFit {
    #[error("no node that the pod may run on offers a GPU")]
    NoGpus,
    #[error("{subrequest}, which {}{diagnosis}", diagnosis.shortage())]
    Request {
        subrequest: String,
        diagnosis: Box<Diagnosis>,
    },
    #[error("no alternative of the request fits: {subrequest}, which {}{diagnosis}", diagnosis.shortage())]
    Alternatives {
        subrequest: String,
        diagnosis: Box<Diagnosis>,
    },
    #[error("claim {0} needs more than the {MAX_DEVICES} devices that a claim may hold")]
    TooManyDevices(String),
    #[error("claim {claim} has {constraint}, but GPUs have no such attribute")]
    NoSuchAttribute { claim: String, constraint: String },
    #[error("claim {claim} would fit, but no node has free GPUs that also meet {constraints}")]
    Constraints { claim: String, constraints: String },
    #[error(
        "each of the pod's {0} requests fits alone, but no node has room for all of them \
         (no container may hold two shares of one GPU)"
    )]
    Together(usize),
    #[error(
        "{0}, and no node has such GPUs that also meet defaultPerDevicePinnedMemoryLimit \
         and can be under one MPS daemon"
    )]
    GpuSet(String),
    #[error(
        "the search for GPUs reached its limit without finding a place; \
         use fewer requests, alternatives or constraints"
    )]
    GaveUp,
    #[error(
        "the pod's selectors are too costly to run on all GPUs at once, so they run on some at a \
         time; use fewer, and compare uuid only with literals"
    )]
    CostlySelectors,
    #[error("the pod has not been placed yet, although there is room for it now")]
    Fits,
    /// `needed` is the least that the allowance would have to be.
    #[error("the pod's claims need {measure} {}, which is more than it is allowed", measure.show(*needed))]
    OverAllowance { measure: Measure, needed: u64 },
}

impl NoFit {
    /// What would fit now in place of the request that does not.
    pub fn largest(&self) -> Option<Largest> {
        match self {
            Self::Request { diagnosis, .. } | Self::Alternatives { diagnosis, .. } => {
                diagnosis.largest.clone()
            }
            _ => None,
        }
    }

    /// Omits what the pod has to wait for from the message. It is for a caller that has left some
    /// nodes out for now, since one of those could end the wait too.
    pub fn leave_the_wait_open(&mut self) {
        if let Self::Request { diagnosis, .. } | Self::Alternatives { diagnosis, .. } = self {
            diagnosis.is_partial = true;
        }
    }
}

/// A [`NoFit`] without the names, which differ between replicas. The numbers are indexes into the
/// pod.
#[derive(Debug)]
enum Cause {
    Plain(NoFit),
    Request {
        request: usize,
        diagnosis: Box<Diagnosis>,
        alone: bool,
    },
    TooManyDevices {
        claim: usize,
    },
    NoSuchAttribute {
        claim: usize,
        constraint: usize,
    },
    Constraints {
        claim: usize,
    },
    GpuSet,
}

/// The causes that have been found since the cluster last changed.
#[derive(Debug, Default)]
pub(crate) struct Explanations(Vec<(Pod, Vec<NodeId>, Cause)>);

impl Explanations {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn explain(
        &mut self,
        pod: &Pod,
        infos: &mut [NodeInfo],
        nodes: Vec<NodeId>,
        caches: &mut Caches,
    ) -> NoFit {
        let shape = anonymous(pod);
        let mut kept = self.0.iter();
        if let Some((.., cause)) = kept.find(|kept| kept.0 == shape && kept.1 == nodes) {
            return cause.named(pod);
        }
        let mut explainer = Explainer {
            infos,
            nodes: &nodes,
            caches,
        };
        let cause = explainer.cause(pod);
        if caches.selections.meter.is_spent() {
            caches.selections.meter.effort.unfinished = true;
            return NoFit::CostlySelectors;
        }
        let no_fit = cause.named(pod);
        if self.0.len() == MAX_KEPT {
            self.0.remove(0);
        }
        self.0.push((shape, nodes, cause));
        no_fit
    }
}

fn anonymous(pod: &Pod) -> Pod {
    let mut pod = pod.clone();
    pod.owner = None;
    for claim in &mut pod.claims {
        let ClaimRef { name, uid, .. } = &mut claim.claim;
        (*name, *uid) = (String::new(), ClaimUid::new(""));
    }
    pod
}

impl Cause {
    fn named(&self, pod: &Pod) -> NoFit {
        let name = |claim: usize| pod.claims[claim].claim.name.clone();
        let describe = |request: usize| {
            let mut subrequests = (pod.claims.iter()).flat_map(|claim| {
                claim
                    .requests
                    .iter()
                    .flatten()
                    .map(|subrequest| (subrequest, &claim.claim))
            });
            let subrequest = subrequests
                .nth(request)
                .map(|(subrequest, claim)| subrequest.describe(claim));
            subrequest.unwrap_or_default()
        };
        let spell = |claim: usize, constraint: usize| {
            let constraint = &pod.claims[claim].constraints[constraint];
            match constraint.relation {
                Relation::Match => format!("matchAttribute {}", constraint.name),
                Relation::Distinct => format!("distinctAttribute {}", constraint.name),
            }
        };
        match *self {
            Self::Plain(ref no_fit) => no_fit.clone(),
            Self::Request {
                request,
                ref diagnosis,
                alone,
            } => {
                let (subrequest, diagnosis) = (describe(request), diagnosis.clone());
                match alone {
                    true => NoFit::Request {
                        subrequest,
                        diagnosis,
                    },
                    false => NoFit::Alternatives {
                        subrequest,
                        diagnosis,
                    },
                }
            }
            Self::TooManyDevices { claim } => NoFit::TooManyDevices(name(claim)),
            Self::NoSuchAttribute { claim, constraint } => NoFit::NoSuchAttribute {
                claim: name(claim),
                constraint: spell(claim, constraint),
            },
            Self::Constraints { claim } => {
                let constraints = 0..pod.claims[claim].constraints.len();
                let mut spelled: Vec<_> = constraints.map(|at| spell(claim, at)).collect();
                spelled.sort();
                spelled.dedup();
                NoFit::Constraints {
                    claim: name(claim),
                    constraints: spelled.join(" and "),
                }
            }
            Self::GpuSet => NoFit::GpuSet(describe(0)),
        }
    }
}

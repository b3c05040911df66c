//! Why a pod fits nowhere, and what would fit.

use aliquot_api::{ClaimRef, ClaimUid};

use crate::ask::{Asks, MAX_DEVICES, When};
use crate::decision::{Knowledge, Miss, decide};

use crate::site::Site;
use crate::survey::Survey;
use crate::{Count, NodeId, Pod, Relation};

/// How many causes are kept. Thousands of waiting pods are replicas of a few.
const MAX_KEPT: usize = 32;

/// The reason that no node can take a pod. Its message names no node and no other claim.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoFit {
    #[error("no node that the pod may run on offers a GPU")]
    NoGpus,
    #[error("{want}, which no node has free. {survey}")]
    Request { want: String, survey: Survey },
    #[error("no alternative of the request fits: {want}, which no node has free. {survey}")]
    Alternatives { want: String, survey: Survey },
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
    #[error("the pod has not been placed yet, although there is room for it now")]
    Fits,
}

/// A [`NoFit`] without the names, which differ between replicas. Numbers are positions in the pod.
#[derive(Debug)]
enum Cause {
    Plain(NoFit),
    Request {
        ask: usize,
        survey: Survey,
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
        sites: &[Site],
        nodes: Vec<NodeId>,
        knowledge: &mut Knowledge,
    ) -> NoFit {
        let shape = anonymous(pod);
        let mut kept = self.0.iter();
        if let Some((.., cause)) = kept.find(|kept| kept.0 == shape && kept.1 == nodes) {
            return cause.named(pod);
        }
        let mut inquiry = Inquiry {
            sites,
            nodes: &nodes,
            knowledge,
        };
        let cause = inquiry.cause(pod);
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

struct Inquiry<'a> {
    sites: &'a [Site],
    nodes: &'a [NodeId],
    knowledge: &'a mut Knowledge,
}

impl Inquiry<'_> {
    fn cause(&mut self, pod: &Pod) -> Cause {
        if self.nodes.is_empty() {
            return Cause::Plain(NoFit::NoGpus);
        }
        match self.decide(pod) {
            Ok(()) => Cause::Plain(NoFit::Fits),
            Err(miss) => (flaw(pod).or_else(|| self.request(pod)))
                .or_else(|| (miss == Miss::GaveUp).then_some(Cause::Plain(NoFit::GaveUp)))
                .or_else(|| self.constraints(pod))
                .unwrap_or_else(|| match pod.claims.iter().map(|c| c.requests.len()).sum() {
                    1 => Cause::GpuSet,
                    requests => Cause::Plain(NoFit::Together(requests)),
                }),
        }
    }

    fn decide(&mut self, pod: &Pod) -> Result<(), Miss> {
        let asks = Asks::new(pod, When::Now, &mut self.knowledge.selections);
        let nodes = self.nodes.iter().copied();
        decide(&asks, self.sites, nodes, self.knowledge, |_| true).map(drop)
    }

    /// A request that does not fit even alone. Its last alternative is taken to ask for least.
    fn request(&mut self, pod: &Pod) -> Option<Cause> {
        let asks = Asks::new(pod, When::Now, &mut self.knowledge.selections);
        asks.requests.iter().find_map(|alternatives| {
            let mut telling: Option<(usize, Survey)> = None;
            for ask in alternatives.clone() {
                let sites = self.nodes.iter().map(|id| (*id, &self.sites[id.index()]));
                let survey =
                    Survey::new(&asks, &asks.all[ask], sites, &mut self.knowledge.selections);
                if survey.fits() {
                    return None;
                }
                if survey.is_too_many() && alternatives.len() == 1 {
                    let claim = asks.all[ask].claim;
                    return Some(Cause::TooManyDevices { claim });
                }
                let is_broken = survey.has_selector_error();
                telling = Some((ask, survey));
                if is_broken {
                    break;
                }
            }
            let alone = alternatives.len() == 1;
            telling.map(|(ask, survey)| Cause::Request { ask, survey, alone })
        })
    }

    /// The constraints of the first claim that fits without them, but not with them.
    fn constraints(&mut self, pod: &Pod) -> Option<Cause> {
        let mut relaxed = pod.clone();
        relaxed
            .claims
            .iter_mut()
            .for_each(|claim| claim.constraints.clear());
        self.decide(&relaxed).ok()?;
        let constrained = pod.claims.iter().enumerate();
        for (claim, original) in constrained.filter(|(_, claim)| !claim.constraints.is_empty()) {
            relaxed.claims[claim]
                .constraints
                .clone_from(&original.constraints);
            if self.decide(&relaxed).is_err() {
                return Some(Cause::Constraints { claim });
            }
        }
        None
    }
}

/// What rules a claim out on any cluster.
fn flaw(pod: &Pod) -> Option<Cause> {
    pod.claims.iter().enumerate().find_map(|(position, claim)| {
        let fewest = claim.requests.iter().filter_map(|alternatives| {
            let counts = alternatives.iter().map(|want| match want.count {
                Count::Exactly(count) => count,
                Count::All => 1,
            });
            counts.min()
        });
        if fewest.fold(0, usize::saturating_add) > MAX_DEVICES {
            return Some(Cause::TooManyDevices { claim: position });
        }
        let constraint = claim.constraints.iter().position(|constraint| {
            let mut requests = claim.requests.iter();
            constraint.attribute.is_none()
                && requests.any(|wants| wants.iter().all(|want| constraint.covers(want)))
        })?;
        Some(Cause::NoSuchAttribute {
            claim: position,
            constraint,
        })
    })
}

impl Cause {
    fn named(&self, pod: &Pod) -> NoFit {
        let name = |claim: usize| pod.claims[claim].claim.name.clone();
        let describe = |ask: usize| {
            let mut wants = (pod.claims.iter()).flat_map(|claim| {
                claim
                    .requests
                    .iter()
                    .flatten()
                    .map(|want| (want, &claim.claim))
            });
            let want = wants.nth(ask).map(|(want, claim)| want.describe(claim));
            want.unwrap_or_default()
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
                ask,
                ref survey,
                alone,
            } => {
                let (want, survey) = (describe(ask), survey.clone());
                match alone {
                    true => NoFit::Request { want, survey },
                    false => NoFit::Alternatives { want, survey },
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

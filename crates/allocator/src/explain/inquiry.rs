//! Finds why a pod fits nowhere, by asking again with parts of it left out.

use aliquot_api::{Allowance, MAX_DEVICES, Measure};

use super::survey::Survey;
use super::{Cause, NoFit};
use crate::allowance::Limit;
use crate::ask::{Asks, When};
use crate::decision::{Knowledge, Miss, decide};
use crate::site::Site;
use crate::{Count, NodeId, Pod};

/// Bounds the search for the least that a pod needs, if it has very many ways to be served.
const MAX_ROUNDS: usize = 8;

pub(super) struct Inquiry<'a> {
    pub sites: &'a mut [Site],
    pub nodes: &'a [NodeId],
    pub knowledge: &'a mut Knowledge,
}

impl Inquiry<'_> {
    pub fn cause(&mut self, pod: &Pod) -> Cause {
        if self.nodes.is_empty() {
            return Cause::Plain(NoFit::NoGpus);
        }
        let mut cause = match pod.allowance.is_unlimited() {
            true => self.shortage(pod),
            false => self.cause_under_allowance(pod),
        };
        if let Cause::Request { ask, survey, .. } = &mut cause {
            self.find_remedies(pod, *ask, survey);
        }
        cause
    }

    /// The cause, for a pod without an allowance.
    fn shortage(&mut self, pod: &Pod) -> Cause {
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
        self.spending(pod, When::Now, None).map(drop)
    }

    /// How much of `limit` the pod would take in its best place.
    fn spending(&mut self, pod: &Pod, when: When, limit: Option<&Limit>) -> Result<u64, Miss> {
        let asks = Asks::new(pod, when, &mut self.knowledge.selections);
        let nodes = self.nodes.iter().copied();
        let (id, picks) = decide(&asks, self.sites, nodes, self.knowledge, |_| true)?;
        let slots = &self.sites[id.index()].node.slots;
        Ok(limit.map_or(0, |limit| limit.spent(&asks, &picks, slots)))
    }

    /// The allowance is the cause if the pod would fit without it, or would not fit with it even
    /// on idle GPUs.
    fn cause_under_allowance(&mut self, pod: &Pod) -> Cause {
        if self.decide(pod).is_ok() {
            return Cause::Plain(NoFit::Fits);
        }
        let unlimited = Pod {
            allowance: Allowance::default(),
            ..pod.clone()
        };
        let over = match self.decide(&unlimited) {
            Ok(()) => self.excess(unlimited.clone(), &pod.allowance, When::Now),
            Err(_) => {
                let outranking = Pod {
                    priority: i32::MAX,
                    ..unlimited.clone()
                };
                self.excess(outranking, &pod.allowance, When::Vacated)
            }
        };
        over.map_or_else(|| self.shortage(&unlimited), Cause::Plain)
    }

    /// The first limit of `allowance` that `pod` cannot keep together with those before it.
    fn excess(&mut self, mut pod: Pod, allowance: &Allowance, when: When) -> Option<NoFit> {
        // Classes first, since waiting lifts neither an entitlement nor a maximum.
        let mut limits = Vec::from_iter(allowance.iter());
        limits.sort_by_key(|(measure, _)| !matches!(measure, Measure::Class(_)));
        for (measure, most) in limits {
            let limit = Limit { measure, most };
            let mut needed = self.spending(&pod, when, Some(&limit)).ok()?;
            let earlier = pod.allowance;
            let up_to = |most| (earlier.iter().chain([(limit.measure.clone(), most)])).collect();
            pod.allowance = up_to(most);
            if needed <= most || self.spending(&pod, when, None).is_ok() {
                continue;
            }
            // Each round finds a cheaper place, of which there are about as many as kinds of card.
            for _ in 0..MAX_ROUNDS {
                pod.allowance = up_to(needed.saturating_sub(1));
                match self.spending(&pod, when, Some(&limit)) {
                    Ok(less) => needed = less,
                    Err(_) => break,
                }
            }
            let measure = limit.measure;
            return Some(NoFit::OverAllowance { measure, needed });
        }
        None
    }

    /// A request that does not fit even alone. Its last alternative is taken to ask for least.
    fn request(&mut self, pod: &Pod) -> Option<Cause> {
        let asks = Asks::new(pod, When::Now, &mut self.knowledge.selections);
        asks.requests.iter().find_map(|alternatives| {
            let mut telling: Option<(usize, Box<Survey>)> = None;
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
                telling = Some((ask, Box::new(survey)));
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

//! Finds why a pod fits nowhere, by asking again with parts of it left out.

use aliquot_api::{Allowance, MAX_DEVICES, Measure};

use super::diagnosis::Diagnosis;
use super::{Cause, NoFit};
use crate::allowance::Limit;
use crate::decision::{Caches, Miss, decide};
use crate::node_info::NodeInfo;
use crate::query::{Query, When};
use crate::{Count, NodeId, Pod};

/// Bounds the search for a pod's lowest cost, in case it can be placed in very many ways.
const MAX_ROUNDS: usize = 8;

pub(super) struct Explainer<'a> {
    pub infos: &'a mut [NodeInfo],
    pub nodes: &'a [NodeId],
    pub caches: &'a mut Caches,
}

impl Explainer<'_> {
    pub fn cause(&mut self, pod: &Pod) -> Cause {
        if self.nodes.is_empty() {
            return Cause::Plain(NoFit::NoGpus);
        }
        let mut cause = match pod.allowance.is_unlimited() {
            true => self.shortage(pod),
            false => self.cause_under_allowance(pod),
        };
        if let Cause::Request {
            request, diagnosis, ..
        } = &mut cause
        {
            self.find_remedies(pod, *request, diagnosis);
        }
        cause
    }

    /// Why a pod that has no allowance does not fit.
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
        let query = Query::new(pod, when, &mut self.caches.selections);
        let nodes = self.nodes.iter().copied();
        let (id, assignments) = decide(&query, self.infos, nodes, self.caches, |_| true)?;
        let states = &self.infos[id.index()].node.states;
        Ok(limit.map_or(0, |limit| limit.spent(&query, &assignments, states)))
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

    /// The first limit of `allowance` that `pod` cannot meet together with those before it.
    fn excess(&mut self, mut pod: Pod, allowance: &Allowance, when: When) -> Option<NoFit> {
        // Limits on classes come first, since waiting lifts neither an entitlement nor a per-pod
        // maximum.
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
            // Each round finds a cheaper place. There are about as many costs as kinds of GPU.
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

    /// Finds a request that does not fit even alone. Its last alternative is reported, as that
    /// presumably asks for least.
    fn request(&mut self, pod: &Pod) -> Option<Cause> {
        let query = Query::new(pod, When::Now, &mut self.caches.selections);
        query.requests.iter().find_map(|alternatives| {
            let mut telling: Option<(usize, Box<Diagnosis>)> = None;
            for request in alternatives.clone() {
                let infos = self.nodes.iter().map(|id| (*id, &self.infos[id.index()]));
                let diagnosis = Diagnosis::new(
                    &query,
                    &query.all[request],
                    infos,
                    &mut self.caches.selections,
                );
                if diagnosis.fits() {
                    return None;
                }
                if diagnosis.is_too_many() && alternatives.len() == 1 {
                    let claim = query.all[request].claim;
                    return Some(Cause::TooManyDevices { claim });
                }
                let is_broken = diagnosis.has_selector_error();
                telling = Some((request, Box::new(diagnosis)));
                if is_broken {
                    break;
                }
            }
            let alone = alternatives.len() == 1;
            telling.map(|(request, diagnosis)| Cause::Request {
                request,
                diagnosis,
                alone,
            })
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

/// Finds a mistake that would keep a claim from fitting on any cluster.
fn flaw(pod: &Pod) -> Option<Cause> {
    pod.claims.iter().enumerate().find_map(|(position, claim)| {
        let fewest = claim.requests.iter().filter_map(|alternatives| {
            let counts = alternatives
                .iter()
                .map(|subrequest| match subrequest.count {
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
                && requests.any(|subrequests| {
                    subrequests
                        .iter()
                        .all(|subrequest| constraint.covers(subrequest))
                })
        })?;
        Some(Cause::NoSuchAttribute {
            claim: position,
            constraint,
        })
    })
}

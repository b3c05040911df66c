//! How good each node is for a pod: estimated for all, and exactly for those that are searched.

use crate::NodeId;
use crate::assignment::Assignment;
use crate::gpu_set::GpuSet;
use crate::node_info::NodeInfo;
use crate::policy::{GpuCost, NodeCost, Scorer, Tally};
use crate::query::{Offer, RequestData, When};
use crate::selection::Selections;

/// An estimate scores only this many of a pod's requests. For the others, it only checks that they
/// could fit.
const WEIGHED: usize = 4;

/// How good a node is for the pod. Lower is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    compromise: Compromise,
    /// The requests seem to compete for the same GPUs, so a search will probably fail.
    contended: bool,
    cost: NodeCost,
    pub id: NodeId,
}

/// The criteria that outrank every policy: earlier alternatives, and then GPUs that are closer
/// together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Compromise {
    alternatives_skipped: usize,
    hops: usize,
}

impl Rank {
    pub fn alternatives_skipped(&self) -> usize {
        self.compromise.alternatives_skipped
    }
}

impl Compromise {
    fn add(&mut self, request: &RequestData<'_>, info: &NodeInfo, Offer { gpus, count }: Offer) {
        self.alternatives_skipped += request.rank;
        self.hops += info.topology.hops(gpus, count);
    }
}

/// The node's rank if each request got its best GPUs. `None` only if the pod cannot fit.
#[inline]
pub(crate) fn estimate(
    scorer: &mut Scorer<'_>,
    (id, info): (NodeId, &NodeInfo),
    selections: &mut Selections,
) -> Option<Rank> {
    let query = scorer.query;
    let is_full = query.needs_room && info.open.is_empty();
    if is_full || !query.resources(info).covers(query.pod.resources) {
        return None;
    }
    let (mut compromise, mut tally) = (Compromise::default(), Tally::default());
    let (mut taken, mut contended) = (GpuSet::EMPTY, false);
    let mut least = LeastGpus::default();
    for (position, alternatives) in query.requests.iter().enumerate() {
        let (request, mut offer) = (query.all[alternatives.clone()].iter())
            .map(|request| (request, query.offer(request, (id, info), selections)))
            .find(|(_, offer)| offer.is_enough())?;
        compromise.add(request, info, offer);
        if request.spec.admin {
            continue;
        }
        let is_too_costly = || query.when == When::Now && !request.affords_all(offer, info);
        if alternatives.len() == 1 && (!least.allow(request, offer) || is_too_costly()) {
            return None;
        }
        if position < WEIGHED {
            offer.gpus = offer.gpus - taken;
            contended |= !offer.is_enough();
            let gpus = best_gpus(scorer, request, info, offer, &mut tally);
            if request.filter.is_whole() {
                taken = taken | gpus;
            }
        }
    }
    Some(Rank {
        compromise,
        contended,
        cost: scorer.node(info, tally),
        id,
    })
}

/// A lower bound on the number of different GPUs that some requests need.
#[derive(Default)]
struct LeastGpus {
    offered: GpuSet,
    whole: usize,
    shared: usize,
}

impl LeastGpus {
    /// Adds a request, and returns whether the requests' offers together have that many GPUs.
    #[inline]
    fn allow(&mut self, request: &RequestData<'_>, offer: Offer) -> bool {
        self.offered = self.offered | offer.gpus;
        if request.filter.is_whole() {
            self.whole += offer.count;
        } else {
            self.shared = self.shared.max(offer.count);
        }
        self.offered.has(self.whole + self.shared)
    }
}

/// The GPUs of `offer` that the policy scores best. Their costs are added to `tally`.
#[inline]
fn best_gpus(
    scorer: &mut Scorer<'_>,
    request: &RequestData<'_>,
    info: &NodeInfo,
    Offer {
        gpus: mut open,
        count: mut missing,
    }: Offer,
    tally: &mut Tally,
) -> GpuSet {
    let offered = open;
    while missing > 0 {
        let Some((cost, alike)) = best_gpu(scorer, request, info, open) else {
            break;
        };
        let replicas = scorer.replicas(request, info, alike);
        for at in alike.iter().take(missing) {
            tally.add(cost, replicas);
            open = open - GpuSet::of(at);
            missing -= 1;
        }
    }
    offered - open
}

/// The cost of the best GPU in `open`, and all the GPUs there that are in the same state.
#[inline]
fn best_gpu(
    scorer: &mut Scorer<'_>,
    request: &RequestData<'_>,
    info: &NodeInfo,
    open: GpuSet,
) -> Option<(GpuCost, GpuSet)> {
    if scorer.query.when == When::Vacated {
        let states = &info.node.states;
        let at = open.iter().min_by_key(|at| states[*at].booked())?;
        let cost = scorer.gpu(request, info, at, &states[at].vacated());
        return Some((
            cost,
            open.filter(|other| states[other].booked() == states[at].booked()),
        ));
    }
    let mut best: Option<(GpuCost, GpuSet)> = None;
    for alike in info.open.chunk_by(|(a, _), (b, _)| a.kind == b.kind) {
        let gpu_scorer = scorer.gpu_scorer(request, alike[0].0.kind);
        for (state, gpus) in alike.iter().filter(|(_, gpus)| !(*gpus & open).is_empty()) {
            let cost = gpu_scorer.cost(state);
            if best.is_none_or(|(best, _)| cost < best) {
                best = Some((cost, *gpus & open));
            }
        }
    }
    best
}

/// The node's rank with the GPUs that the search found.
pub(crate) fn exact(
    scorer: &mut Scorer<'_>,
    (id, info): (NodeId, &NodeInfo),
    assignments: &[Assignment],
) -> Rank {
    let (mut compromise, mut tally) = (Compromise::default(), Tally::default());
    let mut states = scorer.query.states(info);
    for assignment in assignments {
        let (request, gpus, count) = (
            &scorer.query.all[assignment.request],
            assignment.gpus,
            assignment.gpus.len(),
        );
        compromise.add(request, info, Offer { gpus, count });
        for at in gpus.iter() {
            let replicas = scorer.replicas(request, info, GpuSet::of(at));
            tally.add(scorer.gpu(request, info, at, &states[at]), replicas);
        }
        assignment.occupy(&request.filter, &mut states);
    }
    Rank {
        compromise,
        contended: false,
        cost: scorer.node(info, tally),
        id,
    }
}

//! How good each node is for a pod: estimated for all, and exactly for those that are searched.

use crate::NodeId;
use crate::ask::{Ask, Offer, When};
use crate::gpu_set::GpuSet;
use crate::pick::Pick;
use crate::policy::{GpuCost, Judge, NodeCost, Tally};
use crate::selection::Selections;
use crate::site::Site;

/// An estimate weighs only this many of a pod's requests. It only checks that the others could fit.
const WEIGHED: usize = 4;

/// How good a node is for the pod. Lower is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    compromise: Compromise,
    /// The requests seem to get in each other's way, so that a search will probably fail.
    contended: bool,
    cost: NodeCost,
    pub id: NodeId,
}

/// What comes before any policy.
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
    fn add(&mut self, ask: &Ask<'_>, site: &Site, Offer { gpus, count }: Offer) {
        self.alternatives_skipped += ask.rank;
        self.hops += site.topology.hops(gpus, count);
    }
}

/// The node's rank if each request got its favourite GPUs. `None` only if the pod cannot fit.
#[inline]
pub(crate) fn estimate(
    judge: &mut Judge<'_>,
    (id, site): (NodeId, &Site),
    selections: &mut Selections,
) -> Option<Rank> {
    let asks = judge.asks;
    let is_full = asks.needs_room && site.open.is_empty();
    if is_full || !asks.resources(site).covers(asks.pod.resources) {
        return None;
    }
    let (mut compromise, mut tally) = (Compromise::default(), Tally::default());
    let (mut taken, mut contended) = (GpuSet::EMPTY, false);
    let mut least = LeastGpus::default();
    for (position, alternatives) in asks.requests.iter().enumerate() {
        let (ask, mut offer) = (asks.all[alternatives.clone()].iter())
            .map(|ask| (ask, asks.offer(ask, (id, site), selections)))
            .find(|(_, offer)| offer.is_enough())?;
        compromise.add(ask, site, offer);
        if ask.want.admin {
            continue;
        }
        let is_too_dear = || asks.when == When::Now && !ask.affords_all(offer, site);
        if alternatives.len() == 1 && (!least.allow(ask, offer) || is_too_dear()) {
            return None;
        }
        if position < WEIGHED {
            offer.gpus = offer.gpus - taken;
            contended |= !offer.is_enough();
            let gpus = favourites(judge, ask, site, offer, &mut tally);
            if ask.fitting.is_whole() {
                taken = taken | gpus;
            }
        }
    }
    Some(Rank {
        compromise,
        contended,
        cost: judge.node(site, tally),
        id,
    })
}

/// The fewest different GPUs that some requests could make do with.
#[derive(Default)]
struct LeastGpus {
    offered: GpuSet,
    whole: usize,
    shared: usize,
}

impl LeastGpus {
    /// Adds a request, and says whether they are offered that many between them.
    #[inline]
    fn allow(&mut self, ask: &Ask<'_>, offer: Offer) -> bool {
        self.offered = self.offered | offer.gpus;
        if ask.fitting.is_whole() {
            self.whole += offer.count;
        } else {
            self.shared = self.shared.max(offer.count);
        }
        self.offered.has(self.whole + self.shared)
    }
}

/// The GPUs of `offer` that the policy likes best, which are added to `tally`.
#[inline]
fn favourites(
    judge: &mut Judge<'_>,
    ask: &Ask<'_>,
    site: &Site,
    Offer {
        gpus: mut open,
        count: mut missing,
    }: Offer,
    tally: &mut Tally,
) -> GpuSet {
    let offered = open;
    while missing > 0 {
        let Some((cost, alike)) = favourite(judge, ask, site, open) else {
            break;
        };
        let replicas = judge.replicas(ask, site, alike);
        for at in alike.iter().take(missing) {
            tally.add(cost, replicas);
            open = open - GpuSet::of(at);
            missing -= 1;
        }
    }
    offered - open
}

/// The best of `open`, with others that are no different.
#[inline]
fn favourite(
    judge: &mut Judge<'_>,
    ask: &Ask<'_>,
    site: &Site,
    open: GpuSet,
) -> Option<(GpuCost, GpuSet)> {
    if judge.asks.when == When::Vacated {
        let slots = &site.node.slots;
        let at = open.iter().min_by_key(|at| slots[*at].booked())?;
        let cost = judge.gpu(ask, site, at, &slots[at].vacated());
        return Some((
            cost,
            open.filter(|other| slots[other].booked() == slots[at].booked()),
        ));
    }
    let mut best: Option<(GpuCost, GpuSet)> = None;
    for alike in site.open.chunk_by(|(a, _), (b, _)| a.card == b.card) {
        let terms = judge.terms(ask, alike[0].0.card);
        for (slot, gpus) in alike.iter().filter(|(_, gpus)| !(*gpus & open).is_empty()) {
            let cost = terms.cost(slot);
            if best.is_none_or(|(best, _)| cost < best) {
                best = Some((cost, *gpus & open));
            }
        }
    }
    best
}

/// The node's rank with the GPUs that the search found.
pub(crate) fn exact(judge: &mut Judge<'_>, (id, site): (NodeId, &Site), picks: &[Pick]) -> Rank {
    let (mut compromise, mut tally) = (Compromise::default(), Tally::default());
    let mut slots = judge.asks.slots(site);
    for pick in picks {
        let (ask, gpus, count) = (&judge.asks.all[pick.ask], pick.gpus, pick.gpus.len());
        compromise.add(ask, site, Offer { gpus, count });
        for at in gpus.iter() {
            let replicas = judge.replicas(ask, site, GpuSet::of(at));
            tally.add(judge.gpu(ask, site, at, &slots[at]), replicas);
        }
        pick.occupy(&ask.fitting, &mut slots);
    }
    Rank {
        compromise,
        contended: false,
        cost: judge.node(site, tally),
        id,
    }
}

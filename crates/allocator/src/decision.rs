//! One decision: rank the nodes by the best that each could offer, then search them in that order.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::NodeId;
use crate::ask::{Ask, Asks, Offer, When};
use crate::gpu_set::GpuSet;
use crate::policy::{Judge, NodeCost, Outlook, Tally};
use crate::search::{Pick, Searcher};
use crate::selection::Selections;
use crate::site::Site;
use crate::slot::Slot;

/// Ranking looks at each request alone, so a node may turn out dearer than it seemed. This many
/// are compared before the cheapest of them is taken.
const SHORTLIST: usize = 8;

/// Why a decision found no place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Miss {
    Impossible,
    GaveUp,
}

/// What decisions keep from one to the next.
#[derive(Debug, Default)]
pub(crate) struct Knowledge {
    pub selections: Selections,
    pub outlook: Outlook,
}

/// How good a node is for the pod. Lower is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    compromise: Compromise,
    /// The requests seem to get in each other's way, so that a search will probably fail.
    contended: bool,
    cost: NodeCost,
    id: NodeId,
}

/// What comes before any policy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Compromise {
    alternatives_skipped: usize,
    hops: usize,
}

impl Compromise {
    fn add(&mut self, ask: &Ask<'_>, site: &Site, Offer { gpus, count }: Offer) {
        self.alternatives_skipped += ask.rank;
        self.hops += site.topology.hops(gpus, count);
    }
}

/// The best of `among` that `suits`, with a pick for each request.
pub(crate) fn decide(
    asks: &Asks<'_>,
    sites: &[Site],
    among: impl Iterator<Item = NodeId>,
    Knowledge {
        selections,
        outlook,
    }: &mut Knowledge,
    mut suits: impl FnMut(NodeId) -> bool,
) -> Result<(NodeId, Vec<Pick>), Miss> {
    let judge = &mut Judge { asks, outlook };
    let ranks = among.filter_map(|id| estimate(judge, (id, &sites[id.index()]), selections));
    let mut ranks: BinaryHeap<_> = ranks.map(Reverse).collect();
    if ranks.is_empty() {
        return Err(Miss::Impossible);
    }

    let mut searcher = Searcher::new(asks);
    let mut best: Option<(Rank, Vec<Pick>)> = None;
    let mut found = 0;
    while let Some(Reverse(next)) = ranks.pop() {
        let is_settled = best.as_ref().is_some_and(|(best, _)| {
            *best < next || (found >= SHORTLIST && best.compromise <= next.compromise)
        });
        if is_settled || searcher.is_spent() {
            break;
        }
        let (id, site) = (next.id, &sites[next.id.index()]);
        if !suits(id) {
            continue;
        }
        let offers = asks
            .all
            .iter()
            .map(|ask| asks.offer(ask, (id, site), selections));
        if let Some(picks) = searcher.search(judge, site, offers.collect()) {
            found += 1;
            let here = (rank(judge, (id, site), &picks), picks);
            best = best.into_iter().chain([here]).min();
        }
    }
    match best {
        Some((rank, picks)) => Ok((rank.id, picks)),
        None if searcher.gave_up => Err(Miss::GaveUp),
        None => Err(Miss::Impossible),
    }
}

/// The node's rank if each request got its favourite GPUs. `None` only if the pod cannot fit.
#[inline]
fn estimate(
    judge: &mut Judge<'_>,
    (id, site): (NodeId, &Site),
    selections: &mut Selections,
) -> Option<Rank> {
    let asks = judge.asks;
    if !asks.resources(site).covers(asks.pod.resources) {
        return None;
    }
    let (mut compromise, mut tally) = (Compromise::default(), Tally::default());
    let (mut taken, mut contended) = (GpuSet::EMPTY, false);
    for alternatives in &asks.requests {
        let (ask, mut offer) = (asks.all[alternatives.clone()].iter())
            .map(|ask| (ask, asks.offer(ask, (id, site), selections)))
            .find(|(_, offer)| offer.is_enough())?;
        compromise.add(ask, site, offer);
        if ask.want.admin {
            continue;
        }
        offer.gpus = offer.gpus - taken;
        contended |= !offer.is_enough();
        let gpus = favourites(judge, ask, site, offer, &mut tally);
        if ask.fitting.is_whole() {
            taken = taken | gpus;
        }
    }
    Some(Rank {
        compromise,
        contended,
        cost: judge.node(site, tally),
        id,
    })
}

/// The GPUs of `offer` that the policy likes best, which are added to `tally`.
#[inline]
fn favourites(
    judge: &mut Judge<'_>,
    ask: &Ask<'_>,
    site: &Site,
    Offer {
        gpus: offered,
        count,
    }: Offer,
    tally: &mut Tally,
) -> GpuSet {
    let mut chosen = GpuSet::EMPTY;
    while chosen.len() < count {
        let open = offered - chosen;
        let best = match judge.asks.when {
            When::Now => (site.open.iter().map(|(slot, gpus)| (slot, *gpus & open)))
                .filter(|(_, gpus)| !gpus.is_empty())
                .map(|(slot, gpus)| (judge.gpu(ask, site, gpus, slot), gpus))
                .min(),
            When::Vacated => (open
                .iter()
                .map(|at| (site.node.slots[at].card, GpuSet::of(at))))
            .map(|(card, gpu)| (judge.gpu(ask, site, gpu, &Slot::idle(card)), gpu))
            .min(),
        };
        let Some((cost, alike)) = best else { break };
        let gpus: GpuSet = alike.iter().take(count - chosen.len()).collect();
        tally.add(cost, gpus.len());
        chosen = chosen | gpus;
    }
    chosen
}

/// The node's rank with the GPUs that the search found.
fn rank(judge: &mut Judge<'_>, (id, site): (NodeId, &Site), picks: &[Pick]) -> Rank {
    let (mut compromise, mut tally) = (Compromise::default(), Tally::default());
    let mut slots = judge.asks.slots(site);
    for &Pick { ask, gpus } in picks {
        let (ask, count) = (&judge.asks.all[ask], gpus.len());
        compromise.add(ask, site, Offer { gpus, count });
        for at in gpus.iter() {
            tally.add(judge.gpu(ask, site, GpuSet::of(at), &slots[at]), 1);
        }
        ask.fitting.occupy(gpus, &mut slots);
    }
    Rank {
        compromise,
        contended: false,
        cost: judge.node(site, tally),
        id,
    }
}

//! One decision: rank the nodes by the best that each could offer, then search them in that order.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::NodeId;
use crate::ask::Asks;
use crate::policy::Judge;
use crate::search::{Pick, Searcher};
use crate::selection::Selections;
use crate::site::Site;

/// Why a decision found no place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Miss {
    Impossible,
    GaveUp,
}

/// What comes before any policy. The first stage's estimate of it is never too high.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Compromise {
    alternatives_skipped: usize,
    hops: usize,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    compromise: Compromise,
    cost: i64,
    id: NodeId,
    picks: Option<Vec<Pick>>,
}

pub(crate) fn decide<'a>(
    asks: &Asks<'_>,
    sites: &'a [Site],
    among: impl Iterator<Item = NodeId>,
    selections: &mut Selections,
    mut suits: impl FnMut(NodeId) -> bool,
) -> Result<(NodeId, Vec<Pick>), Miss> {
    let judge = Judge { asks };
    let ranked = among.filter_map(|id| {
        let site = &sites[id.index()];
        if !asks.resources(site).covers(asks.pod.resources) {
            return None;
        }
        let (mut compromise, mut cost) = (Compromise::default(), 0);
        for alternatives in &asks.requests {
            let (ask, offer) = asks.all[alternatives.clone()]
                .iter()
                .map(|ask| (ask, asks.offer(ask, (id, site), selections)))
                .find(|(_, offer)| offer.is_enough())?;
            compromise.alternatives_skipped += ask.rank;
            compromise.hops += site.topology.hops(offer.gpus, offer.count);
            cost += offer
                .gpus
                .iter()
                .map(|at| judge.gpu(ask, site, at, &site.node.slots[at]).cost)
                .min()
                .unwrap_or(0);
        }
        Some(Reverse(Candidate {
            compromise,
            cost,
            id,
            picks: None,
        }))
    });
    let mut ranked: BinaryHeap<_> = ranked.collect();
    let mut searcher = Searcher::new(asks, &judge);
    while let Some(Reverse(mut best)) = ranked.pop() {
        if let Some(picks) = best.picks {
            return Ok((best.id, picks));
        }
        if searcher.is_spent() || !suits(best.id) {
            continue;
        }
        let site = &sites[best.id.index()];
        let offers = asks
            .all
            .iter()
            .map(|ask| asks.offer(ask, (best.id, site), selections));
        if let Some(picks) = searcher.search(site, offers.collect()) {
            best.compromise.alternatives_skipped = picks.iter().map(|p| asks.all[p.ask].rank).sum();
            best.picks = Some(picks);
            ranked.push(Reverse(best));
        }
    }
    Err(if searcher.gave_up {
        Miss::GaveUp
    } else {
        Miss::Impossible
    })
}

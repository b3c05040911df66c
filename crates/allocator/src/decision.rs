//! One decision: rank the nodes by the best that each could offer, then search them in that order.

use crate::NodeId;
use crate::ask::Asks;
use crate::policy::{Judge, Outlook};
use crate::rank::{Rank, estimate, exact};
use crate::search::{Pick, Searcher};
use crate::selection::Selections;
use crate::site::Site;

/// Nearly every decision ends among this many nodes, so the others are sorted only if it does not.
const LEADERS: usize = 64;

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

/// The best of `among` that `suits`, with a pick for each request.
pub(crate) fn decide(
    asks: &Asks<'_>,
    sites: &[Site],
    among: impl Iterator<Item = NodeId> + Clone,
    Knowledge {
        selections,
        outlook,
    }: &mut Knowledge,
    mut suits: impl FnMut(NodeId) -> bool,
) -> Result<(NodeId, Vec<Pick>), Miss> {
    let judge = &mut Judge { asks, outlook };
    let estimates = |judge: &mut Judge<'_>, selections: &mut Selections, limit| {
        let ranks =
            (among.clone()).filter_map(|id| estimate(judge, (id, &sites[id.index()]), selections));
        lowest(ranks, limit)
    };
    let mut ranks = estimates(judge, selections, LEADERS);
    if ranks.is_empty() {
        return Err(Miss::Impossible);
    }

    let mut searcher = Searcher::new(asks);
    let mut best: Option<(Rank, Vec<Pick>)> = None;
    let mut found = 0;
    for tried in 0.. {
        if tried == LEADERS {
            ranks = estimates(judge, selections, usize::MAX);
        }
        let Some(&next) = ranks.get(tried) else { break };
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
            let here = (exact(judge, (id, site), &picks), picks);
            best = best.into_iter().chain([here]).min();
        }
    }
    match best {
        Some((rank, picks)) => Ok((rank.id, picks)),
        None if searcher.gave_up => Err(Miss::GaveUp),
        None => Err(Miss::Impossible),
    }
}

/// The `limit` lowest of `ranks`, in order.
fn lowest(mut ranks: impl Iterator<Item = Rank>, limit: usize) -> Vec<Rank> {
    let mut kept: Vec<_> = ranks.by_ref().take(limit).collect();
    kept.sort_unstable();
    for rank in ranks {
        if kept.last().is_some_and(|last| rank < *last) {
            kept.pop();
            kept.insert(kept.partition_point(|other| *other < rank), rank);
        }
    }
    kept
}

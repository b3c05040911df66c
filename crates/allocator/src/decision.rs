//! One decision: rank the nodes by the best that each could offer, then search them in that order.

use crate::NodeId;
use crate::assignment::Assignment;
use crate::node_info::NodeInfo;
use crate::policy::{Forecast, Scorer};
use crate::query::Query;
use crate::rank::{Rank, estimate, exact};
use crate::search::Searcher;
use crate::selection::Selections;

/// Nearly every decision ends among this many nodes.
const FIRST_BATCH: usize = 64;

/// Ranking looks at each request alone, so a node may cost more than was estimated. This many nodes
/// are searched before the cheapest of them is taken.
const SHORTLIST: usize = 8;

/// Why a decision found no place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Miss {
    Impossible,
    GaveUp,
}

/// What decisions keep from one to the next.
#[derive(Debug, Default)]
pub(crate) struct Caches {
    pub selections: Selections,
    pub forecast: Forecast,
}

/// The best feasible node of `among`, with an assignment for each request.
pub(crate) fn decide(
    query: &Query<'_>,
    infos: &[NodeInfo],
    among: impl ExactSizeIterator<Item = NodeId>,
    Caches {
        selections,
        forecast,
    }: &mut Caches,
    mut is_feasible: impl FnMut(NodeId) -> bool,
) -> Result<(NodeId, Vec<Assignment>), Miss> {
    let scorer = &mut Scorer { query, forecast };
    selections.meter.effort.steps += among.len() * query.all.len();
    let mut ranks = Vec::with_capacity(among.len());
    ranks.extend(among.filter_map(|id| estimate(scorer, (id, &infos[id.index()]), selections)));
    if ranks.is_empty() {
        return Err(Miss::Impossible);
    }

    let mut searcher = Searcher::new(query);
    let mut best: Option<(Rank, Vec<Assignment>)> = None;
    let mut found = 0;
    for next in ascending(ranks) {
        // A node that may satisfy an earlier alternative is always worth a search.
        let is_settled = best.as_ref().is_some_and(|(best, _)| {
            *best < next
                || (found >= SHORTLIST
                    && best.alternatives_skipped() <= next.alternatives_skipped())
        });
        if is_settled || searcher.is_spent() {
            break;
        }
        let (id, info) = (next.id, &infos[next.id.index()]);
        if !is_feasible(id) {
            continue;
        }
        let offers = query
            .all
            .iter()
            .map(|request| query.offer(request, (id, info), selections));
        if let Some(assignments) = searcher.search(scorer, info, offers.collect()) {
            found += 1;
            let here = (exact(scorer, (id, info), &assignments), assignments);
            best = best.into_iter().chain([here]).min();
        }
    }
    selections.meter.effort.steps += searcher.spent();
    match best {
        Some((rank, assignments)) => Ok((rank.id, assignments)),
        None if searcher.gave_up => Err(Miss::GaveUp),
        None => Err(Miss::Impossible),
    }
}

/// Sorts only as far as it is read, in ever larger batches.
fn ascending(mut ranks: Vec<Rank>) -> impl Iterator<Item = Rank> {
    let mut sorted = 0;
    (0..ranks.len()).map(move |at| {
        if at == sorted {
            let rest = &mut ranks[sorted..];
            let batch = (sorted * 4).max(FIRST_BATCH).min(rest.len());
            rest.select_nth_unstable(batch - 1);
            rest[..batch].sort_unstable();
            sorted += batch;
        }
        ranks[at]
    })
}

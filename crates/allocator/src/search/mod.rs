//! The exact search for GPUs on one node that take all of a pod's requests at once.
//!
//! It is depth-first, in the order of Kubernetes' own allocator. Each choice narrows what later
//! requests are offered, so dead ends show early, and of interchangeable GPUs only one is tried.

mod tree;

use aliquot_api::Attribute;
use foldhash::HashSet;

use self::tree::Search;
use crate::assignment::Assignment;
use crate::gpu_set::GpuSet;
use crate::gpu_state::GpuState;
use crate::mig::SpotSet;
use crate::node_info::NodeInfo;
use crate::policy::Scorer;
use crate::query::{Offer, Query};

/// The work that one decision may do, in steps of a few nanoseconds, so that no claim stalls the
/// others.
const STEPS: usize = 1_500_000;

/// The most steps for one node, so that a few hard nodes cannot use them all up before an easy one
/// is tried.
const STEPS_ON_A_NODE: usize = STEPS / 10;

/// Searches node after node for one pod, within one bound.
pub(crate) struct Searcher<'a> {
    query: &'a Query<'a>,
    /// The attributes that the pod's constraints name.
    attributes: Vec<Attribute>,
    /// Whether the pod tells GPUs apart by UUID, so that no two are interchangeable.
    names_gpus: bool,
    dead_ends: HashSet<Problem>,
    steps: usize,
    /// Whether the bound has cut any search short.
    pub gave_up: bool,
}

/// Everything that a search's outcome on a node depends on. A cluster has few distinct ones, so
/// failures are cached.
#[derive(PartialEq, Eq, Hash)]
struct Problem {
    offers: Vec<Offer>,
    states: Vec<GpuState>,
    alike: Vec<GpuSet>,
    daemons: u64,
}

impl<'a> Searcher<'a> {
    pub fn new(query: &'a Query<'a>) -> Self {
        let constraints = query.pod.claims.iter().flat_map(|claim| &claim.constraints);
        let mut attributes: Vec<_> = constraints.filter_map(|c| c.attribute).collect();
        attributes.sort();
        attributes.dedup();
        Self {
            query,
            attributes,
            names_gpus: query
                .all
                .iter()
                .any(|request| request.filter.has_own_limits()),
            dead_ends: HashSet::default(),
            steps: STEPS,
            gave_up: false,
        }
    }

    pub fn spent(&self) -> usize {
        STEPS - self.steps
    }

    pub fn is_spent(&self) -> bool {
        self.steps == 0
    }

    /// Finds an assignment for each request. `offers` has one entry for each of [`Query::all`].
    pub fn search(
        &mut self,
        scorer: &mut Scorer<'_>,
        info: &NodeInfo,
        offers: Vec<Offer>,
    ) -> Option<Vec<Assignment>> {
        let spare = self
            .query
            .resources(info)
            .saturating_sub(self.query.pod.resources);
        let alike = self.attributes.iter().flat_map(|a| info.topology.alike(*a));
        let problem = Problem {
            states: self.query.states(info),
            alike: alike.copied().collect(),
            daemons: spare.pods.min(self.query.requests.len() as u64),
            offers,
        };
        if self.dead_ends.contains(&problem) {
            return None;
        }

        let allowed = self.steps.min(STEPS_ON_A_NODE);
        let mut search = Search {
            searcher: self,
            scorer,
            info,
            assignments: Vec::new(),
            steps: allowed,
        };
        let found = search.place_rest(&problem.offers, &problem.states, problem.daemons);
        let Search {
            assignments, steps, ..
        } = search;
        self.steps -= allowed - steps;
        self.gave_up |= !found && steps == 0;
        if found {
            return Some(arranged(assignments, &problem.states));
        }
        if !self.names_gpus {
            self.dead_ends.insert(problem);
        }
        None
    }
}

/// `assignments`, with each MIG instance at the one spot that is best beside the others on its GPU.
fn arranged(mut assignments: Vec<Assignment>, states: &[GpuState]) -> Vec<Assignment> {
    let instances = assignments
        .iter()
        .filter(|assignment| !assignment.spots.is_empty());
    for at in instances
        .map(|assignment| assignment.gpus)
        .collect::<GpuSet>()
        .iter()
    {
        let here = assignments.iter_mut().filter_map(|assignment| {
            let nth = assignment.gpus.iter().position(|gpu| gpu == at)?;
            assignment.spots.get_mut(nth)
        });
        let here: Vec<_> = here.collect();
        let wanted: Vec<_> = here.iter().map(|spots| **spots).collect();
        let both = states[at].geometry.as_ref().zip(states[at].layout());
        let best = both.and_then(|(geometry, layout)| geometry.best(layout, &wanted));
        let best = best.expect("the search has seen that they fit together");
        for (spots, spot) in here.into_iter().zip(best) {
            *spots = SpotSet::of(spot);
        }
    }
    assignments
}

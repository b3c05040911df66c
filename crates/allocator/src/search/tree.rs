//! The choices on one node: for each request an alternative, its GPUs, and under MIG a profile on each.

use aliquot_api::{Attribute, MAX_DEVICES};

use super::Searcher;
use crate::assignment::Assignment;
use crate::gpu_set::GpuSet;
use crate::gpu_state::{GpuState, Mode};
use crate::mig::SpotSet;
use crate::node_info::NodeInfo;
use crate::policy::Scorer;
use crate::query::Offer;
use crate::{Constraint, Relation};

pub(super) struct Search<'a, 'j> {
    pub scorer: &'a mut Scorer<'j>,
    pub searcher: &'a Searcher<'a>,
    pub info: &'a NodeInfo,
    pub assignments: Vec<Assignment>,
    pub steps: usize,
}

/// The state in which one alternative chooses its GPUs.
#[derive(Clone, Copy)]
struct Turn<'a> {
    request: usize,
    offers: &'a [Offer],
    /// The GPUs, with the earlier assignments booked.
    states: &'a [GpuState],
    /// How many more MPS daemons the node has pod slots for.
    daemons: u64,
}

impl Search<'_, '_> {
    pub fn place_rest(&mut self, offers: &[Offer], states: &[GpuState], daemons: u64) -> bool {
        let query = self.searcher.query;
        let limits = &query.limits;
        self.spend(limits.len() * offers.len() * states.len());
        if !(limits.iter()).all(|limit| limit.may_hold(query, &self.assignments, offers, states)) {
            return false;
        }
        let rest = &query.requests[self.assignments.len()..];
        let Some(alternatives) = rest.first() else {
            return true;
        };
        let possible =
            (rest.iter()).all(|range| offers[range.clone()].iter().any(|o| o.is_enough()));
        let turn = |request| Turn {
            request,
            offers,
            states,
            daemons,
        };
        possible && alternatives.clone().any(|request| self.take(turn(request)))
    }

    /// Tries the GPUs that are closest to each other first, and among those the ones that the policy
    /// scores best.
    fn take(&mut self, turn: Turn<'_>) -> bool {
        let query = self.searcher.query;
        let (request, info) = (&query.all[turn.request], self.info);
        let Offer { gpus, count } = turn.offers[turn.request];
        let in_claim = (self.assignments.iter())
            .filter(|assignment| query.all[assignment.request].claim == request.claim);
        let devices = count
            + in_claim
                .map(|assignment| assignment.gpus.len())
                .sum::<usize>();
        let gpus = gpus.filter(|at| request.filter.fits(&turn.states[at], count).is_ok());
        if devices > MAX_DEVICES || gpus.len() < count || !self.spend(8 * gpus.len()) {
            return false;
        }

        let mut order: Vec<_> = gpus.iter().collect();
        order.sort_by_cached_key(|at| {
            self.scorer
                .preference(request, info, *at, &turn.states[*at])
        });
        if count < 2 {
            return self.choose(turn, &order, gpus, GpuSet::EMPTY);
        }
        let mut near: Vec<_> = info.topology.neighbourhoods(gpus, count).collect();
        // The smallest group that will do comes first, which leaves larger groups for larger
        // requests.
        near.sort_by_key(|(distance, gpus)| (*distance, gpus.len()));
        let mut tried: Vec<GpuSet> = Vec::new();
        near.into_iter().any(|(_, gpus)| {
            let is_new = tried.iter().all(|earlier| !(gpus - *earlier).is_empty());
            tried.push(gpus);
            is_new && self.choose(turn, &order, gpus, GpuSet::EMPTY)
        })
    }

    /// Tries each way of filling `chosen` up from `open`.
    fn choose(
        &mut self,
        turn: Turn<'_>,
        order: &[usize],
        mut open: GpuSet,
        chosen: GpuSet,
    ) -> bool {
        let missing = turn.offers[turn.request].count - chosen.len();
        if missing == 0 {
            let (request, gpus, spots) = (turn.request, chosen, Vec::new());
            return self.cut(
                turn,
                Assignment {
                    request,
                    gpus,
                    spots,
                },
            );
        }
        let request = &self.searcher.query.all[turn.request];
        for &at in order {
            if !open.contains(at) {
                continue;
            }
            if open.len() < missing || !self.spend(order.len() + request.constraints().count()) {
                return false;
            }
            let gpu = GpuSet::of(at);
            let rest = self.obeying(request.constraints(), gpu, open - gpu);
            if self.choose(turn, order, rest, chosen | gpu) {
                return true;
            }
            self.spend(open.len() * turn.offers.len() / 4);
            open = (open - gpu).filter(|other| !self.are_interchangeable(turn, at, other));
        }
        false
    }

    /// Under MIG, tries each profile on each GPU that `assignment` has none on yet.
    fn cut(&mut self, turn: Turn<'_>, assignment: Assignment) -> bool {
        let filter = &self.searcher.query.all[turn.request].filter;
        let next = filter
            .mig
            .and_then(|_| assignment.gpus.iter().nth(assignment.spots.len()));
        let Some(at) = next else {
            return self.book(turn, assignment);
        };
        let state = &turn.states[at];
        filter.instances(state).any(|(_, spots)| {
            let wanted: Vec<_> = self.instances_on(at).chain([spots]).collect();
            let both = state.geometry.as_ref().zip(state.layout());
            let mut assignment = assignment.clone();
            assignment.spots.push(spots);
            self.spend(32 * wanted.len())
                && both.is_some_and(|(geometry, layout)| geometry.can_add(layout, &wanted))
                && self.cut(turn, assignment)
        })
    }

    /// The MIG instances that earlier assignments have on a GPU.
    fn instances_on(&self, at: usize) -> impl Iterator<Item = SpotSet> {
        self.assignments
            .iter()
            .filter_map(move |assignment| assignment.spots_on(at))
    }

    fn book(&mut self, turn: Turn<'_>, assignment: Assignment) -> bool {
        let query = self.searcher.query;
        let (request, gpus) = (&query.all[turn.request], assignment.gpus);
        let mut states = turn.states.to_vec();
        let Some(daemons) = self.occupy(&assignment, &mut states, turn.daemons) else {
            return false;
        };

        let mut offers = turn.offers.to_vec();
        let later = query.requests[self.assignments.len()].end..;
        for (other, offer) in query.all[later.clone()].iter().zip(&mut offers[later]) {
            self.spend(2 + request.constraints_with(other).count() * gpus.len());
            offer.gpus = self.obeying(request.constraints_with(other), gpus, offer.gpus);
            if request.conflicts_with(other) {
                offer.gpus = offer.gpus - gpus;
            }
        }

        self.assignments.push(assignment);
        if self.place_rest(&offers, &states, daemons) {
            return true;
        }
        self.assignments.pop();
        false
    }

    /// Books `assignment`, if its GPUs work as a set. Returns the pod slots that are left for MPS
    /// daemons.
    fn occupy(
        &mut self,
        assignment: &Assignment,
        states: &mut [GpuState],
        daemons: u64,
    ) -> Option<u64> {
        let filter = &self.searcher.query.all[assignment.request].filter;
        self.spend(4 * states.len());

        if filter.has_own_limits() {
            self.spend(32 * assignment.gpus.len());
            assignment.grant(filter, &self.info.node, None)?;
        }
        let starts_daemon = (assignment.gpus.iter()).all(|at| filter.starts_daemon(&states[at]));
        if !assignment.occupy(filter, states) {
            return None;
        }
        daemons.checked_sub(starts_daemon.into())
    }

    /// Those of `open` that `constraints` allow beside `taken`.
    fn obeying<'c>(
        &self,
        constraints: impl Iterator<Item = &'c Constraint>,
        taken: GpuSet,
        open: GpuSet,
    ) -> GpuSet {
        constraints.fold(open, |open, constraint| {
            let Some(attribute) = constraint.attribute else {
                return GpuSet::EMPTY;
            };
            let alike = self.info.topology.alike(attribute);
            let alike: GpuSet = taken.iter().map(|at| alike[at]).collect();
            match constraint.relation {
                Relation::Match => open & alike,
                Relation::Distinct => open - alike,
            }
        })
    }

    /// Whether swapping two GPUs turns any solution from here on into another.
    fn are_interchangeable(&self, turn: Turn<'_>, a: usize, b: usize) -> bool {
        let same_or_unique = |attribute: &Attribute| {
            let alike = self.info.topology.alike(*attribute);
            alike[a] == alike[b] || (alike[a].len() == 1 && alike[b].len() == 1)
        };
        let offered_alike = |offer: &Offer| offer.gpus.contains(a) == offer.gpus.contains(b);
        !self.searcher.names_gpus
            && turn.states[a] == turn.states[b]
            && (!matches!(turn.states[a].mode, Some(Mode::Mig(_)))
                || self.instances_on(a).eq(self.instances_on(b)))
            && self.searcher.attributes.iter().all(same_or_unique)
            && turn.offers[turn.request..].iter().all(offered_alike)
    }

    /// Spends `steps`, and returns whether any are left.
    fn spend(&mut self, steps: usize) -> bool {
        self.steps = self.steps.saturating_sub(steps);
        self.steps > 0
    }
}

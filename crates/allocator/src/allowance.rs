//! Keeps a pod's claims within its allowance while they are being placed.

use aliquot_api::Measure;

use crate::Subrequest;
use crate::assignment::Assignment;
use crate::gpu_set::GpuSet;
use crate::gpu_state::GpuState;
use crate::node_info::NodeInfo;
use crate::query::{Offer, Query, RequestData};

/// From [`aliquot_api::Booking::cost`].
type Costs = [(Measure, u64)];

/// One entry of an allowance.
#[derive(Clone, Debug)]
pub(crate) struct Limit {
    pub measure: Measure,
    pub most: u64,
}

impl Limit {
    pub fn counts(&self, subrequest: &Subrequest) -> bool {
        !subrequest.admin
            && !matches!(&self.measure, Measure::Class(class) if *class != subrequest.class)
    }

    /// Whether the limit allows a request for `count` GPUs to have one booking with these `costs`.
    #[inline]
    fn admits(&self, costs: &Costs, count: usize) -> bool {
        match self.measure {
            Measure::Class(_) => self.covers(costs, count),
            _ => self.covers(costs, 1),
        }
    }

    /// Whether it covers `count` bookings with these `costs`.
    fn covers(&self, costs: &Costs, count: usize) -> bool {
        self.cost(costs) * count as u64 <= self.most
    }

    pub fn spent(&self, query: &Query<'_>, assignments: &[Assignment], states: &[GpuState]) -> u64 {
        let assignments = assignments
            .iter()
            .map(|assignment| (assignment, &query.all[assignment.request]));
        let counted = assignments.filter(|(_, request)| self.counts(request.spec));
        let bookings = counted.flat_map(|(assignment, request)| {
            (assignment.gpus.iter())
                .map(move |at| assignment.booking(&request.filter, at, &states[at]))
        });
        bookings.map(|booking| self.cost(&booking.cost())).sum()
    }

    /// Whether the limit can still be met, given `assignments` and the least that the remaining
    /// requests could cost.
    pub fn may_hold(
        &self,
        query: &Query<'_>,
        assignments: &[Assignment],
        offers: &[Offer],
        states: &[GpuState],
    ) -> bool {
        let rest = query.requests[assignments.len()..]
            .iter()
            .filter_map(|all| {
                let possible = all.clone().filter(|request| offers[*request].is_enough());
                let least = possible
                    .map(|request| self.least(&query.all[request], offers[request], states));
                least.min()
            });
        self.spent(query, assignments, states) + rest.sum::<u64>() <= self.most
    }

    fn least(
        &self,
        request: &RequestData<'_>,
        Offer { gpus, count }: Offer,
        states: &[GpuState],
    ) -> u64 {
        let on = |at: usize| self.cost(&request.filter.least(&states[at]).cost());
        let costs = gpus.iter().filter(|_| self.counts(request.spec)).map(on);
        costs.min().unwrap_or(0) * count as u64
    }

    /// A booking's cost in this limit's measure. In a class's measure, every booking costs one unit.
    #[inline]
    fn cost(&self, costs: &Costs) -> u64 {
        let own = costs.iter().find(|(measure, _)| *measure == self.measure);
        own.map_or(1, |(_, amount)| *amount)
    }
}

impl RequestData<'_> {
    /// Whether the allowance could cover this GPU as one of the request's `count`.
    #[inline]
    pub fn affords(&self, state: &GpuState, count: usize) -> bool {
        self.limits.is_empty() || {
            let least = self.filter.least(state).cost();
            self.limits.iter().all(|limit| limit.admits(&least, count))
        }
    }

    /// The GPUs in `room` that pass [`Self::affords`], which depends only on their hardware.
    #[inline]
    pub fn affordable(&self, room: GpuSet, info: &NodeInfo, count: usize) -> GpuSet {
        if self.limits.is_empty() || !room.has(count) {
            return room;
        }
        let kinds = (info.open).chunk_by(|(a, _), (b, _)| a.has_hardware_of(b));
        let too_costly = kinds.filter(|alike| !self.affords(&alike[0].0, count));
        room - too_costly.flatten().map(|(_, gpus)| *gpus).collect()
    }

    /// Whether the allowance could cover `count` of the offered GPUs, if each cost as little as the
    /// cheapest.
    #[inline]
    pub fn affords_all(&self, Offer { gpus, count }: Offer, info: &NodeInfo) -> bool {
        let covers = |limit: &Limit| {
            let mut offered = info
                .open
                .iter()
                .filter(|(_, alike)| !(*alike & gpus).is_empty());
            offered.any(|(state, _)| limit.covers(&self.filter.least(state).cost(), count))
        };
        count < 2 || self.limits.iter().all(covers)
    }
}

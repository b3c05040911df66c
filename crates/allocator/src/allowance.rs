//! Holds a pod's claims to its allowance while they are being placed.

use aliquot_api::Measure;

use crate::Want;
use crate::ask::{Ask, Asks, Offer};
use crate::gpu_set::GpuSet;
use crate::pick::Pick;
use crate::site::Site;
use crate::slot::Slot;

/// From [`aliquot_api::Booking::cost`].
type Costs = [(Measure, u64)];

/// One entry of an allowance.
#[derive(Clone, Debug)]
pub(crate) struct Limit {
    pub measure: Measure,
    pub most: u64,
}

impl Limit {
    pub fn counts(&self, want: &Want) -> bool {
        !want.admin && !matches!(&self.measure, Measure::Class(class) if *class != want.class)
    }

    /// Whether a request that counts could have a booking with these `costs` as one of its `count`.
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

    pub fn spent(&self, asks: &Asks<'_>, picks: &[Pick], slots: &[Slot]) -> u64 {
        let picks = picks.iter().map(|pick| (pick, &asks.all[pick.ask]));
        let counted = picks.filter(|(_, ask)| self.counts(ask.want));
        let bookings = counted.flat_map(|(pick, ask)| {
            (pick.gpus.iter()).map(move |at| pick.booking(&ask.fitting, at, &slots[at]))
        });
        bookings.map(|booking| self.cost(&booking.cost())).sum()
    }

    /// Whether it holds with `picks`, and with the least that the other requests could cost.
    pub fn may_hold(
        &self,
        asks: &Asks<'_>,
        picks: &[Pick],
        offers: &[Offer],
        slots: &[Slot],
    ) -> bool {
        let rest = asks.requests[picks.len()..].iter().filter_map(|all| {
            let possible = all.clone().filter(|ask| offers[*ask].is_enough());
            let least = possible.map(|ask| self.least(&asks.all[ask], offers[ask], slots));
            least.min()
        });
        self.spent(asks, picks, slots) + rest.sum::<u64>() <= self.most
    }

    fn least(&self, ask: &Ask<'_>, Offer { gpus, count }: Offer, slots: &[Slot]) -> u64 {
        let on = |at: usize| self.cost(&ask.fitting.least(&slots[at]).cost());
        let costs = gpus.iter().filter(|_| self.counts(ask.want)).map(on);
        costs.min().unwrap_or(0) * count as u64
    }

    /// A booking is one unit of its class.
    #[inline]
    fn cost(&self, costs: &Costs) -> u64 {
        let own = costs.iter().find(|(measure, _)| *measure == self.measure);
        own.map_or(1, |(_, amount)| *amount)
    }
}

impl Ask<'_> {
    /// Whether the allowance could cover `slot` as one of its `count` GPUs.
    #[inline]
    pub fn affords(&self, slot: &Slot, count: usize) -> bool {
        self.limits.is_empty() || {
            let least = self.fitting.least(slot).cost();
            self.limits.iter().all(|limit| limit.admits(&least, count))
        }
    }

    /// Those of `room` that it [`Self::affords`], which depends on their hardware alone.
    #[inline]
    pub fn affordable(&self, room: GpuSet, site: &Site, count: usize) -> GpuSet {
        if self.limits.is_empty() || !room.has(count) {
            return room;
        }
        let kinds = (site.open).chunk_by(|(a, _), (b, _)| a.has_hardware_of(b));
        let dear = kinds.filter(|alike| !self.affords(&alike[0].0, count));
        room - dear.flatten().map(|(_, gpus)| *gpus).collect()
    }

    /// Whether the allowance could cover all that it needs of an offer of open GPUs, if each cost
    /// as little as the cheapest.
    #[inline]
    pub fn affords_all(&self, Offer { gpus, count }: Offer, site: &Site) -> bool {
        let covers = |limit: &Limit| {
            let mut offered = site
                .open
                .iter()
                .filter(|(_, alike)| !(*alike & gpus).is_empty());
            offered.any(|(slot, _)| limit.covers(&self.fitting.least(slot).cost(), count))
        };
        count < 2 || self.limits.iter().all(covers)
    }
}

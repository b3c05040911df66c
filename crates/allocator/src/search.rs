//! The exact search for GPUs on one node that take all of a pod's requests at once.
//!
//! It is depth-first, in the order of Kubernetes' own allocator. Each choice narrows what later
//! requests are offered, so dead ends show early, and of interchangeable GPUs only one is tried.

use aliquot_api::Attribute;
use foldhash::HashSet;

use crate::ask::{Ask, Asks, MAX_DEVICES, Offer};
use crate::gpu_set::GpuSet;
use crate::policy::Judge;
use crate::site::Site;
use crate::slot::Slot;
use crate::{Constraint, Relation};

/// The work that one decision may do, in steps of some nanoseconds, so that no claim stalls others.
const STEPS: usize = 1_500_000;

/// One node's part of that. A few hard nodes must not hide an easy one.
const STEPS_ON_A_NODE: usize = STEPS / 10;

/// The GPUs that a request gets, and through which of [`Asks::all`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Pick {
    pub ask: usize,
    pub gpus: GpuSet,
}

/// Searches node after node for one pod, within one bound.
pub(crate) struct Searcher<'a> {
    asks: &'a Asks<'a>,
    /// The attributes that the pod's constraints name.
    attributes: Vec<Attribute>,
    /// Whether the pod tells GPUs apart by UUID, so that no two are interchangeable.
    names_gpus: bool,
    dead_ends: HashSet<Problem>,
    steps: usize,
    /// Whether the bound has cut any search short.
    pub gave_up: bool,
}

/// All that the outcome on a node depends on. A cluster has few different ones.
#[derive(PartialEq, Eq, Hash)]
struct Problem {
    offers: Vec<Offer>,
    slots: Vec<Slot>,
    alike: Vec<GpuSet>,
    daemons: u64,
}

impl<'a> Searcher<'a> {
    pub fn new(asks: &'a Asks<'a>) -> Self {
        let constraints = asks.pod.claims.iter().flat_map(|claim| &claim.constraints);
        let mut attributes: Vec<_> = constraints.filter_map(|c| c.attribute).collect();
        attributes.sort();
        attributes.dedup();
        Self {
            asks,
            attributes,
            names_gpus: asks.all.iter().any(|ask| ask.fitting.has_own_limits()),
            dead_ends: HashSet::default(),
            steps: STEPS,
            gave_up: false,
        }
    }

    pub fn is_spent(&self) -> bool {
        self.steps == 0
    }

    /// A pick for each request. `offers` is in step with [`Asks::all`].
    pub fn search(
        &mut self,
        judge: &mut Judge<'_>,
        site: &Site,
        offers: Vec<Offer>,
    ) -> Option<Vec<Pick>> {
        let spare = self
            .asks
            .resources(site)
            .saturating_sub(self.asks.pod.resources);
        let alike = self.attributes.iter().flat_map(|a| site.topology.alike(*a));
        let problem = Problem {
            slots: self.asks.slots(site),
            alike: alike.copied().collect(),
            daemons: spare.pods.min(self.asks.requests.len() as u64),
            offers,
        };
        if self.dead_ends.contains(&problem) {
            return None;
        }

        let allowed = self.steps.min(STEPS_ON_A_NODE);
        let mut search = Search {
            searcher: self,
            judge,
            site,
            picks: Vec::new(),
            steps: allowed,
        };
        let found = search.place_rest(&problem.offers, &problem.slots, problem.daemons);
        let Search { picks, steps, .. } = search;
        self.steps -= allowed - steps;
        self.gave_up |= !found && steps == 0;
        if !found && !self.names_gpus {
            self.dead_ends.insert(problem);
        }
        found.then_some(picks)
    }
}

struct Search<'a, 'j> {
    judge: &'a mut Judge<'j>,
    searcher: &'a Searcher<'a>,
    site: &'a Site,
    picks: Vec<Pick>,
    steps: usize,
}

/// The state in which one alternative chooses its GPUs.
#[derive(Clone, Copy)]
struct Turn<'a> {
    ask: usize,
    offers: &'a [Offer],
    /// With the earlier picks booked.
    slots: &'a [Slot],
    /// How many more MPS daemons the node has pod slots for.
    daemons: u64,
}

impl Search<'_, '_> {
    fn place_rest(&mut self, offers: &[Offer], slots: &[Slot], daemons: u64) -> bool {
        let rest = &self.searcher.asks.requests[self.picks.len()..];
        let Some(alternatives) = rest.first() else {
            return true;
        };
        let possible = (rest.iter()).all(|asks| offers[asks.clone()].iter().any(|o| o.is_enough()));
        let turn = |ask| Turn {
            ask,
            offers,
            slots,
            daemons,
        };
        possible && alternatives.clone().any(|ask| self.take(turn(ask)))
    }

    /// Tries the GPUs that are closest to each other first, and among those the policy's favourites.
    fn take(&mut self, turn: Turn<'_>) -> bool {
        let asks = self.searcher.asks;
        let (ask, site) = (&asks.all[turn.ask], self.site);
        let Offer { gpus, count } = turn.offers[turn.ask];
        let in_claim = (self.picks.iter()).filter(|pick| asks.all[pick.ask].claim == ask.claim);
        let devices = count + in_claim.map(|pick| pick.gpus.len()).sum::<usize>();
        let gpus = gpus.filter(|at| ask.fitting.fits(&turn.slots[at], count).is_ok());
        if devices > MAX_DEVICES || gpus.len() < count || !self.spend(8 * gpus.len()) {
            return false;
        }

        let mut order: Vec<_> = gpus.iter().collect();
        order.sort_by_cached_key(|at| self.judge.preference(ask, site, *at, &turn.slots[*at]));
        if count < 2 {
            return self.choose(turn, &order, gpus, GpuSet::EMPTY);
        }
        let mut near: Vec<_> = site.topology.neighbourhoods(gpus, count).collect();
        // The smallest that will do, which leaves larger ones for larger requests.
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
        let missing = turn.offers[turn.ask].count - chosen.len();
        if missing == 0 {
            return self.book(turn, chosen);
        }
        let ask = &self.searcher.asks.all[turn.ask];
        for &at in order {
            if !open.contains(at) {
                continue;
            }
            if open.len() < missing || !self.spend(order.len() + ask.constraints().count()) {
                return false;
            }
            let gpu = GpuSet::of(at);
            let rest = self.obeying(ask.constraints(), gpu, open - gpu);
            if self.choose(turn, order, rest, chosen | gpu) {
                return true;
            }
            self.spend(open.len() * turn.offers.len() / 4);
            open = (open - gpu).filter(|other| !self.are_interchangeable(turn, at, other));
        }
        false
    }

    fn book(&mut self, turn: Turn<'_>, gpus: GpuSet) -> bool {
        let asks = self.searcher.asks;
        let ask = &asks.all[turn.ask];
        let mut slots = turn.slots.to_vec();
        let Some(daemons) = self.occupy(ask, gpus, &mut slots, turn.daemons) else {
            return false;
        };

        let mut offers = turn.offers.to_vec();
        let later = asks.requests[self.picks.len()].end..;
        for (other, offer) in asks.all[later.clone()].iter().zip(&mut offers[later]) {
            self.spend(2 + ask.constraints_with(other).count() * gpus.len());
            offer.gpus = self.obeying(ask.constraints_with(other), gpus, offer.gpus);
            if ask.shuns(other) {
                offer.gpus = offer.gpus - gpus;
            }
        }

        let ask = turn.ask;
        self.picks.push(Pick { ask, gpus });
        if self.place_rest(&offers, &slots, daemons) {
            return true;
        }
        self.picks.pop();
        false
    }

    /// Books `ask` on `gpus`, if they suit it as a set. Returns the pod slots left for daemons.
    fn occupy(
        &mut self,
        ask: &Ask<'_>,
        gpus: GpuSet,
        slots: &mut [Slot],
        daemons: u64,
    ) -> Option<u64> {
        self.spend(4 * slots.len());

        if ask.fitting.has_own_limits() {
            self.spend(32 * gpus.len());
            let gpus = gpus.iter().map(|at| &self.site.node.gpus[at]);
            ask.fitting.grant(gpus.collect(), None)?;
        }
        let starts_daemon = ask.want.mps().is_some() && gpus.iter().all(|at| slots[at].is_idle());
        if !ask.fitting.occupy(gpus, slots) {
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
            let alike = self.site.topology.alike(attribute);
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
            let alike = self.site.topology.alike(*attribute);
            alike[a] == alike[b] || (alike[a].len() == 1 && alike[b].len() == 1)
        };
        let offered_alike = |offer: &Offer| offer.gpus.contains(a) == offer.gpus.contains(b);
        !self.searcher.names_gpus
            && turn.slots[a] == turn.slots[b]
            && self.searcher.attributes.iter().all(same_or_unique)
            && turn.offers[turn.ask..].iter().all(offered_alike)
    }

    /// Whether any steps are left afterwards.
    fn spend(&mut self, steps: usize) -> bool {
        self.steps = self.steps.saturating_sub(steps);
        self.steps > 0
    }
}

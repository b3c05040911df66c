//! A pod's requests in one flat list, and the GPUs of a node that each could have by itself.

use std::ops::Range;

use aliquot_api::{MAX_DEVICES, Taint};

use crate::allowance::Limit;
use crate::fit::Fitting;
use crate::gpu_set::GpuSet;
use crate::mig::Memo;
use crate::node::Owner;
use crate::policy::Partition;
use crate::selection::{SelectionId, Selections};
use crate::site::Site;
use crate::slot::Slot;
use crate::{Constraint, Count, NodeId, Pod, Resources, Want};

/// Which state of the nodes a question is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum When {
    Now,
    /// Once whatever is in the way has left.
    Vacated,
}

pub(crate) struct Asks<'a> {
    pub pod: &'a Pod,
    pub when: When,
    /// Whether a node whose GPUs are all full is of no use.
    pub needs_room: bool,
    pub owner: Option<Owner>,
    pub limits: Vec<Limit>,
    /// Every alternative of every request.
    pub all: Vec<Ask<'a>>,
    /// Each request's alternatives within `all`.
    pub requests: Vec<Range<usize>>,
}

/// One alternative of one request.
pub(crate) struct Ask<'a> {
    pub fitting: Fitting<'a>,
    pub want: &'a Want,
    /// Its claim's position in the pod.
    pub claim: usize,
    /// Its own position among the request's alternatives.
    pub rank: usize,
    /// The alternatives before it, within [`Asks::all`].
    earlier: Range<usize>,
    pub selection: SelectionId,
    /// One bit for each of the claim's constraints that covers it.
    covered_by: u64,
    constraints: &'a [Constraint],
    /// Those of the pod's allowance that it counts towards.
    pub limits: Vec<Limit>,
    /// `Some` if it asks for MIG.
    tried: Option<Box<Tried>>,
}

/// What a request for MIG has made of each layout so far.
#[derive(Default)]
struct Tried {
    fits: Memo<bool>,
    partitions: Memo<Option<Partition>>,
}

/// A request needs `count` of `gpus`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Offer {
    pub gpus: GpuSet,
    pub count: usize,
}

impl Offer {
    const NONE: Self = Self {
        gpus: GpuSet::EMPTY,
        count: 1,
    };

    pub fn is_enough(self) -> bool {
        self.gpus.has(self.count)
    }
}

impl<'a> Asks<'a> {
    pub fn new(pod: &'a Pod, when: When, selections: &mut Selections) -> Self {
        selections.trim();
        let limits = pod
            .allowance
            .iter()
            .map(|(measure, most)| Limit { measure, most });
        let limits: Vec<_> = limits.collect();
        let (mut all, mut requests) = (Vec::new(), Vec::new());
        for (position, claim) in pod.claims.iter().enumerate() {
            for alternatives in &claim.requests {
                let first = all.len();
                requests.push(first..first + alternatives.len());
                all.extend(alternatives.iter().enumerate().map(|(rank, want)| {
                    let fitting = Fitting::new(&claim.claim, want);
                    Ask {
                        tried: fitting.mig.map(|_| Box::default()),
                        fitting,
                        want,
                        claim: position,
                        rank,
                        earlier: first..first + rank,
                        selection: selections.id(&want.selectors),
                        covered_by: (claim.constraints.iter().zip(0..u64::BITS))
                            .filter(|(constraint, _)| constraint.covers(want))
                            .fold(0, |bits, (_, bit)| bits | 1 << bit),
                        constraints: &claim.constraints,
                        limits: (limits.iter().filter(|limit| limit.counts(want)).cloned())
                            .collect(),
                    }
                }));
            }
        }
        let books = |asks: &Range<usize>| all[asks.clone()].iter().all(|ask| !ask.want.admin);
        Self {
            pod,
            when,
            needs_room: when == When::Now && requests.iter().any(books),
            owner: pod.owner.as_deref().map(Owner::new),
            limits,
            all,
            requests,
        }
    }

    /// What the node has beside GPUs.
    pub fn resources(&self, site: &Site) -> Resources {
        match self.when {
            When::Now => site.free,
            When::Vacated => site.total,
        }
    }

    pub fn slots(&self, site: &Site) -> Vec<Slot> {
        let slots = site.node.slots.iter().map(|slot| match self.when {
            When::Now => slot.clone(),
            When::Vacated => slot.vacated(),
        });
        slots.collect()
    }

    /// The GPUs that are kept for other pods.
    pub fn held(&self, ask: &Ask<'_>, site: &Site) -> GpuSet {
        match self.when {
            _ if ask.want.admin || site.holds.is_empty() => GpuSet::EMPTY,
            When::Now => site.held(|priority| priority > self.pod.priority),
            When::Vacated => site.held(|priority| priority >= self.pod.priority),
        }
    }

    /// The GPUs that `ask` could have if it were the pod's only request.
    #[inline]
    pub fn offer(
        &self,
        ask: &Ask<'_>,
        (id, site): (NodeId, &Site),
        selections: &mut Selections,
    ) -> Offer {
        // As in Kubernetes, a selector that fails is an error, and no reason to try the next.
        let is_broken = |earlier: &Ask<'_>| {
            let verdict = selections.verdict(earlier.selection, id, site);
            verdict.matched.is_empty() && !verdict.failed.is_empty()
        };
        if self.all[ask.earlier.clone()].iter().any(is_broken) {
            return Offer::NONE;
        }
        let mut verdict = || selections.verdict(ask.selection, id, site);
        let count = match ask.want.count {
            Count::Exactly(count) => count,
            Count::All if verdict().failed.is_empty() => verdict().matched.len().max(1),
            Count::All => return Offer::NONE,
        };
        let suits = |slot: &Slot| ask.fitting.suits(slot).is_ok() && ask.affords(slot, count);
        let node = &site.node;
        let room: GpuSet = match self.when {
            _ if ask.want.admin => node.all(),
            When::Now => ask.affordable(ask.room(site, count), site, count),
            When::Vacated => (node.all()).filter(|at| suits(&node.slots[at])),
        };
        // Most nodes of a busy cluster stop here, before any selector is looked at.
        if !room.has(count) || count > MAX_DEVICES {
            return Offer::NONE;
        }
        let closed = self.held(ask, site) | ask.excluded(site) | ask.without_attribute(room, site);
        let tainted: GpuSet = ask.untolerated(site).map(|(_, gpus)| *gpus).collect();
        let gpus = (room & verdict().matched) - closed - tainted;
        Offer { gpus, count }
    }
}

impl<'a> Ask<'a> {
    /// The GPUs that it fits on now, as one of its `count`.
    #[inline]
    fn room(&self, site: &Site, count: usize) -> GpuSet {
        let fits = |slot: &Slot| self.fitting.fits(slot, count).is_ok();
        match &self.tried {
            Some(tried) => {
                site.open_where(|slot| tried.fits.get(slot, || fits(slot)) == Some(true))
            }
            None => site.open_where(fits),
        }
    }

    /// The MIG instance that it would get of `slot`.
    pub fn partition(&self, slot: &Slot) -> Option<Partition> {
        let partitions = &self.tried.as_ref()?.partitions;
        partitions.get(slot, || Partition::new(&self.fitting, slot))?
    }

    /// The constraints that cover both this and `other`.
    pub fn constraints_with(&self, other: &Self) -> impl Iterator<Item = &'a Constraint> + use<'a> {
        let same_claim = self.claim == other.claim;
        let mut bits = if same_claim {
            self.covered_by & other.covered_by
        } else {
            0
        };
        let constraints = self.constraints;
        std::iter::from_fn(move || {
            let constraint = constraints
                .get(bits.trailing_zeros() as usize)
                .filter(|_| bits != 0)?;
            bits &= bits - 1;
            Some(constraint)
        })
    }

    pub fn constraints(&self) -> impl Iterator<Item = &'a Constraint> + use<'a> {
        self.constraints_with(self)
    }

    /// Whether this and `other` may never have the same GPU, however much room it has.
    pub fn shuns(&self, other: &Self) -> bool {
        if self.want.admin || other.want.admin {
            return self.claim == other.claim;
        }
        self.fitting.is_whole()
            || other.fitting.is_whole()
            || !self.want.containers.is_disjoint(&other.want.containers)
    }

    /// The GPUs that its containers already hold.
    pub fn excluded(&self, site: &Site) -> GpuSet {
        if self.want.admin || self.want.excluded.is_empty() {
            return GpuSet::EMPTY;
        }
        site.node.set_of(&self.want.excluded)
    }

    /// The node's taints that it does not tolerate, each with the GPUs that have it.
    #[inline]
    pub fn untolerated<'s>(&'s self, site: &'s Site) -> impl Iterator<Item = &'s (Taint, GpuSet)> {
        let taints = site.node.taints.iter();
        taints.filter(|(taint, _)| !taint.is_tolerated_by(&self.want.tolerations))
    }

    /// Those of `gpus` that lack an attribute which one of its constraints names.
    pub fn without_attribute(&self, gpus: GpuSet, site: &Site) -> GpuSet {
        let lacking = self
            .constraints()
            .map(|constraint| match constraint.attribute {
                Some(attribute) => gpus - site.topology.having(attribute),
                None => gpus,
            });
        lacking.collect()
    }
}

//! A pod's requests prepared for one pass over the nodes, and the GPUs of a node that each could
//! have by itself.

use std::ops::Range;

use aliquot_api::{MAX_DEVICES, Taint};

use crate::allowance::Limit;
use crate::filter::GpuFilter;
use crate::gpu_set::GpuSet;
use crate::gpu_state::GpuState;
use crate::mig::Memo;
use crate::node::Owner;
use crate::node_info::NodeInfo;
use crate::policy::Partition;
use crate::selection::{SelectionId, Selections};
use crate::{Constraint, Count, NodeId, Pod, Resources, Subrequest};

/// Which state of the nodes a query is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum When {
    Now,
    /// The state once the pods on the GPUs have left.
    Vacated,
}

pub(crate) struct Query<'a> {
    pub pod: &'a Pod,
    pub when: When,
    /// Whether a node whose GPUs are all full can be skipped.
    pub needs_room: bool,
    pub owner: Option<Owner>,
    pub limits: Vec<Limit>,
    /// Every alternative of every request.
    pub all: Vec<RequestData<'a>>,
    /// Each request's alternatives within `all`.
    pub requests: Vec<Range<usize>>,
}

/// One alternative of one request, with what a query has worked out about it.
pub(crate) struct RequestData<'a> {
    pub filter: GpuFilter<'a>,
    pub spec: &'a Subrequest,
    /// Its claim's position in the pod.
    pub claim: usize,
    /// Its own position among the request's alternatives.
    pub rank: usize,
    /// The alternatives before it, within [`Query::all`].
    earlier: Range<usize>,
    pub selection: SelectionId,
    /// One bit for each of the claim's constraints that covers it.
    covered_by: u64,
    constraints: &'a [Constraint],
    /// The limits of the pod's allowance that it counts towards.
    pub limits: Vec<Limit>,
    /// `Some` if it asks for MIG.
    tried: Option<Box<Tried>>,
}

/// A MIG request's cached results for each layout so far.
#[derive(Default)]
struct Tried {
    fits: Memo<bool>,
    partitions: Memo<Option<Partition>>,
}

/// The GPUs of one node that a request could have, and how many of them it needs.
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

impl<'a> Query<'a> {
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
                all.extend(alternatives.iter().enumerate().map(|(rank, subrequest)| {
                    let filter = GpuFilter::new(&claim.claim, subrequest);
                    RequestData {
                        tried: filter.mig.map(|_| Box::default()),
                        filter,
                        spec: subrequest,
                        claim: position,
                        rank,
                        earlier: first..first + rank,
                        selection: selections.id(&subrequest.selectors),
                        covered_by: (claim.constraints.iter().zip(0..u64::BITS))
                            .filter(|(constraint, _)| constraint.covers(subrequest))
                            .fold(0, |bits, (_, bit)| bits | 1 << bit),
                        constraints: &claim.constraints,
                        limits: (limits
                            .iter()
                            .filter(|limit| limit.counts(subrequest))
                            .cloned())
                        .collect(),
                    }
                }));
            }
        }
        let books =
            |range: &Range<usize>| all[range.clone()].iter().all(|request| !request.spec.admin);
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

    /// The node's CPU, memory and pod slots, in the state that the query is about.
    pub fn resources(&self, info: &NodeInfo) -> Resources {
        match self.when {
            When::Now => info.free,
            When::Vacated => info.total,
        }
    }

    pub fn states(&self, info: &NodeInfo) -> Vec<GpuState> {
        let states = info.node.states.iter().map(|state| match self.when {
            When::Now => state.clone(),
            When::Vacated => state.vacated(),
        });
        states.collect()
    }

    /// The GPUs that are kept for other pods.
    pub fn held(&self, request: &RequestData<'_>, info: &NodeInfo) -> GpuSet {
        match self.when {
            _ if request.spec.admin || info.holds.is_empty() => GpuSet::EMPTY,
            When::Now => info.held(|priority| priority > self.pod.priority),
            When::Vacated => info.held(|priority| priority >= self.pod.priority),
        }
    }

    /// The GPUs that `request` could have if it were the pod's only request.
    #[inline]
    pub fn offer(
        &self,
        request: &RequestData<'_>,
        (id, info): (NodeId, &NodeInfo),
        selections: &mut Selections,
    ) -> Offer {
        // As in Kubernetes, a selector that fails is an error, so later alternatives are not tried.
        let is_broken = |earlier: &RequestData<'_>| {
            let verdict = selections.verdict(earlier.selection, id, info);
            verdict.matched.is_empty() && !verdict.failed.is_empty()
        };
        if self.all[request.earlier.clone()].iter().any(is_broken) {
            return Offer::NONE;
        }
        let mut verdict = || selections.verdict(request.selection, id, info);
        let count = match request.spec.count {
            Count::Exactly(count) => count,
            Count::All if verdict().failed.is_empty() => verdict().matched.len().max(1),
            Count::All => return Offer::NONE,
        };
        let could_fit = |state: &GpuState| {
            request.filter.fits_when_idle(state).is_ok() && request.affords(state, count)
        };
        let node = &info.node;
        let room: GpuSet = match self.when {
            _ if request.spec.admin => node.all(),
            When::Now => request.affordable(request.room(info, count), info, count),
            When::Vacated => (node.all()).filter(|at| could_fit(&node.states[at])),
        };
        // Most nodes of a busy cluster stop here, before any selector is looked at.
        if !room.has(count) || count > MAX_DEVICES {
            return Offer::NONE;
        }
        let closed = self.held(request, info)
            | request.excluded(info)
            | request.without_attribute(room, info);
        let tainted: GpuSet = request.untolerated(info).map(|(_, gpus)| *gpus).collect();
        let gpus = (room & verdict().matched) - closed - tainted;
        Offer { gpus, count }
    }
}

impl<'a> RequestData<'a> {
    /// The GPUs that it fits on now, as one of its `count`.
    #[inline]
    fn room(&self, info: &NodeInfo, count: usize) -> GpuSet {
        let fits = |state: &GpuState| self.filter.fits(state, count).is_ok();
        match &self.tried {
            Some(tried) => {
                info.open_where(|state| tried.fits.get(state, || fits(state)) == Some(true))
            }
            None => info.open_where(fits),
        }
    }

    /// The MIG instance that the request would get on the GPU.
    pub fn partition(&self, state: &GpuState) -> Option<Partition> {
        let partitions = &self.tried.as_ref()?.partitions;
        partitions.get(state, || Partition::new(&self.filter, state))?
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
    pub fn conflicts_with(&self, other: &Self) -> bool {
        if self.spec.admin || other.spec.admin {
            return self.claim == other.claim;
        }
        self.filter.is_whole()
            || other.filter.is_whole()
            || !self.spec.containers.is_disjoint(&other.spec.containers)
    }

    /// The GPUs that its containers already hold.
    pub fn excluded(&self, info: &NodeInfo) -> GpuSet {
        if self.spec.admin || self.spec.excluded.is_empty() {
            return GpuSet::EMPTY;
        }
        info.node.set_of(&self.spec.excluded)
    }

    /// The node's taints that it does not tolerate, each with the GPUs that have it.
    #[inline]
    pub fn untolerated<'s>(
        &'s self,
        info: &'s NodeInfo,
    ) -> impl Iterator<Item = &'s (Taint, GpuSet)> {
        let taints = info.node.taints.iter();
        taints.filter(|(taint, _)| !taint.is_tolerated_by(&self.spec.tolerations))
    }

    /// Those of `gpus` that lack an attribute which one of its constraints names.
    pub fn without_attribute(&self, gpus: GpuSet, info: &NodeInfo) -> GpuSet {
        let lacking = self
            .constraints()
            .map(|constraint| match constraint.attribute {
                Some(attribute) => gpus - info.topology.having(attribute),
                None => gpus,
            });
        lacking.collect()
    }
}

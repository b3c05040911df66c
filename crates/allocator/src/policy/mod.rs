//! Scores GPUs and nodes for a pod, under each policy. Lower is better.
//!
//! `LeastFragmented` minimises the GPU capacity that a placement strands, which is the capacity that
//! pods like the recent ones (`mix`) could no longer use. Capacity is stranded in fragments that
//! their shares would not fill (`fragments`), and on nodes with too little CPU or memory or too few
//! idle GPUs (`stranding`). Taking a kind of GPU that other pods need more also costs (`scarcity`).
//! Under MIG, the cost is the runs of slices that could no longer become instances (`partitions`).

mod forecast;
mod fragments;
mod mix;
mod partitions;
mod scarcity;
mod stranding;

use aliquot_api::Policy;

pub(crate) use self::forecast::Forecast;
use self::fragments::Fragments;
pub(crate) use self::partitions::Partition;
use crate::filter::ModeKey;
use crate::gpu_set::GpuSet;
use crate::gpu_state::{Amount, GpuKind, GpuState, WHOLE};
use crate::node_info::NodeInfo;
use crate::query::{Query, RequestData, When};

/// How good one GPU is for one request, and what taking it would change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct GpuCost {
    /// The cost under the request's policy.
    cost: i64,
    /// The memory left on it, in MiB.
    left: u64,
    /// The capacity stranded on it. For [`When::Vacated`], the capacity to vacate.
    waste: i64,
    taken: i64,
    idle_taken: usize,
}

/// How good one node is for a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NodeCost {
    cost: i64,
    gpus: i64,
    replicas: usize,
    left: u64,
    spare: i64,
}

/// The sum over the GPUs that a pod would take of one node.
#[derive(Default)]
pub(crate) struct Tally {
    gpus: GpuCost,
    replicas: usize,
}

impl Tally {
    #[inline]
    pub fn add(&mut self, gpu: GpuCost, replicas: usize) {
        self.gpus.cost += gpu.cost;
        self.gpus.left += gpu.left;
        self.gpus.waste += gpu.waste;
        self.gpus.taken += gpu.taken;
        self.gpus.idle_taken += gpu.idle_taken;
        self.replicas += replicas;
    }
}

/// Scores GPUs of one kind for one request.
pub(crate) struct GpuScorer<'a> {
    policy: Policy,
    books: Amount,
    price: i64,
    leaves: Leaves<'a>,
}

/// What a request leaves of a GPU.
enum Leaves<'a> {
    Nothing,
    Fragments(&'a Fragments),
    Slices(&'a RequestData<'a>),
}

impl GpuScorer<'_> {
    #[inline]
    pub fn cost(&self, state: &GpuState) -> GpuCost {
        let (books, in_fragments, excess) = match self.leaves {
            Leaves::Nothing => (self.books, 0, 0),
            Leaves::Fragments(fragments) => (self.books, fragments.waste(state, self.books), 0),
            Leaves::Slices(request) => request
                .partition(state)
                .map_or((self.books, 0, 0), |cut| (cut.books, cut.waste, cut.excess)),
        };
        let left = state.free.less(books);
        let (before, after) = (state.spare(), state.kind.least_part(left));
        let waste = in_fragments + excess + self.price * (before - after) / WHOLE;
        GpuCost {
            cost: match self.policy {
                Policy::LeastFragmented => waste,
                Policy::Binpack => excess + after + i64::from(state.is_idle()) * WHOLE,
                Policy::Spread => excess - before,
            },
            left: left.memory.as_mib(),
            waste,
            taken: before - after,
            idle_taken: state.is_idle().into(),
        }
    }
}

pub(crate) struct Scorer<'a> {
    pub query: &'a Query<'a>,
    pub forecast: &'a mut Forecast,
}

impl Scorer<'_> {
    /// The key by which a request's GPUs on a node are sorted, best first.
    pub fn preference(
        &mut self,
        request: &RequestData<'_>,
        info: &NodeInfo,
        at: usize,
        state: &GpuState,
    ) -> (i64, usize, GpuCost) {
        let gpu = self.gpu(request, info, at, state);
        (gpu.cost, self.replicas(request, info, GpuSet::of(at)), gpu)
    }

    /// The fewest shares that the pod's owner has on any of `gpus`.
    #[inline]
    pub fn replicas(&self, request: &RequestData<'_>, info: &NodeInfo, gpus: GpuSet) -> usize {
        let owner = self.query.owner.filter(|_| !request.filter.is_whole());
        owner.map_or(0, |owner| info.node.fewest_replicas(gpus, owner))
    }

    /// The cost of the GPU at `at`, if it is in `state`.
    #[inline]
    pub fn gpu(
        &mut self,
        request: &RequestData<'_>,
        info: &NodeInfo,
        at: usize,
        state: &GpuState,
    ) -> GpuCost {
        match self.query.when {
            _ if request.spec.admin => GpuCost::default(),
            When::Now => self.gpu_scorer(request, state.kind).cost(state),
            When::Vacated => {
                // A GPU that an earlier request of the pod has taken is vacated already, so it costs
                // nothing more.
                let cost = info.node.states[at].booked() * i64::from(state.is_idle());
                GpuCost {
                    cost,
                    waste: cost,
                    ..GpuCost::default()
                }
            }
        }
    }

    #[inline]
    pub fn gpu_scorer<'t>(
        &'t mut self,
        request: &'t RequestData<'_>,
        kind: GpuKind,
    ) -> GpuScorer<'t> {
        GpuScorer {
            policy: request.spec.policy,
            books: request.filter.books(kind),
            price: self.forecast.price(kind),
            leaves: match request.filter.mode_key {
                ModeKey::Whole => Leaves::Nothing,
                ModeKey::Mig(()) => Leaves::Slices(request),
                mode_key => Leaves::Fragments(self.forecast.fragments(mode_key, kind)),
            },
        }
    }

    #[inline]
    pub fn node(&self, info: &NodeInfo, Tally { gpus, replicas }: Tally) -> NodeCost {
        let pod = self.query.pod;
        let spare = (info.spare - gpus.taken).max(0);
        let part_spare = || spare / info.node.states.len().max(1) as i64;
        let cost = match pod.policy {
            _ if self.query.when == When::Vacated => gpus.waste,
            Policy::LeastFragmented => {
                let stranding = self.forecast.stranding();
                let idle = info.idle.saturating_sub(gpus.idle_taken);
                let after = stranding.on(spare, idle, info.free.saturating_sub(pod.resources));
                gpus.waste + after - stranding.on(info.spare, info.idle, info.free)
            }
            Policy::Binpack => part_spare(),
            Policy::Spread => -part_spare(),
        };
        NodeCost {
            cost,
            gpus: gpus.cost,
            replicas,
            left: gpus.left,
            spare,
        }
    }
}

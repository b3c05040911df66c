//! How good a GPU and a node are for a pod, under each policy. Lower is better.
//!
//! `LeastFragmented` minimises the GPU capacity that a placement strands, judged by the recent
//! pods (`mix`): in holes that their shares would not fill (`holes`), behind too little CPU or
//! memory or too few idle neighbours (`stranding`), and on cards that others need more (`scarcity`).
//! Under MIG, the holes are the runs of slices that could no longer be cut out (`partitions`).

mod holes;
mod mix;
mod outlook;
mod partitions;
mod scarcity;
mod stranding;

use aliquot_api::Policy;

use self::holes::Holes;
pub(crate) use self::outlook::Outlook;
pub(crate) use self::partitions::Partition;
use crate::ask::{Ask, Asks, When};
use crate::fit::Company;
use crate::gpu_set::GpuSet;
use crate::site::Site;
use crate::slot::{Card, Room, Slot, WHOLE};

/// How good one GPU is for one request, and what taking it would change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct GpuCost {
    /// By the request's policy.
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

/// What one request is judged by on one kind of card.
pub(crate) struct Terms<'a> {
    policy: Policy,
    books: Room,
    price: i64,
    leaves: Leaves<'a>,
}

/// What a request leaves of a GPU.
enum Leaves<'a> {
    Nothing,
    Holes(&'a Holes),
    Slices(&'a Ask<'a>),
}

impl Terms<'_> {
    #[inline]
    pub fn cost(&self, slot: &Slot) -> GpuCost {
        let (books, in_holes, excess) = match self.leaves {
            Leaves::Nothing => (self.books, 0, 0),
            Leaves::Holes(holes) => (self.books, holes.waste(slot, self.books), 0),
            Leaves::Slices(ask) => ask
                .partition(slot)
                .map_or((self.books, 0, 0), |cut| (cut.books, cut.waste, cut.excess)),
        };
        let left = slot.free.less(books);
        let (before, after) = (slot.spare(), slot.card.least_part(left));
        let waste = in_holes + excess + self.price * (before - after) / WHOLE;
        GpuCost {
            cost: match self.policy {
                Policy::LeastFragmented => waste,
                Policy::Binpack => excess + after + i64::from(slot.is_idle()) * WHOLE,
                Policy::Spread => excess - before,
            },
            left: left.memory.as_mib(),
            waste,
            taken: before - after,
            idle_taken: slot.is_idle().into(),
        }
    }
}

pub(crate) struct Judge<'a> {
    pub asks: &'a Asks<'a>,
    pub outlook: &'a mut Outlook,
}

impl Judge<'_> {
    /// The order in which a request tries a node's GPUs.
    pub fn preference(
        &mut self,
        ask: &Ask<'_>,
        site: &Site,
        at: usize,
        slot: &Slot,
    ) -> (i64, usize, GpuCost) {
        let gpu = self.gpu(ask, site, at, slot);
        (gpu.cost, self.replicas(ask, site, GpuSet::of(at)), gpu)
    }

    /// The fewest shares that the pod's owner has on any of `gpus`.
    #[inline]
    pub fn replicas(&self, ask: &Ask<'_>, site: &Site, gpus: GpuSet) -> usize {
        let owner = self.asks.owner.filter(|_| !ask.fitting.is_whole());
        owner.map_or(0, |owner| site.node.fewest_replicas(gpus, owner))
    }

    /// The cost of the GPU at `at`, in the state of `slot`.
    #[inline]
    pub fn gpu(&mut self, ask: &Ask<'_>, site: &Site, at: usize, slot: &Slot) -> GpuCost {
        match self.asks.when {
            _ if ask.want.admin => GpuCost::default(),
            When::Now => self.terms(ask, slot.card).cost(slot),
            When::Vacated => {
                // A GPU that an earlier request of the pod has is vacated for both.
                let cost = site.node.slots[at].booked() * i64::from(slot.is_idle());
                GpuCost {
                    cost,
                    waste: cost,
                    ..GpuCost::default()
                }
            }
        }
    }

    #[inline]
    pub fn terms<'t>(&'t mut self, ask: &'t Ask<'_>, card: Card) -> Terms<'t> {
        Terms {
            policy: ask.want.policy,
            books: ask.fitting.books(card),
            price: self.outlook.price(card),
            leaves: match ask.fitting.company {
                Company::Alone => Leaves::Nothing,
                Company::Mig => Leaves::Slices(ask),
                company => Leaves::Holes(self.outlook.holes(company, card)),
            },
        }
    }

    #[inline]
    pub fn node(&self, site: &Site, Tally { gpus, replicas }: Tally) -> NodeCost {
        let pod = self.asks.pod;
        let spare = (site.spare - gpus.taken).max(0);
        let part_spare = || spare / site.node.slots.len().max(1) as i64;
        let cost = match pod.policy {
            _ if self.asks.when == When::Vacated => gpus.waste,
            Policy::LeastFragmented => {
                let stranding = self.outlook.stranding();
                let idle = site.idle.saturating_sub(gpus.idle_taken);
                let after = stranding.on(spare, idle, site.free.saturating_sub(pod.resources));
                gpus.waste + after - stranding.on(site.spare, site.idle, site.free)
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

//! How good a GPU and a node are for a pod, under each policy. Lower is better.
//!
//! `LeastFragmented` minimises the GPU capacity that a placement strands, judged by the recent
//! pods (`mix`): in holes that their shares would not fill (`holes`), behind too little CPU or
//! memory or too few idle neighbours (`stranding`), and on cards that others need more (`scarcity`).

mod holes;
mod mix;
mod outlook;
mod scarcity;
mod stranding;

use aliquot_api::Policy;

pub(crate) use self::outlook::Outlook;
use crate::ask::{Ask, Asks, When};
use crate::gpu_set::GpuSet;
use crate::site::Site;
use crate::slot::{Slot, WHOLE};

/// How good one GPU is for one request, and what taking it would change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct GpuCost {
    cost: i64,
    pub change: Change,
}

/// What taking some GPUs does to their node. The order of the fields breaks ties between GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Change {
    /// Shares of the same owner that are on them already.
    replicas: usize,
    /// The memory left on them, in MiB.
    left: u64,
    /// The capacity stranded on them. For [`When::Vacated`], the capacity to vacate.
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
    cost: i64,
    change: Change,
}

impl Tally {
    /// Adds `count` GPUs that are alike.
    pub fn add(&mut self, GpuCost { cost, change }: GpuCost, count: usize) {
        self.cost += cost * count as i64;
        self.change.replicas += change.replicas * count;
        self.change.left += change.left * count as u64;
        self.change.waste += change.waste * count as i64;
        self.change.taken += change.taken * count as i64;
        self.change.idle_taken += change.idle_taken * count;
    }
}

pub(crate) struct Judge<'a> {
    pub asks: &'a Asks<'a>,
    pub outlook: &'a mut Outlook,
}

impl Judge<'_> {
    /// The cost of the best of `gpus`, which are all in the state of `slot`.
    #[inline]
    pub fn gpu(&mut self, ask: &Ask<'_>, site: &Site, gpus: GpuSet, slot: &Slot) -> GpuCost {
        let mut change = Change::default();
        let before = slot.spare();
        if ask.want.admin {
            return GpuCost { cost: 0, change };
        }
        if self.asks.when == When::Vacated {
            let booked = gpus.iter().map(|at| site.node.slots[at].booked());
            change.waste = booked.min().unwrap_or(0);
            // A GPU that an earlier request of the pod has is vacated for both.
            change.waste *= i64::from(slot.is_idle());
            let cost = change.waste;
            return GpuCost { cost, change };
        }

        change.idle_taken = slot.is_idle().into();
        change.taken = before;
        if !ask.fitting.is_whole() {
            let left = slot.free.less(ask.fitting.books(slot.card));
            change.left = left.memory.as_mib();
            change.taken -= slot.card.least_part(left);
            change.waste = self.outlook.hole_cost(ask, slot, left);
            if let Some(owner) = self.asks.owner.filter(|_| !slot.is_idle()) {
                let replicas = gpus.iter().map(|at| site.node.replicas_on(at, owner));
                change.replicas = replicas.min().unwrap_or(0);
            }
        }
        change.waste += self.outlook.price(slot.card) * change.taken / WHOLE;
        let cost = match ask.want.policy {
            Policy::LeastFragmented => change.waste,
            Policy::Binpack => before - change.taken + i64::from(slot.is_idle()) * WHOLE,
            Policy::Spread => -before,
        };
        GpuCost { cost, change }
    }

    #[inline]
    pub fn node(&self, site: &Site, Tally { cost: gpus, change }: Tally) -> NodeCost {
        let pod = self.asks.pod;
        let spare = (site.spare - change.taken).max(0);
        let part_spare = || spare / site.node.slots.len().max(1) as i64;
        let cost = match pod.policy {
            _ if self.asks.when == When::Vacated => change.waste,
            Policy::LeastFragmented => {
                let stranding = self.outlook.stranding();
                let idle = site.idle.saturating_sub(change.idle_taken);
                let after = stranding.on(spare, idle, site.free.saturating_sub(pod.resources));
                change.waste + after - stranding.on(site.spare, site.idle, site.free)
            }
            Policy::Binpack => part_spare(),
            Policy::Spread => -part_spare(),
        };
        NodeCost {
            cost,
            gpus,
            replicas: change.replicas,
            left: change.left,
            spare,
        }
    }
}

//! How good a GPU and a node are for a request, under each policy. Lower is better.

use aliquot_api::Policy;

use crate::ask::{Ask, Asks, When};
use crate::site::Site;
use crate::slot::Slot;

pub(crate) struct Judge<'a> {
    pub asks: &'a Asks<'a>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct GpuCost {
    pub cost: i64,
    pub replicas: usize,
}

impl Judge<'_> {
    pub fn gpu(&self, ask: &Ask<'_>, site: &Site, at: usize, slot: &Slot) -> GpuCost {
        let mib = |slot: &Slot| slot.free.memory.as_mib().cast_signed();
        let booked = &site.node.slots[at];
        let cost = match ask.want.policy {
            _ if self.asks.when == When::Vacated => {
                booked.card.bookable.as_mib().cast_signed() - mib(booked)
            }
            Policy::Spread => -mib(slot),
            _ => mib(slot) + (i64::from(slot.is_idle()) << 32),
        };
        let replicas = (self.asks.owner).map_or(0, |owner| site.node.replicas_on(at, owner));
        GpuCost { cost, replicas }
    }
}

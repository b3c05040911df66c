//! The mix, digested into tables so that judging a node takes a few look-ups.

use foldhash::HashMap;

use super::holes::Holes;
use super::mix::{Mix, Sample};
use super::scarcity::{prices, supplies};
use super::stranding::Stranding;
use crate::Pod;
use crate::ask::Ask;
use crate::fit::Company;
use crate::site::Site;
use crate::slot::{Card, Room, Slot, WHOLE};

/// Once this many pods have been seen, the tables are rebuilt only after as many more.
const BATCH: usize = 32;

/// How many tables of holes are kept. Each takes 6 KB, and MPS needs one for each audience.
const MAX_TABLES: usize = 256;

/// Depends on the order of [`Self::learn`] and of changes to nodes, never on the questions asked.
#[derive(Debug, Default)]
pub(crate) struct Outlook {
    mix: Mix,
    /// Pods that are not yet in `mix`.
    batch: Vec<Sample>,
    stranding: Stranding,
    prices: HashMap<Card, i64>,
    /// Built as they are needed.
    holes: HashMap<(Company, Card), Holes>,
}

impl Outlook {
    pub fn learn(&mut self, pod: &Pod, sites: &[Site]) {
        self.batch.extend(Sample::new(pod));
        if self.batch.is_empty() || (self.mix.pods.len() >= BATCH && self.batch.len() < BATCH) {
            return;
        }
        self.batch.drain(..).for_each(|sample| self.mix.add(sample));
        self.holes.clear();
        let supplies = supplies(sites);
        let commonest = supplies
            .iter()
            .max_by_key(|(card, supply)| (supply.spare, **card));
        if let Some((&typical, _)) = commonest {
            self.stranding = Stranding::new(&self.mix, typical);
            self.prices = prices(&self.mix, &supplies, typical);
        }
    }

    /// How much more of `slot` would go to waste if `ask` left only `left` of it.
    #[inline]
    pub(super) fn hole_cost(&mut self, ask: &Ask<'_>, slot: &Slot, left: Room) -> i64 {
        if self.holes.len() > MAX_TABLES {
            self.holes.clear();
        }
        let (company, card) = (ask.fitting.company, slot.card);
        let holes = self.holes.entry((company, card));
        let holes = holes.or_insert_with(|| Holes::new(&self.mix, company, card));
        let before = if slot.is_idle() {
            WHOLE
        } else {
            holes.worth(slot.free)
        };
        before - holes.worth(left) - card.greatest_part(ask.fitting.books(card))
    }

    #[inline]
    pub(super) fn price(&self, card: Card) -> i64 {
        self.prices.get(&card).copied().unwrap_or(0)
    }

    pub(super) fn stranding(&self) -> &Stranding {
        &self.stranding
    }
}

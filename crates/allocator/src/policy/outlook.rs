//! The mix, digested into tables so that judging a node takes a few look-ups.

use foldhash::HashMap;

use super::holes::Holes;
use super::mix::{Mix, Sample};
use super::scarcity::{Supplies, prices};
use super::stranding::Stranding;
use crate::Pod;
use crate::fit::Company;
use crate::slot::Card;

/// The tables are rebuilt once the new pods amount to this fraction of the mix: at first after
/// every pod, and in the end after 128.
const REBUILD_DIVISOR: usize = 16;

/// How many tables of holes are kept. Each takes 6 KB, and MPS needs one for each audience.
const MAX_TABLES: usize = 256;

/// Depends on the order of [`Self::learn`] and of changes to nodes, never on the questions asked.
#[derive(Debug, Default)]
pub(crate) struct Outlook {
    pub supplies: Supplies,
    mix: Mix,
    /// Pods that are not yet in `mix`.
    batch: Vec<Sample>,
    stranding: Stranding,
    prices: HashMap<Card, i64>,
    /// Built as they are needed.
    holes: HashMap<(Company, Card), Holes>,
}

impl Outlook {
    pub fn learn(&mut self, pod: &Pod) {
        self.batch.extend(Sample::new(pod));
        if self.batch.len() < (self.mix.pods.len() / REBUILD_DIVISOR).max(1) {
            return;
        }
        self.batch.drain(..).for_each(|sample| self.mix.add(sample));
        self.holes.clear();
        if let Some(typical) = self.supplies.commonest() {
            self.stranding = Stranding::new(&self.mix, typical);
            self.prices = prices(&self.mix, &self.supplies, typical);
        }
    }

    #[inline]
    pub(super) fn holes(&mut self, company: Company, card: Card) -> &Holes {
        if self.holes.len() > MAX_TABLES {
            self.holes.clear();
        }
        let holes = self.holes.entry((company, card));
        holes.or_insert_with(|| Holes::new(&self.mix, company, card))
    }

    #[inline]
    pub(super) fn price(&self, card: Card) -> i64 {
        self.prices.get(&card).copied().unwrap_or(0)
    }

    pub(super) fn stranding(&self) -> &Stranding {
        &self.stranding
    }
}

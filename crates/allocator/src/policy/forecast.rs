//! Tables that are computed from the mix of recent pods, so that scoring a node takes a few
//! look-ups.

use foldhash::HashMap;

use super::fragments::Fragments;
use super::mix::{Mix, Sample};
use super::scarcity::{Supplies, prices};
use super::stranding::Stranding;
use crate::Pod;
use crate::filter::ModeKey;
use crate::gpu_state::GpuKind;

/// The tables are rebuilt once the new pods amount to this fraction of the mix: at first after
/// every pod, and in the end after 128.
const REBUILD_DIVISOR: usize = 16;

/// How many tables of fragments are kept. Each takes 6 KB, and MPS needs one for each audience.
const MAX_TABLES: usize = 256;

/// The tables depend on the order of [`Self::learn`] calls and of changes to nodes, and never on
/// which queries were made.
#[derive(Debug, Default)]
pub(crate) struct Forecast {
    pub supplies: Supplies,
    mix: Mix,
    /// Pods that are not yet in `mix`.
    batch: Vec<Sample>,
    stranding: Stranding,
    prices: HashMap<GpuKind, i64>,
    /// Built as they are needed.
    fragments: HashMap<(ModeKey, GpuKind), Fragments>,
}

impl Forecast {
    pub fn learn(&mut self, pod: &Pod) {
        self.batch.extend(Sample::new(pod));
        if self.batch.len() < (self.mix.pods.len() / REBUILD_DIVISOR).max(1) {
            return;
        }
        self.batch.drain(..).for_each(|sample| self.mix.add(sample));
        self.fragments.clear();
        if let Some(typical) = self.supplies.commonest() {
            self.stranding = Stranding::new(&self.mix, typical);
            self.prices = prices(&self.mix, &self.supplies, typical);
        }
    }

    #[inline]
    pub(super) fn fragments(&mut self, mode_key: ModeKey, kind: GpuKind) -> &Fragments {
        if self.fragments.len() > MAX_TABLES {
            self.fragments.clear();
        }
        let fragments = self.fragments.entry((mode_key, kind));
        fragments.or_insert_with(|| Fragments::new(&self.mix, mode_key, kind))
    }

    #[inline]
    pub(super) fn price(&self, kind: GpuKind) -> i64 {
        self.prices.get(&kind).copied().unwrap_or(0)
    }

    pub(super) fn stranding(&self) -> &Stranding {
        &self.stranding
    }
}

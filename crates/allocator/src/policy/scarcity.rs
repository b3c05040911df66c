//! Puts a price on the kinds of GPU that some requests depend on, which steers other requests
//! elsewhere.

use foldhash::HashMap;

use super::mix::Mix;
use super::stranding::ratio;
use crate::Node;
use crate::effort::Meter;
use crate::filter::ModeKey;
use crate::gpu_state::{GpuKind, WHOLE};
use crate::node_info::NodeInfo;

/// If the requests that depend on a kind would just use it up as the cluster fills, its price is the
/// capacity taken divided by this. That decides between similar places, but does not outweigh a good
/// one.
const PRICE_DIVISOR: i64 = 20;

/// The steps for all the selectors in the mix. Ordinary ones take a few each, since their answers
/// are cached.
const SELECTOR_STEPS: usize = 300_000;

/// The spare capacity of each kind of GPU that has any.
#[derive(Debug, Default)]
pub(crate) struct Supplies(HashMap<GpuKind, Supply>);

#[derive(Debug)]
struct Supply {
    spare: i64,
    /// A node, and the index of one such GPU on it, to try selectors on.
    example: (Node, usize),
}

impl Supplies {
    pub fn add(&mut self, info: &NodeInfo) {
        self.count(info, 1);
    }

    pub fn remove(&mut self, info: &NodeInfo) {
        self.count(info, -1);
    }

    fn count(&mut self, info: &NodeInfo, sign: i64) {
        for (state, gpus) in &info.open {
            let supply = self.0.entry(state.kind).or_insert_with(|| Supply {
                spare: 0,
                example: (info.node.clone(), gpus.first().unwrap_or(0)),
            });
            supply.spare += sign * state.spare() * gpus.len() as i64;
            if supply.spare == 0 {
                self.0.remove(&state.kind);
            }
        }
    }

    pub(super) fn commonest(&self) -> Option<GpuKind> {
        let commonest = self
            .0
            .iter()
            .max_by_key(|(kind, supply)| (supply.spare, **kind));
        commonest.map(|(kind, _)| *kind)
    }
}

/// For each kind of GPU that has a price, what it adds to the cost of one whole GPU.
pub(super) fn prices(
    mix: &Mix,
    Supplies(supplies): &Supplies,
    typical: GpuKind,
) -> HashMap<GpuKind, i64> {
    let requested = mix
        .shapes
        .iter()
        .map(|(shape, count)| shape.size(typical) * count)
        .sum();
    let spare = supplies.values().map(|supply| supply.spare).sum();
    let mut pressures: HashMap<GpuKind, i64> = HashMap::default();
    let mut meter = Meter::with(SELECTOR_STEPS);
    // Shapes that occurred once are skipped. They show no trend, and there may be thousands, each
    // with its own selector.
    for (shape, count) in mix.shapes.iter().filter(|(_, count)| **count > 1) {
        let suitable = supplies.iter().filter(|(kind, supply)| {
            let (node, at) = &supply.example;
            let has_mode = match shape.mode_key {
                ModeKey::Mig(()) => kind.can_mig,
                _ => !kind.mig_only,
            };
            has_mode
                && kind.books(shape.share).memory <= kind.bookable
                && meter.matches(&shape.selectors, node, *at) == Some(Ok(true))
        });
        let suitable: Vec<_> = suitable.collect();
        if suitable.len() == supplies.len() {
            continue;
        }
        let supply = suitable.iter().map(|(_, supply)| supply.spare).sum();
        let pressure = ratio(
            ratio(shape.size(typical) * count, requested),
            ratio(supply, spare),
        );
        for (kind, _) in suitable {
            *pressures.entry(*kind).or_default() += pressure;
        }
    }
    // The price is capped where twice the supply is requested, since no price would then make it
    // last.
    let price = |pressure: i64| pressure.min(2 * WHOLE) / PRICE_DIVISOR;
    pressures
        .into_iter()
        .map(|(kind, pressure)| (kind, price(pressure)))
        .collect()
}

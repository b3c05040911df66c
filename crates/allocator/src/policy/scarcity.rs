//! A price on the cards that some requests depend on, which steers the others elsewhere.

use foldhash::HashMap;

use super::mix::Mix;
use super::stranding::ratio;
use crate::Node;
use crate::selection::matches;
use crate::site::Site;
use crate::slot::{Card, WHOLE};

/// What a card costs when the requests that depend on it would just use it up as the cluster fills:
/// this fraction of the capacity taken. It decides between similar places, not against a good one.
const PRICE_DIVISOR: i64 = 20;

/// The spare capacity of one kind of card, and one such card to try selectors on.
pub(super) struct Supply<'a> {
    pub spare: i64,
    node: &'a Node,
    at: usize,
}

pub(super) fn supplies(sites: &[Site]) -> HashMap<Card, Supply<'_>> {
    let mut supplies = HashMap::default();
    for Site { node, open, .. } in sites {
        for (slot, gpus) in open {
            let at = gpus.first().unwrap_or(0);
            let supply = supplies
                .entry(slot.card)
                .or_insert(Supply { spare: 0, node, at });
            supply.spare += slot.spare() * gpus.len() as i64;
        }
    }
    supplies
}

/// For each card that has a price, what it adds to the cost of one whole GPU.
pub(super) fn prices(
    mix: &Mix,
    supplies: &HashMap<Card, Supply<'_>>,
    typical: Card,
) -> HashMap<Card, i64> {
    let demand = mix
        .needs
        .iter()
        .map(|(need, count)| need.size(typical) * count)
        .sum();
    let spare = supplies.values().map(|supply| supply.spare).sum();
    let mut pressures: HashMap<Card, i64> = HashMap::default();
    // A request that came once is no trend, and there may be thousands, each with its own selector.
    for (need, count) in mix.needs.iter().filter(|(_, count)| **count > 1) {
        let suitable = supplies.iter().filter(|(card, supply)| {
            card.books(need.share).memory <= card.bookable
                && matches(&need.selectors, supply.node, supply.at) == Ok(true)
        });
        let suitable: Vec<_> = suitable.collect();
        if suitable.len() == supplies.len() {
            continue;
        }
        let supply = suitable.iter().map(|(_, supply)| supply.spare).sum();
        let pressure = ratio(
            ratio(need.size(typical) * count, demand),
            ratio(supply, spare),
        );
        for (card, _) in suitable {
            *pressures.entry(*card).or_default() += pressure;
        }
    }
    // Beyond twice what there is, no price will make the cards last.
    let price = |pressure: i64| pressure.min(2 * WHOLE) / PRICE_DIVISOR;
    pressures
        .into_iter()
        .map(|(card, pressure)| (card, price(pressure)))
        .collect()
}

//! What each budget and each ResourceQuota has in use. It is counted one node at a time.

use std::collections::{BTreeMap, HashMap};
use std::mem::take;
use std::sync::Arc;

use aliquot_allocator::Interned;
use aliquot_api::{Charge, Measure};

/// By payer: the namespace of a budget, or the name of a ResourceQuota's account.
pub type Charges = BTreeMap<String, Charge>;

/// A payer, a measure and its amount. A node's [`Charges`] take a tenth of the memory in this form.
type Entry = (Arc<(String, Measure)>, u64);

#[derive(Default)]
pub struct Usage {
    by_node: HashMap<String, Box<[Entry]>>,
    heads: Interned<(String, Measure)>,
    total: Charges,
    trend: Trend,
}

/// Whether any payer's usage has risen, and whether any has fallen.
#[derive(Default)]
pub struct Trend {
    pub has_risen: bool,
    pub has_fallen: bool,
}

impl Usage {
    pub fn is_empty(&self) -> bool {
        self.by_node.is_empty()
    }

    pub fn of(&self, payer: &str, measure: &Measure) -> u64 {
        self.total.get(payer).map_or(0, |used| used.get(measure))
    }

    pub fn take_trend(&mut self) -> Trend {
        take(&mut self.trend)
    }

    /// Replaces what is counted for `node`. Returns whether that changed anything.
    pub fn set(&mut self, node: &str, mut after: Charges) -> bool {
        after.retain(|_, charge| *charge != Charge::default());
        let mut before = Charges::new();
        for (head, amount) in self.by_node.remove(node).unwrap_or_default() {
            let (payer, measure) = Arc::unwrap_or_clone(head);
            before.entry(payer).or_default().extend([(measure, amount)]);
        }
        let has_changed = before != after;
        if has_changed {
            self.trend.has_fallen |= has_more(&before, &after);
            self.trend.has_risen |= has_more(&after, &before);
            for (payer, charge) in before {
                self.total.entry(payer).or_default().subtract(&charge);
            }
            for (payer, charge) in &after {
                let used = self.total.entry(payer.clone()).or_default();
                used.extend(charge.iter());
            }
            self.total.retain(|_, used| *used != Charge::default());
        }
        if !after.is_empty() {
            let amounts = (after.iter())
                .flat_map(|(payer, charge)| charge.iter().map(move |one| (payer, one)));
            let entries = amounts.map(|(payer, (measure, amount))| {
                let head = Arc::new((payer.clone(), measure));
                (self.heads.share(&head), amount)
            });
            self.by_node.insert(node.into(), entries.collect());
        }
        has_changed
    }
}

/// Whether `these` have more of anything than `those`.
fn has_more(these: &Charges, those: &Charges) -> bool {
    these.iter().any(|(payer, charge)| {
        let other = |measure| those.get(payer).map_or(0, |other| other.get(&measure));
        (charge.iter()).any(|(measure, amount)| amount > other(measure))
    })
}

//! What each budget's namespaces hold. It is counted from grants, one node at a time.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use aliquot_allocator::Interned;
use aliquot_api::{Allowance, Charge, Grant, Measure, Tenants};

use super::quotas::Quotas;
use crate::objects::{Key, Origin};

/// By the namespace of the budget, or the name of a quota's account.
pub type Charges = BTreeMap<String, Charge>;

/// A payer, a measure and its amount. A node's [`Charges`] take a tenth of the memory in this form.
type Entry = (Arc<(String, Measure)>, u64);

#[derive(Default)]
pub struct Accounts {
    pub tenants: Tenants,
    pub quotas: Quotas,
    /// The namespaces whose labels, budgets or quotas have changed since the last decision.
    pub changed: BTreeSet<String>,
    /// Some budget's use has fallen since the last decision.
    pub freed: bool,
    /// Some budget's use has risen since the last decision.
    pub spent: bool,
    /// Counts the changes to all this.
    pub version: u64,
    /// Where each namespace stood when its grants were counted.
    counted: HashMap<String, Option<Vec<String>>>,
    by_node: HashMap<String, Box<[Entry]>>,
    heads: Interned<(String, Measure)>,
    used: Charges,
}

/// One limit of one budget, or of one quota.
pub struct Limit {
    pub budget: Key,
    pub measure: Measure,
    pub most: u64,
    pub used: u64,
}

impl Limit {
    pub fn left(&self) -> u64 {
        self.most.saturating_sub(self.used)
    }
}

impl Accounts {
    pub fn has_limits(&self) -> bool {
        self.tenants.has_budgets() || !self.quotas.is_empty()
    }

    /// Whether there is anything to count, or to forget.
    pub fn is_needed(&self) -> bool {
        self.has_limits() || !self.by_node.is_empty()
    }

    pub fn note_change(&mut self, namespace: String) {
        self.changed.insert(namespace);
        self.version += 1;
    }

    /// Has the next change count every node again.
    pub fn demand_recount(&mut self) {
        self.counted.clear();
    }

    /// Whether every node must be counted again, now that the tree has changed.
    pub fn start_recount(&mut self) -> bool {
        let has_moved =
            |(name, then): (&String, &Option<_>)| then.is_none() || *then != self.standing(name);
        let is_due =
            self.counted.is_empty() || self.counted.iter().any(has_moved) || !self.has_limits();
        if is_due {
            self.counted.clear();
        }
        is_due && self.is_needed()
    }

    /// Who pays for the namespace. `None` if that depends on each grant.
    fn standing(&self, namespace: &str) -> Option<Vec<String>> {
        let payers = self
            .tenants
            .payers(namespace)
            .into_iter()
            .map(str::to_owned);
        (!self.tenants.is_cut_off(namespace)).then(|| payers.collect())
    }

    /// Replaces what is counted for `node`. A grant has an origin if quotas may count it.
    pub fn count<'a>(
        &mut self,
        node: &str,
        grants: impl Iterator<Item = (&'a Grant, Option<&'a Origin>)>,
    ) {
        let mut after = Charges::new();
        for (grant, origin) in grants {
            let namespace = &grant.claim.namespace;
            if self.has_limits() && !self.counted.contains_key(namespace) {
                self.counted
                    .insert(namespace.clone(), self.standing(namespace));
            }
            let payers = self.tenants.payers_of(grant);
            for payer in payers {
                let charge = after.entry(payer.into()).or_default();
                charge.extend(Charge::of(&grant.requests).iter());
            }
            // As in Kubernetes, a pod that is gone has left its quota, whatever its node says.
            if let Some(origin) = origin.filter(|_| !grant.releasing) {
                for (payer, cost) in self.quotas.charges(namespace, origin, &grant.requests) {
                    after.entry(payer).or_default().extend(cost.iter());
                }
            }
        }
        after.retain(|_, charge| *charge != Charge::default());
        let mut before = Charges::new();
        for (head, amount) in self.by_node.remove(node).unwrap_or_default() {
            let (payer, measure) = Arc::unwrap_or_clone(head);
            before.entry(payer).or_default().extend([(measure, amount)]);
        }
        if before != after {
            self.freed |= has_more(&before, &after);
            self.spent |= has_more(&after, &before);
            self.version += 1;
            for (payer, charge) in before {
                self.used.entry(payer).or_default().subtract(&charge);
            }
            for (payer, charge) in &after {
                let used = self.used.entry(payer.clone()).or_default();
                used.extend(charge.iter());
            }
            self.used.retain(|_, used| *used != Charge::default());
        }
        if !after.is_empty() {
            let amounts = (after.iter())
                .flat_map(|(payer, charge)| charge.iter().map(move |one| (payer, one)));
            let entries = amounts.map(|(payer, (measure, amount))| {
                (
                    self.heads.share(&Arc::new((payer.clone(), measure))),
                    amount,
                )
            });
            self.by_node.insert(node.into(), entries.collect());
        }
    }

    /// What a namespace that has a budget holds, with those below it.
    pub fn used(&self, payer: &str, measure: &Measure) -> u64 {
        self.used.get(payer).map_or(0, |used| used.get(measure))
    }

    /// Every limit over `namespace` that can be read, nearest first.
    pub fn limits(&self, namespace: &str) -> Vec<Limit> {
        let mut all = Vec::new();
        for payer in self.tenants.payers(namespace) {
            for (name, limits) in self.tenants.budgets(payer) {
                let limits = limits.iter().flat_map(Allowance::iter);
                all.extend(limits.map(|(measure, most)| Limit {
                    budget: Key::new(payer, name),
                    used: self.used(payer, &measure),
                    measure,
                    most,
                }));
            }
        }
        all
    }

    pub fn remaining(&self, namespace: &str) -> Allowance {
        let left = |limit: Limit| (limit.measure.clone(), limit.left());
        self.limits(namespace).into_iter().map(left).collect()
    }

    /// Whether `grant`, which is counted, has a part in some use that is past its limit. Under a
    /// quota, it is enough that it may have.
    pub fn is_overdrawn_by(&self, grant: &Grant) -> bool {
        let charge = Charge::of(&grant.requests);
        let mut limits = self.limits(&grant.claim.namespace).into_iter();
        limits.any(|limit| limit.used > limit.most && charge.get(&limit.measure) > 0)
            || self.is_over_quota(&grant.claim.namespace)
    }
}

/// Whether `these` have more of anything than `those`.
fn has_more(these: &Charges, those: &Charges) -> bool {
    these.iter().any(|(payer, charge)| {
        let other = |measure| those.get(payer).map_or(0, |other| other.get(&measure));
        charge
            .iter()
            .any(|(measure, amount)| amount > other(measure))
    })
}

//! What a pod may take: the least of its budgets and quotas, its entitlements and its classes' maximums.

use std::collections::BTreeSet;
use std::mem::take;

use aliquot_api::{Allowance, Broken, Charge, ENTITLEMENT_PREFIX, Measure};
use aliquot_dialect::Counts;

use super::accounts::Limit;
use super::{State, claim_keys};
use crate::objects::{Class, Key};
use crate::wants::{self, OverMaximum};

/// The entitlement to admin access. Kubernetes' own label for that is for all drivers, so other
/// operators must be free to set it, and on some platforms tenants can too.
const ADMIN_ACCESS: &str = "admin-access";

/// Why a pod may take nothing, whatever it costs.
pub enum Barred {
    /// Its namespace has not been seen, or is being deleted; or the ledgers are being fenced.
    ForNow,
    Broken(Broken),
    /// It asks for admin access without the entitlement.
    NotAdmin,
}

impl Barred {
    /// The reason and the message for the pod's owner. `None` if it will soon pass.
    pub fn explain(&self) -> Option<(&'static str, String)> {
        match self {
            Self::ForNow => None,
            Self::Broken(broken) => Some(("InvalidBudget", broken.to_string())),
            Self::NotAdmin => Some(not_entitled("adminAccess", ADMIN_ACCESS)),
        }
    }
}

fn not_entitled(to: &str, entitlement: &str) -> (&'static str, String) {
    let message = format!(
        "{to} is for namespaces that are entitled to it: an admin must label this one and each of \
         its ancestors {ENTITLEMENT_PREFIX}{entitlement}=true"
    );
    ("NotEntitled", message)
}

/// One bound on what a pod takes.
pub enum Cap {
    Entitlement {
        class: String,
        entitlement: String,
    },
    PerPod {
        class: String,
        most: u64,
        held: u64,
    },
    Budget(Limit),
    /// `exempt` is what the pod takes beside what the quota counts. `beside` is what the quota counts
    /// of the pod in other measures than the limit's.
    Quota {
        limit: Limit,
        key: String,
        counts: Counts,
        exempt: u64,
        beside: u64,
    },
}

impl Cap {
    pub fn left(&self) -> (Measure, u64) {
        match self {
            Self::Entitlement { class, .. } => (Measure::Class(class.clone()), 0),
            Self::PerPod { class, most, held } => {
                (Measure::Class(class.clone()), most.saturating_sub(*held))
            }
            Self::Budget(limit) => (limit.measure.clone(), limit.left()),
            Self::Quota {
                limit,
                exempt,
                beside,
                ..
            } => {
                let left = limit.left().saturating_sub(*beside);
                (limit.measure.clone(), left.saturating_add(*exempt))
            }
        }
    }

    pub fn stops(&self, measure: &Measure, needed: u64) -> bool {
        let (bounded, left) = self.left();
        bounded == *measure && left < needed
    }

    /// The reason and the message for a pod that it stops, which needs `needed` more.
    pub fn explain(&self, needed: u64) -> (&'static str, String) {
        match self {
            Self::Entitlement { class, entitlement } => {
                not_entitled(&format!("DeviceClass {class}"), entitlement)
            }
            Self::PerPod { class, most, held } => {
                let over = OverMaximum {
                    class: class.clone(),
                    most: *most,
                    units: held + needed,
                };
                ("OverClassMaximum", over.to_string())
            }
            Self::Budget(Limit {
                budget,
                measure,
                most,
                used,
            }) => {
                let [most, used, needed] = [*most, *used, needed].map(|n| measure.show(n));
                let message = format!(
                    "GpuBudget {budget} limits {measure} to {most}, with {used} in use; \
                     the pod needs {needed}"
                );
                ("OverBudget", message)
            }
            Self::Quota {
                limit,
                key,
                counts,
                exempt,
                beside,
            } => {
                let needed = needed.saturating_sub(*exempt) + beside;
                let amounts = [limit.most, limit.used, needed];
                let [most, used, needed] = amounts.map(|amount| counts.show(amount));
                let message = format!(
                    "ResourceQuota {} limits {key} to {most}, with {used} in use; \
                     the pod needs {needed}",
                    limit.budget.name
                );
                ("OverQuota", message)
            }
        }
    }
}

impl State {
    /// Those that waiting cannot lift come first.
    pub(super) fn caps(&self, key: &Key, ask: &aliquot_allocator::Pod) -> Result<Vec<Cap>, Barred> {
        let wants = ask
            .claims
            .iter()
            .flat_map(|claim| &claim.requests)
            .flatten();
        let tenants = &self.accounts.tenants;
        if !tenants.is_active(&key.namespace) {
            return Err(Barred::ForNow);
        }
        if wants.clone().any(|want| want.admin)
            && !tenants.entitlements(&key.namespace).contains(ADMIN_ACCESS)
        {
            return Err(Barred::NotAdmin);
        }
        let classes: BTreeSet<_> = wants.filter(|w| !w.admin).map(|w| &w.class).collect();
        if classes.is_empty() {
            return Ok(Vec::new());
        }
        if let Some(broken) = self.broken(&key.namespace) {
            return Err(Barred::Broken(broken));
        }
        let limits = self.accounts.limits(&key.namespace);
        let quotas = self.quota_caps(&key.namespace, ask);
        let is_limited = !limits.is_empty() || !quotas.is_empty();
        if is_limited && !self.fence.is_closed() {
            return Err(Barred::ForNow);
        }

        let mut caps = Vec::new();
        for class in classes {
            let Some(Class::Ours(Ok(terms))) = self.offer.classes.get(class) else {
                continue;
            };
            let lacking = (terms.listing.entitlement.clone())
                .filter(|needed| !tenants.entitlements(&key.namespace).contains(needed));
            caps.extend(lacking.map(|entitlement| Cap::Entitlement {
                class: class.clone(),
                entitlement,
            }));
            caps.extend(terms.listing.max_per_pod.map(|most| Cap::PerPod {
                class: class.clone(),
                most,
                held: self.held_by(key).get(&Measure::Class(class.clone())),
            }));
        }
        caps.extend(limits.into_iter().map(Cap::Budget));
        caps.extend(quotas);
        Ok(caps)
    }

    /// What the pod's budgets and quotas leave it.
    pub(super) fn remaining(&self, key: &Key, ask: &aliquot_allocator::Pod) -> Allowance {
        let budgets = self.accounts.remaining(&key.namespace);
        let quotas = self.quota_caps(&key.namespace, ask);
        budgets.iter().chain(quotas.iter().map(Cap::left)).collect()
    }

    /// Counts the grants on `node`, and those that its claims have but its ledger has lost.
    pub(super) fn count(&mut self, node: &str) {
        let Some(site) = (self.fleet.sites.get(node)).filter(|_| self.accounts.is_needed()) else {
            return;
        };
        let lost = self.lost_grants(node);
        let grants = site
            .book
            .grants()
            .chain(lost.iter().map(|(_, grant)| grant));
        let has_quotas = !self.accounts.quotas.is_empty();
        let grants = grants.map(|grant| {
            let key = || Key::new(&grant.claim.namespace, &grant.claim.name);
            let claim = has_quotas.then(|| self.claims.get(&key())).flatten();
            (grant, claim.and_then(|claim| claim.origin.as_deref()))
        });
        self.accounts.count(node, grants);
    }

    /// Counts everything again if the tree has changed, and wakes the pods below the change.
    pub(super) fn follow_tree(&mut self) {
        let changed = take(&mut self.accounts.changed);
        if changed.is_empty() {
            return;
        }
        if self.accounts.start_recount() {
            for node in Vec::from_iter(self.fleet.sites.keys().cloned()) {
                self.count(&node);
            }
        }
        let below = (self.told_to_wait.keys().chain(&self.deferred)).filter(|pod| {
            let lineage = self.accounts.tenants.lineage(&pod.namespace);
            lineage.iter().any(|name| changed.contains(*name))
        });
        self.stale_pods.extend(below.cloned());
    }

    /// The waiting pods that freed budget may help. Wakes those that hold GPUs which they may no
    /// longer be able to afford.
    pub(super) fn follow_use(&mut self) -> Vec<Key> {
        let limited = (self.queue.waiting.iter()).filter(|(_, w)| !w.remaining.is_unlimited());
        if take(&mut self.accounts.spent) {
            let poorer = limited.clone().filter(|(pod, waiting)| {
                waiting.hold.is_some()
                    && !(waiting.remaining).is_within(&self.remaining(pod, &waiting.needs.ask))
            });
            let poorer = Vec::from_iter(poorer.map(|(pod, _)| pod.clone()));
            self.stale_pods.extend(poorer);
        }
        if !take(&mut self.accounts.freed) {
            return Vec::new();
        }
        limited.map(|(pod, _)| pod.clone()).collect()
    }

    /// Whether more budget remains than when the waiting pod was last tried, and enough of what it
    /// was short of.
    pub(super) fn is_richer(&self, pod: &Key) -> bool {
        self.queue.waiting.get(pod).is_some_and(|waiting| {
            let now = self.remaining(pod, &waiting.needs.ask);
            let is_left =
                |(measure, needed): &(_, u64)| now.get(measure).is_none_or(|left| left >= *needed);
            !now.is_within(&waiting.remaining) && waiting.short_of.as_ref().is_none_or(is_left)
        })
    }

    /// What the pod has through claims that are allocated already.
    fn held_by(&self, key: &Key) -> Charge {
        let claims = BTreeSet::from_iter(claim_keys(key, &self.pods[key].pod));
        wants::held(claims.iter().filter_map(|claim| self.claims.get(claim)))
    }
}

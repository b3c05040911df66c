//! What a pod may take: the least of its budgets, ResourceQuotas, entitlements and classes' maximums.
//!
//! Usage is counted from grants, including those that are on their way into or out of a ledger.

mod limit;
mod resource_quota;
mod usage;

use std::collections::{BTreeSet, HashMap};
use std::mem::take;
use std::sync::Arc;

use aliquot_api::{Allowance, Broken, Charge, Grant, GrantedRequest, Measure, Tenant, Tenants};
use aliquot_dialect::Dialects;

use self::limit::ADMIN_ACCESS;
pub use self::limit::{Barred, Ceiling, Limit};
use self::resource_quota::{ResourceQuotas, payer};
use self::usage::{Charges, Trend, Usage};
use crate::cache::Cache;
use crate::model::{Claim, Key, Pod, ResourceQuota};
use crate::request::{Classes, Requests, allocated};

pub struct Quotas {
    tenants: Tenants,
    resource_quotas: ResourceQuotas,
    usage: Usage,
    /// Who paid for each namespace when its grants were counted. `None` if that depends on the grant.
    counted: HashMap<String, Option<Vec<String>>>,
    /// The namespaces whose labels, budgets or quotas have changed since the last decision.
    changed: BTreeSet<String>,
    /// Counts the changes to limits and to usage.
    version: u64,
}

impl Quotas {
    pub fn new(dialects: Arc<Dialects>) -> Self {
        Self {
            tenants: Tenants::default(),
            resource_quotas: ResourceQuotas::new(dialects),
            usage: Usage::default(),
            counted: HashMap::new(),
            changed: BTreeSet::new(),
            version: 0,
        }
    }

    pub fn put_namespace(&mut self, name: &str, tenant: Option<Tenant>) {
        if self.tenants.set_namespace(name, tenant) {
            self.note_change(name);
        }
    }

    pub fn put_budget(&mut self, key: &Key, limits: Option<Result<Allowance, String>>) {
        if self.tenants.set_budget(&key.namespace, &key.name, limits) {
            self.note_change(&key.namespace);
        }
    }

    pub fn put_resource_quota(&mut self, key: Key, quota: Option<ResourceQuota>) {
        let (has_changed, counts_others) = self.resource_quotas.put(key.clone(), quota);
        if counts_others {
            self.counted.clear();
        }
        if has_changed {
            self.note_change(&key.namespace);
        }
    }

    pub fn put_classes(&mut self, classes: &Classes) {
        for (key, quota) in self.resource_quotas.put_classes(classes) {
            self.counted.clear();
            self.note_change(&key.namespace);
            self.resource_quotas.put(key, Some(quota));
        }
    }

    pub fn put_claim(&mut self, key: &Key, old: Option<&Claim>, new: Option<&Claim>) {
        if self.resource_quotas.put_claim(key, old, new) {
            self.note_change(&key.namespace);
        }
    }

    fn note_change(&mut self, namespace: &str) {
        self.changed.insert(namespace.into());
        self.version += 1;
    }

    /// The namespaces that have changed, and whether every node must therefore be counted again.
    pub fn take_changed(&mut self) -> (BTreeSet<String>, bool) {
        let has_moved =
            |(name, then): (&String, &Option<_>)| then.is_none() || *then != self.payers(name);
        let must_recount = !self.changed.is_empty()
            && (self.counted.is_empty()
                || self.counted.iter().any(has_moved)
                || !self.has_limits());
        if must_recount {
            self.counted.clear();
        }
        (take(&mut self.changed), must_recount)
    }

    pub fn take_trend(&mut self) -> Trend {
        self.usage.take_trend()
    }

    fn payers(&self, namespace: &str) -> Option<Vec<String>> {
        let payers = self.tenants.payers(namespace).into_iter();
        (!self.tenants.is_cut_off(namespace)).then(|| payers.map(str::to_owned).collect())
    }

    /// Replaces what is counted for `node`.
    pub fn count<'a>(&mut self, node: &str, all: impl Iterator<Item = &'a Grant>, cache: &Cache) {
        let mut charges = Charges::new();
        for grant in all {
            let namespace = &grant.claim.namespace;
            if self.has_limits() && !self.counted.contains_key(namespace) {
                let payers = self.payers(namespace);
                self.counted.insert(namespace.clone(), payers);
            }
            for payer in self.tenants.payers_of(grant) {
                let charge = charges.entry(payer.into()).or_default();
                charge.extend(Charge::of(&grant.requests).iter());
            }
            for (payer, cost) in self.resource_quotas.charges(grant, cache) {
                charges.entry(payer).or_default().extend(cost.iter());
            }
        }
        self.version += u64::from(self.usage.set(node, charges));
    }

    pub fn tenants(&self) -> &Tenants {
        &self.tenants
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn resource_quota_keys(&self) -> Vec<Key> {
        self.resource_quotas.keys()
    }

    pub fn has_limits(&self) -> bool {
        self.tenants.has_budgets() || !self.resource_quotas.is_empty()
    }

    /// Whether there is anything to count, or to forget.
    pub fn is_counting(&self) -> bool {
        self.has_limits() || !self.usage.is_empty()
    }

    /// What a namespace that has a budget holds, with those below it.
    pub fn used(&self, namespace: &str, measure: &Measure) -> u64 {
        self.usage.of(namespace, measure)
    }

    pub fn broken(&self, namespace: &str, cache: &Cache) -> Option<Broken> {
        (self.tenants).broken(namespace, |class| cache.classes.is_ours(class))
    }

    /// Every amount in the readable budgets over `namespace`, nearest first.
    pub fn ceilings(&self, namespace: &str) -> Vec<Ceiling> {
        let mut all = Vec::new();
        for payer in self.tenants.payers(namespace) {
            for (name, limits) in self.tenants.budgets(payer) {
                let limits = limits.iter().flat_map(Allowance::iter);
                all.extend(limits.map(|(measure, most)| Ceiling {
                    object: Key::new(payer, name),
                    used: self.used(payer, &measure),
                    measure,
                    most,
                }));
            }
        }
        all
    }

    /// Whether `grant`, which is counted, adds to some usage that is past its limit. Under a
    /// ResourceQuota, it is enough that it may.
    pub fn is_exceeded_by(&self, grant: &Grant) -> bool {
        let (charge, namespace) = (Charge::of(&grant.requests), &grant.claim.namespace);
        let mut ceilings = self.ceilings(namespace).into_iter();
        ceilings.any(|it| it.used > it.most && charge.get(&it.measure) > 0)
            || self.resource_quotas.is_exceeded(namespace, &self.usage)
    }

    /// Every limit on the pod's requests. Those that waiting cannot lift come first.
    pub fn limits(
        &self,
        pod: &Pod,
        requests: &Requests,
        cache: &Cache,
    ) -> Result<Vec<Limit>, Barred> {
        let (claims, namespace) = (requests.pod.claims.iter(), &pod.key.namespace);
        let subrequests = claims.flat_map(|claim| &claim.requests).flatten();
        if !self.tenants.is_active(namespace) {
            return Err(Barred::ForNow);
        }
        let is_entitled = || self.tenants.entitlements(namespace).contains(ADMIN_ACCESS);
        if subrequests.clone().any(|subrequest| subrequest.admin) && !is_entitled() {
            return Err(Barred::NotAdmin);
        }
        let classes: BTreeSet<_> = subrequests.filter(|s| !s.admin).map(|s| &s.class).collect();
        if classes.is_empty() {
            return Ok(Vec::new());
        }
        if let Some(broken) = self.broken(namespace, cache) {
            return Err(Barred::Broken(broken));
        }

        let mut limits = Vec::new();
        for class in classes {
            let Some(own) = cache.classes.valid(class) else {
                continue;
            };
            limits.extend(self.lacking_entitlement(namespace, class, cache));
            limits.extend(own.listing.max_per_pod.map(|most| {
                let claims = BTreeSet::from_iter(pod.claim_keys());
                let used = allocated(claims.into_iter().filter_map(|key| cache.claim(key)));
                let (used, class) = (used.get(&Measure::Class(class.clone())), class.clone());
                Limit::PerPod { class, most, used }
            }));
        }
        limits.extend(self.shared_limits(&pod.key, requests, cache));
        Ok(limits)
    }

    /// Every limit on the growth of a grant. A class's maximum is in units, which do not grow.
    pub fn limits_on(&self, grant: &Grant, cache: &Cache) -> Result<Vec<Limit>, Barred> {
        let namespace = &grant.claim.namespace;
        if !self.tenants.is_active(namespace) {
            return Err(Barred::ForNow);
        }
        if let Some(broken) = self.broken(namespace, cache) {
            return Err(Barred::Broken(broken));
        }
        let lacking = (grant.requests.iter())
            .filter_map(|request| self.lacking_entitlement(namespace, &request.class, cache));
        let budgets = self.ceilings(namespace).into_iter().map(Limit::Budget);
        let quotas = self.resource_quotas.limits_on(grant, &self.usage, cache);
        Ok(lacking.chain(budgets).chain(quotas).collect())
    }

    fn lacking_entitlement(&self, namespace: &str, class: &str, cache: &Cache) -> Option<Limit> {
        let entitlement = cache.classes.valid(class)?.listing.entitlement.clone()?;
        let is_lacking = !self.tenants.entitlements(namespace).contains(&entitlement);
        let class = class.into();
        is_lacking.then_some(Limit::Entitlement { class, entitlement })
    }

    /// The limits from the pod's budgets and ResourceQuotas, which other pods count against too.
    pub fn shared_limits(&self, pod: &Key, requests: &Requests, cache: &Cache) -> Vec<Limit> {
        let (namespace, quotas) = (&pod.namespace, &self.resource_quotas);
        let budgets = self.ceilings(namespace).into_iter().map(Limit::Budget);
        let quotas = quotas.limits(namespace, &requests.pod, &self.usage, cache);
        budgets.chain(quotas).collect()
    }

    /// Changes `limit` as if `namespace` were granted `requests`.
    pub fn charge(&self, limit: &mut Limit, namespace: &str, requests: &[GrantedRequest]) {
        let (ceiling, payers) = match limit {
            Limit::Budget(ceiling) => (ceiling, self.tenants.payers(namespace)),
            Limit::ResourceQuota { ceiling, .. } => (ceiling, vec![namespace]),
            Limit::Entitlement { .. } | Limit::PerPod { .. } => return,
        };
        if payers.contains(&&*ceiling.object.namespace) {
            ceiling.used += Charge::of(requests).get(&ceiling.measure);
        }
    }

    /// Changes `limit` as if the grant's pods had gone. A budget gains only if the node `releases` it.
    pub fn refund(&self, limit: &mut Limit, grant: &Grant, releases: bool, cache: &Cache) {
        match limit {
            Limit::Budget(ceiling) if releases => {
                let payers = self.tenants.payers_of(grant);
                if payers.contains(&&*ceiling.object.namespace) {
                    let cost = Charge::of(&grant.requests).get(&ceiling.measure);
                    ceiling.used = ceiling.used.saturating_sub(cost);
                }
            }
            Limit::ResourceQuota { ceiling, key, .. } => {
                let account = payer(&ceiling.object.namespace, &ceiling.object.name, key);
                let charges = self.resource_quotas.charges(grant, cache);
                let paid = charges.iter().filter(|(payer, _)| *payer == account);
                let cost = paid.flat_map(|(_, it)| it.iter()).map(|(_, amount)| amount);
                ceiling.used = ceiling.used.saturating_sub(cost.sum());
            }
            _ => {}
        }
    }
}

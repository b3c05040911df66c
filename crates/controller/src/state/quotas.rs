//! ResourceQuotas on the names that become claims, which Kubernetes can no longer count.
//!
//! Each such key has an account beside the budgets', which is counted from grants behind the same
//! fence. It is charged for the claims that were made from limits, at what they really hold.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Instant;

use aliquot_allocator::{Count, Want};
use aliquot_api::{Charge, GrantedRequest, Measure, Memory};
use aliquot_dialect::{Counts, Dialects};

use super::State;
use super::accounts::{Accounts, Limit};
use super::allow::Cap;
use crate::objects::{Key, Origin, Quota};

pub struct Quotas {
    dialects: Arc<Dialects>,
    /// By namespace and then by name. Only those that have a key on some dialect's name.
    all: HashMap<String, BTreeMap<String, Quota>>,
}

/// One key of one quota.
pub struct Account<'a> {
    name: &'a str,
    quota: &'a Quota,
    key: &'a str,
    resource: &'a str,
    counts: Counts,
}

impl Default for Quotas {
    fn default() -> Self {
        Self::new(Arc::new(Dialects::built_in()))
    }
}

impl Quotas {
    pub fn new(dialects: Arc<Dialects>) -> Self {
        let all = HashMap::new();
        Self { dialects, all }
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn keys(&self) -> Vec<Key> {
        let all = self.all.iter();
        let keys = all.flat_map(|(of, quotas)| quotas.keys().map(move |name| Key::new(of, name)));
        keys.collect()
    }

    pub fn accounts(&self, namespace: &str) -> impl Iterator<Item = Account<'_>> {
        let quotas = self.all.get(namespace).into_iter().flatten();
        quotas.flat_map(move |(name, quota)| {
            quota.hard.keys().filter_map(move |key| {
                let resource = resource(key);
                Some(Account {
                    name,
                    quota,
                    key,
                    resource,
                    counts: self.dialects.counts(resource)?,
                })
            })
        })
    }

    /// The accounts that pay for one request of a claim, which is for MIG instances of `profile` if it
    /// has one. Of those that can count it, the ones on its own dialect's names pay, or all if there
    /// are none, since a pod chooses its own names.
    fn paying(&self, namespace: &str, origin: &Origin, profile: Option<&str>) -> Vec<Account<'_>> {
        let instances = profile.map(|profile| Counts::Instances(profile.into()));
        let is_its_profile = |counts: &Counts| Some(counts) == instances.as_ref();
        let mut names = Vec::from_iter(origin.resources.iter().map(String::as_str));
        let is_named = instances.is_some()
            && (names.iter()).any(|name| self.dialects.counts(name) == instances);

        let mut accounts = Vec::from_iter(self.accounts(namespace));
        accounts.retain(|account| account.quota.covers(origin));
        // An instance that was asked for by its own name is no GPU, if a key caps it under that name.
        let has_own_key = is_named && accounts.iter().any(|it| is_its_profile(&it.counts));
        accounts.retain(|account| match account.counts {
            Counts::Devices => !has_own_key,
            Counts::Instances(_) => is_its_profile(&account.counts),
            _ => true,
        });

        let is_own = |names: &[&str], account: &Account<'_>| {
            (names.iter()).any(|name| self.dialects.have_dialect_in_common(name, account.resource))
        };
        if is_named {
            // One that counts as a GPU pays wherever a GPU of that name would.
            let gpus = (accounts.iter())
                .filter(|account| account.counts == Counts::Devices && is_own(&names, account));
            let gpus = Vec::from_iter(gpus.map(|account| account.resource));
            names.extend(gpus);
        }
        let (own, others): (Vec<_>, Vec<_>) =
            (accounts.into_iter()).partition(|account| is_own(&names, account));
        if own.is_empty() { others } else { own }
    }

    /// What each of a claim's requests costs each account that pays for it, by the name of its payer.
    pub fn charges(
        &self,
        namespace: &str,
        origin: &Origin,
        requests: &[GrantedRequest],
    ) -> Vec<(String, Charge)> {
        let mut charges = Vec::new();
        for request in requests {
            let instance = request.gpus.values().find_map(|gpu| gpu.mig.as_ref());
            for account in self.paying(namespace, origin, instance.map(|mig| &*mig.profile)) {
                let cost = account.cost(&Charge::of([request]));
                let charge = Charge::from_iter([(account.measure(""), cost)]);
                charges.push((payer(namespace, account.name, account.key), charge));
            }
        }
        charges
    }
}

/// No namespace has a slash in its name, so this is no budget's payer.
fn payer(namespace: &str, quota: &str, key: &str) -> String {
    format!("{namespace}/{quota}/{key}")
}

/// Kubernetes counts only `requests.NAME`. HAMi counts `limits.NAME`, and either is often left out.
fn resource(key: &str) -> &str {
    let name = key.strip_prefix("requests.");
    name.or(key.strip_prefix("limits.")).unwrap_or(key)
}

impl Account<'_> {
    /// Devices are units of a class. The account itself adds up those of all classes under no name.
    fn measure(&self, class: &str) -> Measure {
        match self.counts {
            Counts::Devices | Counts::Instances(_) => Measure::Class(class.into()),
            Counts::Memory(_) => Measure::Memory,
            Counts::Percentage => Measure::Gpus,
            Counts::Compute => Measure::Compute,
        }
    }

    fn cost(&self, charge: &Charge) -> u64 {
        let is_unit = |(measure, _): &(Measure, u64)| matches!(measure, Measure::Class(_));
        match self.measure("") {
            Measure::Class(_) => charge.iter().filter(is_unit).map(|(_, units)| units).sum(),
            measure => charge.get(&measure),
        }
    }
}

impl Accounts {
    fn quota_limit(&self, namespace: &str, account: &Account<'_>, class: &str) -> Limit {
        let amount = |list: &BTreeMap<String, u64>| {
            let amount = list.get(account.key).copied().unwrap_or(0);
            account.counts.in_measure(amount)
        };
        let payer = payer(namespace, account.name, account.key);
        let held = self.used(&payer, &account.measure(""));
        Limit {
            budget: Key::new(namespace, account.name),
            measure: account.measure(class),
            most: amount(&account.quota.hard),
            used: held.saturating_add(amount(&account.quota.used)),
        }
    }

    pub fn is_over_quota(&self, namespace: &str) -> bool {
        let accounts = self.quotas.accounts(namespace);
        let mut limits = accounts.map(|account| self.quota_limit(namespace, &account, ""));
        limits.any(|limit| limit.used > limit.most)
    }
}

impl State {
    pub(super) fn put_quota(&mut self, key: Key, quota: Option<Quota>, _: Instant) {
        let Quotas { dialects, all } = &mut self.accounts.quotas;
        let is_ours = |key: &String, _: &mut u64| dialects.counts(resource(key)).is_some();
        let new = quota.and_then(|mut quota| {
            quota.hard.retain(is_ours);
            quota.used.retain(is_ours);
            (!quota.hard.is_empty()).then_some(quota)
        });
        let mut quotas = all.remove(&key.namespace).unwrap_or_default();
        let old = quotas.remove(&key.name);
        let terms = |quota: &Quota| {
            let keys = Vec::from_iter(quota.hard.keys().cloned());
            (keys, quota.scopes.clone())
        };
        let has_new_terms = old.as_ref().map(terms) != new.as_ref().map(terms);
        let has_changed = old != new;
        quotas.extend(new.map(|quota| (key.name, quota)));
        if !quotas.is_empty() {
            all.insert(key.namespace.clone(), quotas);
        }
        if has_new_terms {
            self.accounts.demand_recount();
        }
        if has_changed {
            self.accounts.note_change(key.namespace);
        }
    }

    /// The pod that a claim was made for, if that was from limits and under some quota.
    fn origin(&self, namespace: &str, claim: &str) -> Option<&Origin> {
        self.accounts.quotas.all.get(namespace)?;
        let claim = self.claims.get(&Key::new(namespace, claim))?;
        claim.origin.as_deref()
    }

    /// An allowance bounds all of a pod's claims together, so each cap makes room for the requests
    /// that its account does not pay for.
    pub(super) fn quota_caps(&self, namespace: &str, ask: &aliquot_allocator::Pod) -> Vec<Cap> {
        let quotas = &self.accounts.quotas;
        let caps = quotas.accounts(namespace).filter_map(|account| {
            let (mut paid, mut unpaid) = (Vec::new(), Vec::new());
            for claim in &ask.claims {
                let origin = self.origin(namespace, &claim.claim.name);
                for wants in &claim.requests {
                    let Some(want) = wants.first() else { continue };
                    let mig = want.demand.mig.as_ref();
                    let profile = mig.and_then(|mig| Some(mig.profile.as_ref()?.to_string()));
                    let pays = origin.is_some_and(|origin| {
                        let paying = quotas.paying(namespace, origin, profile.as_deref());
                        (paying.iter())
                            .any(|one| (one.name, one.key) == (account.name, account.key))
                    });
                    match pays {
                        true => paid.push(want),
                        false => unpaid.push(wants),
                    }
                }
            }
            let limit = self
                .accounts
                .quota_limit(namespace, &account, &paid.first()?.class);
            let exempt = unpaid
                .iter()
                .map(|wants| least(wants, &limit.measure))
                .sum();
            Some(Cap::Quota {
                key: account.key.into(),
                counts: account.counts,
                limit,
                exempt,
            })
        });
        caps.collect()
    }

    /// Takes the pod's own claims out of what its quotas have in use, as its deletion would.
    pub(super) fn leave_quotas(&self, pod: &Key, caps: &mut [Cap]) {
        let (namespace, quotas) = (&pod.namespace, &self.accounts.quotas);
        let charges = self.own_claims(pod).into_iter().filter_map(|claim| {
            let origin = self.origin(namespace, &claim.name)?;
            let grant = self.claims[&claim].allocation()?.grant();
            Some(quotas.charges(namespace, origin, &grant.requests))
        });
        for (paid_by, charge) in charges.flatten() {
            for cap in &mut *caps {
                if let Cap::Quota { limit, key, .. } = cap
                    && payer(namespace, &limit.budget.name, key) == paid_by
                {
                    let cost = charge.iter().map(|(_, amount)| amount).sum();
                    limit.used = limit.used.saturating_sub(cost);
                }
            }
        }
    }
}

/// The least that a request takes of `measure`, whichever of its alternatives and GPUs it gets.
fn least(alternatives: &[Want], measure: &Measure) -> u64 {
    let costs = alternatives.iter().map(|want| {
        let share = want.demand.share;
        let each = match (measure, share.map(|share| share.memory)) {
            _ if want.admin => 0,
            (Measure::Class(class), _) => u64::from(*class == want.class),
            (Measure::Memory, Some(Memory::Size(size))) => size.as_mib(),
            (Measure::Compute, Some(_)) => {
                share.and_then(|s| s.compute).map_or(0, |c| c.get().into())
            }
            (Measure::Compute, None) if want.demand.is_whole() => 100,
            (Measure::Gpus, None) if want.demand.is_whole() => Measure::ONE_GPU,
            _ => 0,
        };
        match want.count {
            Count::Exactly(count) => each.saturating_mul(count as u64),
            Count::All => each,
        }
    });
    costs.min().unwrap_or(0)
}

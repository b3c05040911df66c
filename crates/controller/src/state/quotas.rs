//! ResourceQuotas on the names that become claims, which Kubernetes can no longer count.
//!
//! Each such key has an account beside the budgets', which is counted from grants behind the same
//! fence. It is charged for the claims that were made from limits, at what they really hold.
//!
//! A key on a class's extended resource is charged for that class's units. Kubernetes may count the
//! same claims under it, depending on its version and on the quota's other keys. Each count then
//! holds by itself, and the two are never added up.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

use aliquot_allocator::{Count, Want};
use aliquot_api::{Charge, GrantedRequest, Measure, Memory};
use aliquot_dialect::{CLASS_PREFIX, Counts, Dialects};

use super::State;
use super::accounts::{Accounts, Limit};
use super::allow::Cap;
use super::observe::replace;
use crate::objects::{Key, Origin, Quota};
use crate::wants::Offer;

pub struct Quotas {
    dialects: Arc<Dialects>,
    /// By the extended resource that stands for them.
    classes: HashMap<String, Classes>,
    /// Every quota that has a key on an extended resource, since a class may take that name later.
    written: HashMap<Key, Quota>,
    /// By namespace and then by name. Only their keys on some dialect's or class's name.
    all: HashMap<String, BTreeMap<String, Quota>>,
}

/// Those of Aliquot's classes that have one resource name.
#[derive(Default, PartialEq)]
struct Classes {
    names: BTreeSet<String>,
    /// Kubernetes knows the name as a class's, so what it says is in use may include their claims.
    is_known_to_kubernetes: bool,
}

/// One key of one quota.
pub struct Account<'a> {
    name: &'a str,
    quota: &'a Quota,
    key: &'a str,
    resource: &'a str,
    counts: Counts,
    classes: Option<&'a Classes>,
}

impl Default for Quotas {
    fn default() -> Self {
        Self::new(Arc::new(Dialects::built_in()))
    }
}

impl Quotas {
    pub fn new(dialects: Arc<Dialects>) -> Self {
        Self {
            dialects,
            classes: HashMap::new(),
            written: HashMap::new(),
            all: HashMap::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn keys(&self) -> Vec<Key> {
        self.written.keys().cloned().collect()
    }

    fn counts(&self, resource: &str) -> Option<Counts> {
        let units = self.classes.get(resource).map(|_| Counts::Devices);
        self.dialects.counts(resource).or(units)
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
                    counts: self.counts(resource)?,
                    classes: self.classes.get(resource),
                })
            })
        })
    }

    /// The accounts that pay for one request of a claim, which is for MIG instances of `profile` if it
    /// has one.
    fn paying(
        &self,
        namespace: &str,
        origin: &Origin,
        class: &str,
        profile: Option<&str>,
    ) -> Vec<Account<'_>> {
        let mut paying = self.paying_by_dialect(namespace, origin, profile);
        paying.retain(|account| !account.is_for(class));
        let accounts = self.accounts(namespace);
        paying.extend(accounts.filter(|it| it.is_for(class) && it.quota.covers(origin)));
        paying
    }

    /// Of the accounts that can count a request, the ones on its own dialect's names pay, or all if
    /// there are none, since a pod chooses its own names.
    fn paying_by_dialect(
        &self,
        namespace: &str,
        origin: &Origin,
        profile: Option<&str>,
    ) -> Vec<Account<'_>> {
        let instances = profile.map(|profile| Counts::Instances(profile.into()));
        let is_its_profile = |counts: &Counts| Some(counts) == instances.as_ref();
        let mut names = Vec::from_iter(origin.resources.iter().map(String::as_str));
        let is_named = instances.is_some()
            && (names.iter()).any(|name| self.dialects.counts(name) == instances);

        let mut accounts = Vec::from_iter(self.accounts(namespace));
        accounts
            .retain(|it| it.quota.covers(origin) && self.dialects.counts(it.resource).is_some());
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
            let profile = instance.map(|mig| &*mig.profile);
            for account in self.paying(namespace, origin, &request.class, profile) {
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
    fn is_for(&self, class: &str) -> bool {
        (self.classes).is_some_and(|classes| classes.names.contains(class))
    }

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
        let others = match account.classes {
            Some(classes) if classes.is_known_to_kubernetes => 0,
            _ => amount(&account.quota.used),
        };
        Limit {
            budget: Key::new(namespace, account.name),
            measure: account.measure(class),
            most: amount(&account.quota.hard),
            used: held.saturating_add(others),
        }
    }

    pub fn is_over_quota(&self, namespace: &str) -> bool {
        let accounts = self.quotas.accounts(namespace);
        let mut limits = accounts.map(|account| self.quota_limit(namespace, &account, ""));
        limits.any(|limit| limit.used > limit.most)
    }
}

impl Accounts {
    /// Gives an account to each key on the resource name of one of Aliquot's classes.
    pub fn follow_classes(&mut self, offer: &Offer) {
        let mut all = HashMap::<_, Classes>::new();
        for class in offer.classes.keys().filter(|name| offer.has_class(name)) {
            let named = offer.extended_names.of_class(class);
            let named = named.map(|name| (name.resource.clone(), name.is_in_spec));
            for (resource, is_known) in named
                .into_iter()
                .chain([(format!("{CLASS_PREFIX}{class}"), true)])
            {
                let classes = all.entry(resource).or_default();
                classes.names.insert(class.clone());
                classes.is_known_to_kubernetes |= is_known;
            }
        }
        if self.quotas.classes != all {
            self.quotas.classes = all;
            for key in self.quotas.keys() {
                self.read_quota(key);
            }
            for namespace in Vec::from_iter(self.quotas.all.keys().cloned()) {
                self.demand_recount();
                self.note_change(namespace);
            }
        }
    }

    fn read_quota(&mut self, key: Key) {
        let is_ours = |key: &String, _: &mut u64| self.quotas.counts(resource(key)).is_some();
        let new = self
            .quotas
            .written
            .get(&key)
            .cloned()
            .and_then(|mut quota| {
                quota.hard.retain(is_ours);
                quota.used.retain(is_ours);
                (!quota.hard.is_empty()).then_some(quota)
            });
        let all = &mut self.quotas.all;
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
            self.demand_recount();
        }
        if has_changed {
            self.note_change(key.namespace);
        }
    }
}

impl State {
    pub(super) fn put_quota(&mut self, key: Key, quota: Option<Quota>, _: Instant) {
        let quota = quota.filter(|quota| !quota.hard.is_empty());
        if replace(&mut self.accounts.quotas.written, key.clone(), quota) {
            self.accounts.read_quota(key);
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
                        let paying =
                            quotas.paying(namespace, origin, &want.class, profile.as_deref());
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
            // A limit on devices is in units of one class, and the pod may have others too.
            let beside = paid.iter().map(|want| {
                let measure = account.measure(&want.class);
                match measure == limit.measure {
                    true => 0,
                    false => least(std::slice::from_ref(*want), &measure),
                }
            });
            Some(Cap::Quota {
                beside: beside.sum(),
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

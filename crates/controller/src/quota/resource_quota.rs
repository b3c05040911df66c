//! ResourceQuotas on the names that become claims, which Kubernetes can no longer count.
//!
//! Each such key has an account beside the budgets', which is counted from grants behind the same
//! fence. It is charged for the claims that were made from limits, at what they really hold.
//!
//! A key on a class's extended resource is charged for that class's units. Kubernetes may count the
//! same claims under it, depending on its version and on the quota's other keys. Each count then
//! holds by itself, and no claim is counted twice.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use aliquot_allocator::{Count, Subrequest};
use aliquot_api::{Charge, ClaimRef, Grant, Measure, Memory};
use aliquot_dialect::{CLASS_PREFIX, Counts, Dialects};

use super::limit::{Ceiling, Limit};
use super::usage::Usage;
use crate::cache::{Cache, edit_group};
use crate::model::{Claim, Key, Origin, ResourceQuota};
use crate::request::{self, Classes};

#[derive(derive_new::new)]
pub struct ResourceQuotas {
    dialects: Arc<Dialects>,
    /// Aliquot's classes, by the extended resource that stands for them.
    #[new(default)]
    classes: HashMap<String, ClassGroup>,
    /// Every quota that has a key on an extended resource, since a class may take that name later.
    #[new(default)]
    written: HashMap<Key, ResourceQuota>,
    /// Those quotas with only their keys on a dialect's or a class's resource, by namespace and name.
    #[new(default)]
    all: HashMap<Arc<str>, BTreeMap<Arc<str>, ResourceQuota>>,
    /// By namespace, the units of each class in the claims that were made from limits.
    #[new(default)]
    claimed: HashMap<Arc<str>, Charge>,
}

/// Those of Aliquot's classes that have one resource name.
#[derive(Default, PartialEq)]
struct ClassGroup {
    names: BTreeSet<String>,
    /// Kubernetes knows the name as a class's, so what it says is in use may include their claims.
    is_known_to_kubernetes: bool,
}

/// One key of one quota.
struct Account<'a> {
    name: &'a str,
    quota: &'a ResourceQuota,
    key: &'a str,
    resource: &'a str,
    counts: Counts,
    classes: Option<&'a ClassGroup>,
    /// `Some` if the resource is a dialect's too. Kubernetes counts a device plugin's pods under it,
    /// but not the dialect's, so only this account can hold the two together.
    claimed: Option<&'a Charge>,
}

impl ResourceQuotas {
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

    fn accounts(&self, namespace: &str) -> impl Iterator<Item = Account<'_>> {
        let quotas = self.all.get(namespace).into_iter().flatten();
        let claimed = self.claimed.get(namespace);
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
                    claimed: claimed.filter(|_| self.dialects.counts(resource).is_some()),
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

    /// The accounts on a request's own dialect's names pay for it. If there are none, all that can
    /// count it pay, since a pod could otherwise dodge its quota by choosing other names.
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
        accounts.retain(|it| it.quota.covers(origin));
        accounts.retain(|it| self.dialects.counts(it.resource).is_some());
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
            // An instance that counts as a GPU pays wherever a GPU of that name would.
            let gpus = (accounts.iter())
                .filter(|account| account.counts == Counts::Devices && is_own(&names, account));
            let gpus = Vec::from_iter(gpus.map(|account| account.resource));
            names.extend(gpus);
        }
        let (own, others): (Vec<_>, Vec<_>) =
            (accounts.into_iter()).partition(|account| is_own(&names, account));
        if own.is_empty() { others } else { own }
    }

    /// What each of a grant's requests costs each account that pays for it, by the name of its payer.
    /// As in Kubernetes, a pod that is gone has left its ResourceQuota, whatever its node says.
    pub fn charges(&self, grant: &Grant, cache: &Cache) -> Vec<(String, Charge)> {
        let (namespace, mut charges) = (&grant.claim.namespace, Vec::new());
        let origin = self.origin(&grant.claim, cache);
        let Some(origin) = origin.filter(|_| !grant.releasing) else {
            return charges;
        };
        for request in &grant.requests {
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

    /// The limits of the accounts that pay for a grant of shares.
    pub fn limits_on(&self, grant: &Grant, usage: &Usage, cache: &Cache) -> Vec<Limit> {
        let (namespace, class) = (&grant.claim.namespace, &grant.requests[0].class);
        let origin = self.origin(&grant.claim, cache).into_iter();
        let paying = origin.flat_map(|origin| self.paying(namespace, origin, class, None));
        Vec::from_iter(paying.map(|account| Limit::ResourceQuota {
            ceiling: account.ceiling(namespace, class, usage),
            key: account.key.into(),
            counts: account.counts,
            exempt: 0,
            beside: 0,
        }))
    }

    /// Gives an account to each key on the resource name of one of Aliquot's classes.
    /// Returns the quotas that must be put again.
    pub fn put_classes(&mut self, own: &Classes) -> Vec<(Key, ResourceQuota)> {
        let mut all = HashMap::<_, ClassGroup>::new();
        for class in own.by_name.keys().filter(|name| own.is_ours(name)) {
            let named = own.extended_names.of_class(class);
            let named = named.map(|name| (name.resource.clone(), name.is_in_spec));
            let implicit = (format!("{CLASS_PREFIX}{class}"), true);
            for (resource, is_known) in named.into_iter().chain([implicit]) {
                let classes = all.entry(resource).or_default();
                classes.names.insert(class.clone());
                classes.is_known_to_kubernetes |= is_known;
            }
        }
        let has_changed = std::mem::replace(&mut self.classes, all) != self.classes;
        let written = self.written.iter().filter(|_| has_changed);
        Vec::from_iter(written.map(|(key, quota)| (key.clone(), quota.clone())))
    }

    /// Returns whether the quota has changed at all, and whether it now counts other grants.
    pub fn put(&mut self, key: Key, quota: Option<ResourceQuota>) -> (bool, bool) {
        self.written.remove(&key);
        let quota = quota.filter(|quota| !quota.hard.is_empty());
        let written = quota.clone().map(|quota| (key.clone(), quota));
        self.written.extend(written);
        let is_ours = |key: &String, _: &mut u64| self.counts(resource(key)).is_some();
        let new = quota.and_then(|mut quota| {
            quota.hard.retain(is_ours);
            quota.used.retain(is_ours);
            (!quota.hard.is_empty()).then_some(quota)
        });
        let counted =
            |it: &ResourceQuota| (Vec::from_iter(it.hard.keys().cloned()), it.scopes.clone());
        edit_group(&mut self.all, key.namespace, |quotas| {
            let old = quotas.remove(&key.name);
            let counts_others = old.as_ref().map(counted) != new.as_ref().map(counted);
            let has_changed = old != new;
            quotas.extend(new.map(|quota| (key.name, quota)));
            (has_changed, counts_others)
        })
    }

    /// Returns whether an account of the namespace depends on the change.
    pub fn put_claim(&mut self, key: &Key, old: Option<&Claim>, new: Option<&Claim>) -> bool {
        let [old, new] = [old, new].map(|claim| {
            let from_limits = claim.filter(|claim| claim.origin.is_some());
            from_limits.map(request::units).unwrap_or_default()
        });
        if old == new {
            return false;
        }
        edit_group(&mut self.claimed, key.namespace.clone(), |claimed| {
            claimed.subtract(&old);
            claimed.extend(new.iter());
        });
        (self.accounts(&key.namespace)).any(|it| it.classes.is_some() && it.claimed.is_some())
    }

    /// The pod that a claim was made for, if it was made from limits and its namespace has a quota.
    fn origin<'a>(&self, claim: &ClaimRef, cache: &'a Cache) -> Option<&'a Origin> {
        self.all.get(&*claim.namespace)?;
        cache.claim(&claim.into())?.origin.as_deref()
    }

    pub fn is_exceeded(&self, namespace: &str, usage: &Usage) -> bool {
        let mut ceilings = (self.accounts(namespace)).map(|it| it.ceiling(namespace, "", usage));
        ceilings.any(|ceiling| ceiling.used > ceiling.most)
    }

    /// The allocator applies a limit to all of a pod's claims together, so each limit here makes room
    /// for the requests that its account does not pay for.
    pub fn limits(
        &self,
        namespace: &str,
        pod: &aliquot_allocator::Pod,
        usage: &Usage,
        cache: &Cache,
    ) -> Vec<Limit> {
        let limits = self.accounts(namespace).filter_map(|account| {
            let (mut paid, mut unpaid) = (Vec::new(), Vec::new());
            for claim in &pod.claims {
                let origin = self.origin(&claim.claim, cache);
                for alternatives in claim.requests.iter().filter(|it| !it.is_empty()) {
                    let first = &alternatives[0];
                    let mig = first.config.mig.as_ref();
                    let profile = mig.and_then(|mig| Some(mig.profile.as_ref()?.to_string()));
                    let paying = |it| self.paying(namespace, it, &first.class, profile.as_deref());
                    let is_this = |it: &Account| (it.name, it.key) == (account.name, account.key);
                    match origin.is_some_and(|origin| paying(origin).iter().any(is_this)) {
                        true => paid.push(first),
                        false => unpaid.push(alternatives),
                    }
                }
            }
            let ceiling = account.ceiling(namespace, &paid.first()?.class, usage);
            let exempt = unpaid.iter().map(|it| least(it, &ceiling.measure));
            // A limit on devices is in units of one class, and the pod may have others too.
            let beside = paid.iter().map(|subrequest| {
                let measure = account.measure(&subrequest.class);
                match measure == ceiling.measure {
                    true => 0,
                    false => least(std::slice::from_ref(*subrequest), &measure),
                }
            });
            Some(Limit::ResourceQuota {
                beside: beside.sum(),
                key: account.key.into(),
                counts: account.counts,
                exempt: exempt.sum(),
                ceiling,
            })
        });
        limits.collect()
    }
}

/// No namespace has a slash in its name, so this is no budget's payer.
pub fn payer(namespace: &str, quota: &str, key: &str) -> String {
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

    fn ceiling(&self, namespace: &str, class: &str, usage: &Usage) -> Ceiling {
        let amount = |list: &BTreeMap<String, u64>| {
            (self.counts).in_measure(list.get(self.key).copied().unwrap_or(0))
        };
        let granted = usage.of(&payer(namespace, self.name, self.key), &self.measure(""));
        let counted = amount(&self.quota.used);
        let classes = self.classes.filter(|it| it.is_known_to_kubernetes);
        let others = match (classes, self.claimed) {
            (None, _) => counted,
            (Some(_), None) => 0,
            // Kubernetes counts no claim under a quota that has scopes.
            (Some(_), Some(_)) if !self.quota.scopes.is_empty() => counted,
            (Some(classes), Some(claimed)) => {
                let units = |class: &String| claimed.get(&Measure::Class(class.clone()));
                counted.saturating_sub(classes.names.iter().map(units).sum())
            }
        };
        Ceiling {
            object: Key::new(namespace, self.name),
            measure: self.measure(class),
            most: amount(&self.quota.hard),
            used: granted.saturating_add(others),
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

/// The least that a request takes of `measure`, whichever of its alternatives and GPUs it gets.
fn least(alternatives: &[Subrequest], measure: &Measure) -> u64 {
    let costs = alternatives.iter().map(|subrequest| {
        let share = subrequest.config.share;
        let each = match (measure, share.map(|share| share.memory)) {
            _ if subrequest.admin => 0,
            (Measure::Class(class), _) => u64::from(*class == subrequest.class),
            (Measure::Memory, Some(Memory::Size(size))) => size.as_mib(),
            (Measure::Compute, Some(_)) => {
                share.and_then(|s| s.compute).map_or(0, |c| c.get().into())
            }
            (Measure::Compute, None) if subrequest.config.is_whole() => 100,
            (Measure::Gpus, None) if subrequest.config.is_whole() => Measure::ONE_GPU,
            _ => 0,
        };
        match subrequest.count {
            Count::Exactly(count) => each.saturating_mul(count as u64),
            Count::All => each,
        }
    });
    costs.min().unwrap_or(0)
}

//! Which pods are on which node: those bound to it, and those whose GPUs are there.

use std::collections::HashMap;
use std::sync::Arc;

use aliquot_allocator::Resources;
use aliquot_api::MPS_DAEMON_LABEL;

use super::{Labels, PodTerm};
use crate::objects::Key;

/// What a pod means to other pods. Replicas have equal profiles, and are matched only once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Profile {
    pub namespace: String,
    pub labels: Labels,
    pub cpu_millis: u64,
    pub memory_bytes: u64,
    pub anti_affinity: Vec<PodTerm>,
    pub terminating: bool,
    pub has_claims: bool,
}

impl Profile {
    pub fn resources(&self) -> Resources {
        Resources {
            cpu_millis: self.cpu_millis,
            memory_bytes: self.memory_bytes,
            // A daemon is counted from the grants that need it, which come before its pod.
            pods: (!self.labels.contains_key(MPS_DAEMON_LABEL)).into(),
        }
    }
}

/// For each profile, how many such pods each node has.
type Cohorts = HashMap<Arc<Profile>, HashMap<String, usize>>;

#[derive(Debug, Default)]
pub struct Residents {
    homes: HashMap<Key, (String, Arc<Profile>)>,
    /// Apart from the rest, because every placement has to ask these.
    repelling: Cohorts,
    others: Cohorts,
    /// By node: what its pods without claims request, and what those with claims do.
    used: HashMap<String, [Resources; 2]>,
}

impl Residents {
    /// The copy of `profile` that its cohort shares, if it has one.
    pub fn intern(&mut self, profile: Arc<Profile>) -> Arc<Profile> {
        let known = self.cohorts_like(&profile).get_key_value(&profile);
        known.map(|(known, _)| known.clone()).unwrap_or(profile)
    }

    pub fn home(&self, pod: &Key) -> Option<(&str, &Arc<Profile>)> {
        self.homes
            .get(pod)
            .map(|(node, profile)| (node.as_str(), profile))
    }

    /// Puts a pod that is on no node on one.
    pub fn add(&mut self, pod: Key, node: &str, profile: Arc<Profile>) {
        let cohort = self
            .cohorts_like(&profile)
            .entry(profile.clone())
            .or_default();
        *cohort.entry(node.into()).or_default() += 1;
        let used = &mut self.used.entry(node.into()).or_default()[usize::from(profile.has_claims)];
        *used = combine(*used, profile.resources(), u64::wrapping_add);
        self.homes.insert(pod, (node.into(), profile));
    }

    /// Returns the node that the pod was on.
    pub fn remove(&mut self, pod: &Key) -> Option<String> {
        let (node, profile) = self.homes.remove(pod)?;
        let cohorts = self.cohorts_like(&profile);
        let cohort = cohorts.get_mut(&profile)?;
        let count = cohort.get_mut(&node)?;
        *count -= 1;
        if *count == 0 {
            cohort.remove(&node);
        }
        if cohort.is_empty() {
            cohorts.remove(&profile);
        }
        let both = self.used.entry(node.clone()).or_default();
        let used = &mut both[usize::from(profile.has_claims)];
        *used = combine(*used, profile.resources(), u64::wrapping_sub);
        if *both == <[Resources; 2]>::default() {
            self.used.remove(&node);
        }
        Some(node)
    }

    pub fn pods(&self) -> impl Iterator<Item = &Key> {
        self.homes.keys()
    }

    /// What would be left of a node's `allocatable` without its pods that have claims, and what is.
    pub fn room(&self, node: &str, allocatable: Resources) -> (Resources, Resources) {
        let [plain, with_claims] = self.used.get(node).copied().unwrap_or_default();
        let vacated = allocatable.saturating_sub(plain);
        (vacated, vacated.saturating_sub(with_claims))
    }

    pub(super) fn all(&self) -> impl Iterator<Item = (&Arc<Profile>, &HashMap<String, usize>)> {
        self.repelling.iter().chain(&self.others)
    }

    /// Those with anti-affinity.
    pub(super) fn repelling(
        &self,
    ) -> impl Iterator<Item = (&Arc<Profile>, &HashMap<String, usize>)> {
        self.repelling.iter()
    }

    fn cohorts_like(&mut self, profile: &Profile) -> &mut Cohorts {
        if profile.anti_affinity.is_empty() {
            &mut self.others
        } else {
            &mut self.repelling
        }
    }
}

fn combine(a: Resources, b: Resources, with: fn(u64, u64) -> u64) -> Resources {
    Resources {
        cpu_millis: with(a.cpu_millis, b.cpu_millis),
        memory_bytes: with(a.memory_bytes, b.memory_bytes),
        pods: with(a.pods, b.pods),
    }
}

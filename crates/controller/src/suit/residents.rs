//! Which pods are on which node: those bound to it, and those whose GPUs are there.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use aliquot_allocator::Resources;
use aliquot_api::MPS_DAEMON_LABEL;

use super::{HostPort, Labels, OtherResources, PodTerm};
use crate::objects::Key;

/// What a pod means to other pods. Replicas have equal profiles, and are matched only once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Profile {
    pub namespace: String,
    pub labels: Labels,
    pub cpu_millis: u64,
    pub memory_bytes: u64,
    pub other_resources: OtherResources,
    pub host_ports: Box<[HostPort]>,
    pub anti_affinity: Vec<PodTerm>,
    pub terminating: bool,
    /// When it was deleted, in seconds since the epoch.
    pub terminating_since: Option<i64>,
    /// How long it has to end, once it is deleted.
    pub grace_seconds: i64,
    /// kube-scheduler has preempted it.
    pub is_victim: bool,
    pub has_claims: bool,
    pub priority: i32,
    /// It is critical, static or a DaemonSet's, and so is never preempted.
    pub is_fixture: bool,
    /// It is static or a DaemonSet's, and so a drain leaves it alone.
    pub outlasts_drain: bool,
    /// `None` unless it is labelled as the kubelet plugin's.
    pub plugin_is_ready: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Resident {
    pub uid: Box<str>,
    /// In seconds since the epoch.
    pub created: i64,
    pub profile: Arc<Profile>,
}

impl Profile {
    pub fn yields_to(&self, priority: i32) -> bool {
        !self.is_fixture && self.priority < priority
    }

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
    homes: HashMap<Arc<Key>, String>,
    by_node: HashMap<String, BTreeMap<Arc<Key>, Resident>>,
    /// How many have each priority, fixtures aside.
    priorities: BTreeMap<i32, usize>,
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

    pub fn home(&self, pod: &Key) -> Option<(&str, &Resident)> {
        let node = self.homes.get(pod)?;
        Some((node, self.by_node.get(node)?.get(pod)?))
    }

    /// In the order of their keys.
    pub fn on<'a>(
        &'a self,
        node: &str,
    ) -> impl Iterator<Item = (&'a Key, &'a Resident)> + Clone + use<'a> {
        let pods = self.by_node.get(node).into_iter().flatten();
        pods.map(|(key, pod)| (&**key, pod))
    }

    /// Whether any pod yields to one of `priority`.
    pub fn has_any_below(&self, priority: i32) -> bool {
        self.priorities.range(..priority).next().is_some()
    }

    /// Puts a pod that is on no node on one.
    pub fn add(&mut self, pod: Key, node: &str, resident: Resident) {
        let profile = &resident.profile;
        if !profile.is_fixture {
            *self.priorities.entry(profile.priority).or_default() += 1;
        }
        let cohort = self
            .cohorts_like(profile)
            .entry(profile.clone())
            .or_default();
        *cohort.entry(node.into()).or_default() += 1;
        let used = &mut self.used.entry(node.into()).or_default()[usize::from(profile.has_claims)];
        *used = combine(*used, profile.resources(), u64::wrapping_add);
        let pod = Arc::new(pod);
        self.homes.insert(pod.clone(), node.into());
        (self.by_node.entry(node.into()).or_default()).insert(pod, resident);
    }

    /// Returns the node that the pod was on.
    pub fn remove(&mut self, pod: &Key) -> Option<String> {
        let node = self.homes.remove(pod)?;
        let neighbours = self.by_node.get_mut(&node)?;
        let Resident { profile, .. } = neighbours.remove(pod)?;
        if neighbours.is_empty() {
            self.by_node.remove(&node);
        }
        if !profile.is_fixture {
            *self.priorities.get_mut(&profile.priority)? -= 1;
            self.priorities.retain(|_, count| *count > 0);
        }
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
        self.homes.keys().map(Arc::as_ref)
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

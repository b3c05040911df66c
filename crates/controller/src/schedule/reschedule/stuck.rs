//! Pods that were bound to a node just before its outage was noticed.
//!
//! Such a pod keeps its allocation, because only its plugin could confirm that it is not in use.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::replacement::place_replacement;
use crate::cache::CachedPod;
use crate::cluster::Cluster;
use crate::model::{Event, EvictionCause, Pod, PodRef, Reason, Replacement, Write};
use crate::nodes::{Cause, Stage, unstarted};
use crate::quota::Limit;
use crate::request::{NamedClaim, Requests};
use crate::schedule::trial::Trial;
use crate::snapshot::Snapshot;

/// How often each pod's replacement is tried.
const REVIEW_INTERVAL: Duration = Duration::from_secs(2);

/// The least time between two evictions.
const EVICTION_INTERVAL: Duration = Duration::from_secs(2);

/// How long an evicted pod's replacement has to take its room, before another pod is evicted for the
/// same. A Job waits 10 s before it replaces a pod, and twice as long after each further failure.
const REPLACEMENT_WAIT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Stuck {
    by_uid: HashMap<String, StuckPod>,
    last_eviction: Option<Instant>,
    /// The UID and the controller of the pod that was evicted then, until it has been replaced.
    unreplaced: Option<(String, Option<String>)>,
}

#[derive(derive_new::new)]
struct StuckPod {
    pod: PodRef,
    /// This is `None` until it has been read.
    #[new(default)]
    replacement: Option<Box<Replacement>>,
    #[new(default)]
    reviewed: Option<Instant>,
}

impl Stuck {
    pub fn replacement_read(&mut self, pod: &PodRef, replacement: Option<Box<Replacement>>) {
        if let Some(stuck) = self.by_uid.get_mut(&pod.uid) {
            stuck.replacement = replacement;
        }
    }

    /// Any new pod of the evicted pod's controller is taken for its replacement.
    pub fn note_assumed(&mut self, pod: &CachedPod) {
        let is_new = self.last_eviction.is_some_and(|at| at <= pod.arrived);
        (self.unreplaced).take_if(|(_, owner)| is_new && *owner == pod.owner);
    }

    /// A pod that stays gets no replacement to wait for.
    pub fn eviction_refused(&mut self, pod: &PodRef) {
        self.unreplaced.take_if(|(uid, _)| *uid == pod.uid);
    }

    /// Notes the node's stuck pods, and tells each once.
    pub fn review_node(&mut self, node: &str, cluster: &mut Cluster) {
        let Some(outage) = cluster.nodes.outage(node) else {
            return;
        };
        for pod in unstarted(node, &cluster.cache) {
            if !self.by_uid.contains_key(&pod.uid) && is_stuck(pod, cluster) {
                let (pod, cause) = (pod.reference(), outage.cause);
                let message = format!("the pod cannot start on node {node}, because {cause}");
                let event = Event::warning(pod.clone(), Reason::PluginUnavailable, message);
                cluster.work.record(event);
                self.by_uid.insert(pod.uid.clone(), StuckPod::new(pod));
            }
        }
    }

    /// Reviews the pod whose last review is the oldest, and evicts it if that would help.
    pub fn tick(&mut self, cluster: &mut Cluster, snapshot: &mut Snapshot) {
        let now = cluster.now;
        let is_past = |at: Option<Instant>, interval| at.is_none_or(|at| at + interval <= now);
        let pause = (self.unreplaced.as_ref()).map_or(EVICTION_INTERVAL, |_| REPLACEMENT_WAIT);
        let next = (self.by_uid.values_mut()).min_by_key(|it| (it.reviewed, it.pod.key.clone()));
        let is_due = |it: &&mut StuckPod| {
            is_past(it.reviewed, REVIEW_INTERVAL) && is_past(self.last_eviction, pause)
        };
        let Some(stuck) = next.filter(is_due) else {
            return;
        };
        let pod = cluster.cache.same_pod(&stuck.pod).cloned();
        let Some(pod) = pod.filter(|pod| is_stuck(pod, cluster)) else {
            let uid = stuck.pod.uid.clone();
            return drop(self.by_uid.remove(&uid));
        };
        stuck.reviewed = Some(now);
        if !is_replaceable(&pod, cluster) {
            return;
        }
        let Some(replacement) = &stuck.replacement else {
            let claims = pod.claim_keys().cloned().collect();
            return (cluster.work.writes).push(Write::ReadReplacement(pod.reference(), claims));
        };
        if would_start(&pod, replacement, cluster, snapshot) == Some(true)
            && cluster.evict(pod.reference(), EvictionCause::NodeUnavailable)
        {
            self.last_eviction = Some(now);
            self.unreplaced = Some((pod.uid.clone(), pod.owner.clone()));
        }
    }
}

/// Whether the pod needs a plugin that has been given up on.
fn is_stuck(pod: &Pod, cluster: &Cluster) -> bool {
    !pod.has_started
        && !pod.is_inactive
        && cluster.cache.allocations_of(pod).any(|it| {
            (cluster.nodes.outage(&it.node)).is_some_and(|outage| outage.stage == Stage::GivenUp)
                && !cluster.ledgers.of(&it.node).has_prepared(&it.id)
        })
}

/// Whether something would replace the pod, with one that no shared claim ties to the same node.
fn is_replaceable(pod: &Pod, Cluster { cache, .. }: &Cluster) -> bool {
    let own = cache.own_claims(pod);
    let is_shared = |claim| !own.contains(claim) && cache.allocation(claim).is_some();
    pod.owner.is_some() && !pod.info.is_immovable && !pod.claim_keys().any(is_shared)
}

/// Whether the replacement would be made, and get GPUs. `None` if it is invalid or barred.
fn would_start(
    pod: &Pod,
    replacement: &Replacement,
    cluster: &Cluster,
    snapshot: &mut Snapshot,
) -> Option<bool> {
    let classes = &cluster.cache.classes;
    let claims = NamedClaim::all(&replacement.pod, |key| replacement.claims.get(key), classes)?;
    let mut requests = Requests::new(&replacement.pod, &claims, classes).ok()?;
    let mut trial = Trial::new(pod.priority, cluster, snapshot);
    // An evicted pod stays terminating for as long as its kubelet is away.
    let outage = pod.node.as_ref().and_then(|it| cluster.nodes.outage(it));
    let would_end = outage.is_none_or(|outage| outage.cause != Cause::Kubelet);
    if would_end {
        trial.evict(pod);
    }
    let limits = trial.limits(pod, &requests).ok()?.into_iter();
    // What the old pod holds does not count against its replacement's own maximums.
    let limits = limits.filter(|limit| !matches!(limit, Limit::PerPod { .. }));
    requests.pod.allowance = limits.map(|limit| limit.left()).collect();
    let could_move = (would_end || replacement.comes_at_once) && requests.node.is_none();
    let rules = replacement.pod.rules.as_deref();
    Some(could_move && place_replacement(&mut trial, pod, requests.pod, rules))
}

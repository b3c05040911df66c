//! Keeps the evictions of idle pods from being in vain.
//!
//! An evicted pod's controller replaces it at once, and the new pod is no more likely to work than
//! the old one. If it could evict, it would take the room back by its priority, or as soon as that
//! room's new pod was idle, and so on for ever. So it is marked, and waits for room that is free.

use std::collections::{BTreeMap, HashMap};

use serde_json::json;

use crate::cache::Cache;
use crate::cluster::Cluster;
use crate::model::{Eviction, EvictionCause, Key, Pod, PodPatch, PodRef, REPLACES_IDLE};
use crate::snapshot::Holds;
use crate::work::Work;

/// For how many seconds after its grace period a victim's replacement may come. A Job backs off for up
/// to six minutes.
const REPLACED_WITHIN: i64 = 600;

#[derive(Default)]
pub struct IdleVictims {
    /// The victims that have yet to be replaced, by their UIDs.
    unreplaced: BTreeMap<String, Victim>,
    /// The UIDs of the replacements whose annotation has not been seen yet.
    unannotated: HashMap<Key, String>,
}

struct Victim {
    key: Key,
    owner: String,
    /// In seconds since the epoch.
    replaced_by: i64,
}

impl IdleVictims {
    /// Notes a victim before its eviction is answered, since its replacement may be seen first.
    pub fn add(&mut self, pod: &PodRef, cache: &Cache) {
        if let Some(pod) = cache.same_pod(pod)
            && let Some(owner) = pod.owner.clone()
        {
            let wait = pod.info.grace_seconds.saturating_add(REPLACED_WITHIN);
            let victim = Victim {
                key: pod.key.clone(),
                owner,
                replaced_by: cache.time_of_day.saturating_add(wait),
            };
            self.unreplaced.insert(pod.uid.clone(), victim);
        }
    }

    /// Forgets a victim whose eviction was refused or cancelled, unless an earlier try went through.
    pub fn spare(&mut self, pod: &PodRef, cache: &Cache) {
        if (cache.same_pod(pod)).is_some_and(|pod| !pod.info.is_terminating()) {
            self.unreplaced.remove(&pod.uid);
        }
    }

    /// Marks the next new pod of each victim's controller, before the cache takes it in.
    pub fn observe_pod(
        &mut self,
        key: &Key,
        new: Option<&mut Pod>,
        cache: &Cache,
        work: &mut Work,
    ) {
        let marked = self.unannotated.remove(key);
        let Some(pod) = new.filter(|pod| !pod.replaces_idle && !pod.claims.is_empty()) else {
            return;
        };
        if marked.as_ref() != Some(&pod.uid) {
            let is_replaced = |_: &String, it: &mut Victim| {
                it.key.namespace == key.namespace && Some(&it.owner) == pod.owner.as_ref()
            };
            if cache.pod(key).is_some_and(|old| old.uid == pod.uid) {
                return;
            }
            let Some((_, victim)) = self.unreplaced.extract_if(.., is_replaced).next() else {
                return;
            };
            let annotation = json!({REPLACES_IDLE: *victim.key.name});
            work.patch_pod(pod.reference(), PodPatch::Annotate(annotation));
        }
        pod.mark_as_replacing_idle();
        self.unannotated.insert(key.clone(), pod.uid.clone());
    }

    pub fn tick(&mut self, cache: &Cache) {
        (self.unreplaced).retain(|_, it| cache.time_of_day < it.replaced_by);
    }
}

/// Cancels a plan's unsent evictions if one of its idle victims is at work again, or is no longer
/// waited for. The plan's other victims would not be enough, so it is made anew.
pub fn cancel_needless_evictions(cluster: &Cluster, holds: &Holds) {
    let reclaims = || cluster.evictions.unanswered().filter_map(reclaim);
    let is_needless = |(eviction, by, node): &(&Eviction, &PodRef, &str)| {
        let is_awaited = holds.is_preemptor(&by.key)
            && (holds.of(&by.key)).is_some_and(|hold| hold.node == *node);
        let victim = cluster.cache.same_pod(&eviction.pod);
        !is_awaited || victim.is_some_and(|it| !it.is_inactive && !cluster.is_idle(&it.key))
    };
    for (_, by, node) in reclaims().filter(is_needless) {
        let is_planned = |it: &&Eviction| match &it.cause {
            EvictionCause::Preempted(other, there) | EvictionCause::IdleReclaimed(other, there) => {
                other == by && there == node
            }
            _ => false,
        };
        (cluster.evictions.unanswered().filter(is_planned)).for_each(Eviction::cancel);
    }
}

/// The eviction of an idle pod, with the pod that it is for and their node.
fn reclaim(eviction: &Eviction) -> Option<(&Eviction, &PodRef, &str)> {
    match &eviction.cause {
        EvictionCause::IdleReclaimed(by, node) => Some((eviction, by, node)),
        _ => None,
    }
}

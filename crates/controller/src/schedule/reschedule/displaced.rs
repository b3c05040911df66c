//! Pods that are bound to a node on which they have no GPUs that they can use.
//!
//! The scheduler may have bound such a pod just as its allocation was taken back, or its GPU may have
//! refused a change. Its claims are allocated anew, which is enough if its node has room.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use aliquot_api::Grant;

use super::replacement::place_replacement;
use crate::cache::{BoundBy, CachedPod};
use crate::cluster::Cluster;
use crate::ledger::NodeLedger;
use crate::model::{Claim, EvictionCause, Pod, PodRef};
use crate::schedule::phase::Phase;
use crate::schedule::queue::Queue;
use crate::schedule::trial::Trial;
use crate::snapshot::Snapshot;

/// How long a pod has to get other GPUs of its node. The node must first let go of the old grant.
const FIRST_WAIT: Duration = Duration::from_secs(5);

/// A scheduler may bind a replacement to the same node again, so each waits twice as long, up to this.
const LONGEST_WAIT: Duration = Duration::from_secs(30 * 60);

#[derive(Default)]
pub struct Displaced {
    /// The pods that are yet to get other GPUs, by UID.
    pods: BTreeMap<String, Displacement>,
    /// By a controller's UID: when one of its pods was last evicted, and how long that had waited.
    evictions: HashMap<String, (Instant, Duration)>,
}

struct Displacement {
    pod: PodRef,
    cause: EvictionCause,
    since: Instant,
}

impl Displaced {
    pub fn contains(&self, pod: &Pod) -> bool {
        self.pods.contains_key(&pod.uid)
    }

    fn add(&mut self, pod: &Pod, cause: EvictionCause, since: Instant) {
        if pod.node.is_some() {
            let (entry, pod) = (self.pods.entry(pod.uid.clone()), pod.reference());
            entry.or_insert(Displacement { pod, cause, since });
        }
    }

    /// Notes a bound pod that lacks its GPUs, unless it may have been created on its node.
    /// Takes back the allocations that it has on other nodes, and returns whether it has any.
    pub fn review_pod(&mut self, pod: &CachedPod, cluster: &mut Cluster) -> bool {
        let Some(node) = pod.node.as_ref().filter(|_| lacks_gpus(pod, cluster)) else {
            return false;
        };
        let (cache, mut elsewhere) = (&cluster.cache, cluster.cache.own_claims(pod));
        elsewhere.retain(|claim| cache.allocation(claim).is_some_and(|it| it.node != *node));
        if pod.bound_by == BoundBy::Scheduler || !elsewhere.is_empty() {
            self.add(pod, EvictionCause::NoAllocation, cluster.now);
        }
        for claim in &elsewhere {
            cluster.deallocate(claim);
        }
        !elsewhere.is_empty()
    }

    /// Takes back the allocations that the node's plugin has refused, and notes their pods.
    pub fn review_node(&mut self, node: &str, cluster: &mut Cluster) {
        let (cache, ledgers, now) = (&cluster.cache, &mut cluster.ledgers, cluster.now);
        for (key, allocation) in cache.allocations_on(node) {
            let ledger = ledgers.of(node);
            if !ledger.has_refused(&allocation.id) || ledgers.claims.is_writing(key) {
                continue;
            }
            let cause = cause_of_refusal(&allocation.grant(), ledger);
            (cache.consumers(key)).for_each(|pod| self.add(pod, cause.clone(), now));
            // The node lets go of a grant that it had prepared, before a reboot, only with its pods.
            let is_prepared = ledger.has_prepared(&allocation.id);
            if let Some(claim) = cache.claim(key).filter(|_| !is_prepared) {
                ledgers.claims.revoke(key, claim, &mut cluster.work);
            }
        }
    }

    /// Evicts the pods that have waited in vain, as far as there is room for all their replacements.
    pub fn tick(&mut self, queue: &Queue, cluster: &mut Cluster, snapshot: &mut Snapshot) {
        let (now, cache, mut evictions) = (cluster.now, &cluster.cache, Vec::new());
        let find = |it: &Displacement| cache.same_pod(&it.pod);
        (self.pods).retain(|_, it| find(it).is_some_and(|pod| lacks_gpus(pod, cluster)));
        let mut pods = Vec::from_iter(self.pods.values().filter_map(|it| Some((find(it)?, it))));
        // A pod that its disruption budget keeps must not take the room from one that could go.
        pods.sort_by_key(|(pod, _)| cluster.evictions.is_refused(&pod.key, &pod.uid));
        let mut trial = Trial::new(i32::MIN, cluster, snapshot);
        for (pod, displaced) in pods {
            // Nothing would replace a pod that has no controller.
            let Some(owner) = &pod.owner else { continue };
            let last = self.evictions.get(owner).copied();
            let replaces = last.filter(|(at, _)| *at <= pod.arrived);
            let wait = replaces.map_or(FIRST_WAIT, |(_, it)| (it * 2).min(LONGEST_WAIT));
            if displaced.since + wait <= now && eviction_helps(pod, queue, &mut trial) {
                evictions.push((pod.reference(), displaced.cause.clone()));
                if last.is_none() || replaces.is_some() {
                    self.evictions.insert(owner.clone(), (now, wait));
                }
            }
        }
        drop(trial);
        let kept_for = LONGEST_WAIT * 2;
        self.evictions.retain(|_, (at, _)| now < *at + kept_for);
        for (pod, cause) in evictions {
            cluster.evict(pod, cause);
        }
    }
}

fn cause_of_refusal(grant: &Grant, ledger: &NodeLedger) -> EvictionCause {
    let mut fixed = ledger.inventory().filter(|gpu| gpu.no_interval.is_some());
    let asking = (grant.requests.iter()).filter(|it| it.sharing.sets_interval());
    match fixed.any(|gpu| asking.clone().any(|it| it.gpus.contains_key(&gpu.uuid))) {
        true => EvictionCause::IntervalRefused,
        false => EvictionCause::MigRefused,
    }
}

fn lacks_gpus(pod: &Pod, cluster: &Cluster) -> bool {
    let is_lacking = |claim: &Claim| match claim.allocation() {
        Some(_) => is_of_no_use(claim, pod, cluster),
        None => cluster.cache.classes.covers(claim),
    };
    !pod.is_inactive && (cluster.cache.claims_of(pod)).any(|(_, claim)| is_lacking(claim))
}

fn is_of_no_use(claim: &Claim, pod: &Pod, cluster: &Cluster) -> bool {
    claim.allocation().is_some_and(|it| {
        pod.node.as_ref() != Some(&it.node) || cluster.ledgers.of(&it.node).has_refused(&it.id)
    })
}

/// Whether the pod's replacement could start, and the pod itself is not about to.
fn eviction_helps<'a>(pod: &'a CachedPod, queue: &Queue, trial: &mut Trial<'a>) -> bool {
    let (cluster, phase) = (trial.cluster, queue.get(&pod.key).map(|it| it.phase()));
    let could_move = !pod.info.is_immovable && pod.bound_by != BoundBy::Creator;
    let node = pod.node.as_ref();
    match phase {
        _ if node.is_some_and(|it| cluster.nodes.is_awaited(it)) => false,
        Some(Phase::Preempting(_)) => false,
        // Only its node or another pod can give such an allocation up.
        _ if (cluster.cache.claims_of(pod)).any(|(_, it)| is_of_no_use(it, pod, cluster)) => true,
        Some(Phase::Unschedulable(waiting)) if could_move => {
            place_replacement(trial, pod, waiting.requests.pod.clone(), None)
        }
        _ => false,
    }
}

//! Takes GPUs back from pods that their scheduler does not bind.
//!
//! The scheduler clears an allocation only if some other node would take the pod, so a pod that can
//! run nowhere would hold its GPUs for ever. But the scheduler does not look at a claim again once it
//! has begun to bind, so GPUs are taken back only on its word, or after longer than it would wait.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::backoff::Backoff;
use super::phase::{Binding, Phase};
use super::queue::Queue;
use crate::cache::{Cache, CachedPod};
use crate::cluster::Cluster;
use crate::model::{Attempt, ClaimState, Key, Pod, Termination};

/// How long a scheduler that has just refused a pod gets to try it again.
const AFTER_REFUSAL: Duration = Duration::from_secs(5);

/// The same, if the refusal may be out of date. It outlasts the API server's wait for a slow webhook.
const AFTER_DOUBTFUL_REFUSAL: Duration = Duration::from_secs(45);

/// By default kube-scheduler waits at most 15 minutes in Permit, and 10 in PreBind.
const AFTER_SILENCE: Duration = Duration::from_secs(30 * 60);

/// A refusal that came this shortly before the allocation still describes the cluster.
const SAME_MOMENT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct BindingTimeouts {
    /// When the scheduler last bound one of our pods, and when the newest that it has bound arrived.
    progress: Option<(Instant, Instant)>,
}

impl BindingTimeouts {
    pub fn note_bound(&mut self, pod: &CachedPod, now: Instant) {
        let newest = (self.progress).map_or(pod.arrived, |(_, it)| it.max(pod.arrived));
        self.progress = Some((now, newest));
    }

    pub fn expire(&self, queue: &mut Queue, cluster: &mut Cluster) {
        let (now, cache) = (cluster.now, &cluster.cache);
        let mut overdue = BTreeMap::new();
        for (key, queued) in queue.others_mut() {
            if let Some((binding, backoff)) = queued.binding_mut()
                && let Some(pod) = cache.pod(key).filter(|pod| pod.node.is_none())
            {
                let is_provisioning = cache.is_provisioning(pod);
                if (binding.was_provisioning && !is_provisioning) || awaits_victims(pod, cache) {
                    binding.since = now;
                }
                binding.was_provisioning = is_provisioning;
                let due = timeout(pod, binding, backoff, cache).map(|it| binding.since + it);
                if due.is_some_and(|due| due <= now && self.has_been_reached(due, now)) {
                    overdue.insert(&pod.uid, pod);
                }
            }
        }

        let is_overdue = |pod: &&CachedPod| overdue.contains_key(&pod.uid);
        let claims = overdue.values().flat_map(|pod| cache.claims_of(pod));
        let abandoned =
            claims.filter(|(_, it)| it.reserved_for.iter().all(|uid| overdue.contains_key(uid)));
        for claim in BTreeSet::from_iter(abandoned.map(|(key, _)| key)) {
            // The scheduler may be binding another pod that shares the claim. It reserves the claim
            // for that pod only after it has waited for everything else.
            let is_awaited = |pod| !is_overdue(&pod) && is_binding(&pod.key, queue);
            if !cache.consumers(claim).any(is_awaited)
                && (cluster.ledgers.claims).deallocate(claim, cache, &mut cluster.work)
            {
                for pod in cache.consumers(claim).filter(is_overdue) {
                    queue.entry(&pod.key).backoff.add_everywhere(now);
                }
            }
        }
    }

    /// Whether the scheduler has had time to reach a pod that was due then. One that it tried too early
    /// goes to the back of its queue, behind every pod that had arrived by then.
    fn has_been_reached(&self, due: Instant, now: Instant) -> bool {
        (self.progress).is_none_or(|(at, newest)| newest > due || at + AFTER_REFUSAL <= now)
    }
}

pub fn is_binding(pod: &Key, queue: &Queue) -> bool {
    (queue.get(pod)).is_some_and(|it| matches!(it.phase(), Phase::Binding(_)))
}

/// How long the pod keeps its GPUs unbound. `None` leaves it to the scheduler's own timeout.
fn timeout(
    pod: &CachedPod,
    binding: &Binding,
    backoff: &Backoff,
    cache: &Cache,
) -> Option<Duration> {
    let is_current = pod.attempted + SAME_MOMENT >= binding.since || backoff.was_rejected();
    // Aliquot's claims are all allocated, so a pending one is another driver's.
    let mut claims = cache.claims_of(pod);
    let mut has_pending = || claims.any(|(_, it)| matches!(it.state, ClaimState::Pending(_)));
    match (pod.attempt, binding.was_provisioning) {
        // Any other scheduler may have been removed since.
        (Attempt::TooEarly | Attempt::Untried, true) if pod.scheduler.is_none() => None,
        (Attempt::Unschedulable, false) if is_current => Some(AFTER_REFUSAL),
        (Attempt::Unschedulable | Attempt::Failed, false) => Some(AFTER_DOUBTFUL_REFUSAL),
        (Attempt::TooEarly, false) if has_pending() => Some(AFTER_DOUBTFUL_REFUSAL),
        _ => Some(AFTER_SILENCE),
    }
}

/// Whether the scheduler has preempted for the pod, and waits for a victim to go. A nomination
/// alone does not say so: it may be ours, and Kubernetes 1.34 never clears one.
fn awaits_victims(pod: &Pod, cache: &Cache) -> bool {
    let nominated = (pod.nominated.iter()).filter(|_| pod.attempt == Attempt::Unschedulable);
    let mut others = nominated.flat_map(|node| cache.pods_by_node.on(node));
    others.any(|(_, other)| {
        let termination = other.info.termination(cache.time_of_day);
        other.info.is_victim
            && termination.is_some_and(|it| it != Termination::Overdue)
            && other.info.priority < pod.priority
    })
}

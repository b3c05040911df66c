//! Pods that have all their GPUs, and that the scheduler has yet to bind.
//!
//! The scheduler clears an allocation only if some other node would take the pod, so a pod that can
//! run nowhere would hold its GPUs for ever. But the scheduler does not look at a claim again once it
//! has begun to bind, so GPUs are taken back only on its word, or after longer than it would wait.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::{Duration, Instant};

use super::{PodEntry, State, claim_keys};
use crate::objects::{Allocation, Attempt, Claim, ClaimState, Key, Pod};

/// How long a scheduler that has just refused a pod gets to think again.
const AFTER_REFUSAL: Duration = Duration::from_secs(5);

/// For a refusal that may be out of date. It outlasts the API server's wait for a slow webhook.
const AFTER_DOUBTFUL_REFUSAL: Duration = Duration::from_secs(45);

/// By default kube-scheduler waits at most 15 minutes in Permit, and 10 in PreBind.
const AFTER_SILENCE: Duration = Duration::from_secs(30 * 60);

/// A refusal that came this shortly before the allocation was of the same cluster.
const SAME_MOMENT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Unbound {
    pods: HashMap<Key, Wait>,
    /// When the scheduler last bound one of them, and when the newest that it has bound arrived.
    progress: Option<(Instant, Instant)>,
}

#[derive(Clone, Copy)]
pub struct Wait {
    arrived: Instant,
    /// When the pod got its GPUs, or the last other thing that the scheduler waited for.
    since: Instant,
    was_provisioning: bool,
}

impl Wait {
    pub fn new(arrived: Instant, now: Instant) -> Self {
        Self {
            arrived,
            since: now,
            was_provisioning: false,
        }
    }
}

impl Unbound {
    pub fn insert(&mut self, pod: Key, wait: Wait) {
        self.pods.insert(pod, wait);
    }

    pub fn remove(&mut self, pod: &Key) -> Option<Wait> {
        self.pods.remove(pod)
    }

    pub fn bound(&mut self, pod: &Key, now: Instant) {
        if let Some(Wait { arrived, .. }) = self.pods.remove(pod) {
            let newest = self
                .progress
                .map_or(arrived, |(_, newest)| newest.max(arrived));
            self.progress = Some((now, newest));
        }
    }

    /// A pod that the scheduler tried too early goes to the back of its queue, behind every pod that
    /// had arrived by then, however much later those get their own GPUs.
    fn has_had_its_turn(&self, due: Instant, now: Instant) -> bool {
        self.progress
            .is_none_or(|(at, newest)| newest > due || at + AFTER_REFUSAL <= now)
    }
}

impl State {
    pub(super) fn give_up_on_unbound(&mut self, now: Instant) {
        let mut waits = std::mem::take(&mut self.unbound.pods);
        let mut overdue = HashSet::new();
        for (key, wait) in &mut waits {
            let pod = &self.pods[key].pod;
            let is_provisioning = self.is_provisioning(key);
            if (wait.was_provisioning && !is_provisioning) || self.is_room_on_its_way(pod) {
                wait.since = now;
            }
            wait.was_provisioning = is_provisioning;
            let due = self.patience(key, wait).map(|length| wait.since + length);
            if due.is_some_and(|due| due <= now && self.unbound.has_had_its_turn(due, now)) {
                overdue.insert(key.clone());
            }
        }
        self.unbound.pods = waits;

        let uids: HashSet<_> = overdue.iter().map(|key| &self.pods[key].pod.uid).collect();
        let mut claims = BTreeSet::new();
        for key in &overdue {
            claims.extend(claim_keys(key, &self.pods[key].pod));
        }
        // The scheduler may be binding another pod that shares the claim. It reserves the claim for
        // that pod only after it has waited for everything else.
        let is_awaited = |pod: &Key| self.unbound.pods.contains_key(pod) && !overdue.contains(pod);
        claims.retain(|claim| !self.consumers[claim].iter().any(is_awaited));
        let is_abandoned = |claim: &Claim| claim.reserved_for.iter().all(|uid| uids.contains(uid));
        claims.retain(|claim| self.claims.get(claim).is_some_and(is_abandoned));
        claims.retain(|claim| self.deallocate(claim));
        for key in claims.iter().flat_map(|claim| &self.consumers[claim]) {
            if let Some(entry) = self.pods.get_mut(key).filter(|_| overdue.contains(key)) {
                entry.refusals.add_everywhere(now);
            }
        }
    }

    /// When a binding fails, the scheduler removes the pod's reservation and leaves the allocation.
    /// A claim that several pods name is left to their deadlines, since another may be being bound.
    pub(super) fn take_back_unreserved(&mut self, node: &str) {
        let is_here = |pod: &Key| self.pods[pod].pod.node.as_deref() == Some(node);
        let is_abandoned = |key: &&Key| {
            let pods = || self.consumers.get(key).into_iter().flatten();
            (self.claims.get(key)).is_some_and(|claim| claim.reserved_for.is_empty())
                && pods().count() <= 1
                && !pods().any(is_here)
        };
        let abandoned = self.fleet.sites[node].claims.iter().filter(is_abandoned);
        for claim in abandoned.cloned().collect::<Vec<_>>() {
            self.deallocate(&claim);
        }
    }

    /// Whether the scheduler waits for one of the pod's volumes to be made where its GPUs are.
    pub(super) fn is_provisioning(&self, key: &Key) -> bool {
        let pod = &self.pods[key].pod;
        let is_there = |held: &Allocation| self.storage.is_provisioning(key, pod, &held.node);
        self.with_volumes.contains(key)
            && self.any_claim(key, |claim| claim.allocation().is_some_and(is_there))
    }

    /// How long the pod keeps its GPUs unbound. `None` leaves it to the scheduler's own timeout.
    fn patience(&self, key: &Key, wait: &Wait) -> Option<Duration> {
        let PodEntry {
            pod,
            attempted,
            refusals,
            ..
        } = &*self.pods[key];
        let is_current = *attempted + SAME_MOMENT >= wait.since || !refusals.is_empty();
        let is_pending = |claim: &Claim| matches!(claim.state, ClaimState::Pending(_));
        match (pod.attempt, wait.was_provisioning) {
            // Any other scheduler may have been removed since.
            (Attempt::TooEarly | Attempt::Untried, true) if pod.scheduler.is_none() => None,
            (Attempt::Unschedulable, false) if is_current => Some(AFTER_REFUSAL),
            (Attempt::Unschedulable | Attempt::Failed, false) => Some(AFTER_DOUBTFUL_REFUSAL),
            // Aliquot's claims are all allocated, so a pending one is another driver's.
            (Attempt::TooEarly, false) if self.any_claim(key, is_pending) => {
                Some(AFTER_DOUBTFUL_REFUSAL)
            }
            _ => Some(AFTER_SILENCE),
        }
    }

    /// Whether the scheduler has preempted for the pod, and waits for a victim to go. A nomination
    /// alone does not say so: it may be ours, and Kubernetes 1.34 never clears one.
    fn is_room_on_its_way(&self, pod: &Pod) -> bool {
        let nominated = (pod.nominated.iter()).filter(|_| pod.attempt == Attempt::Unschedulable);
        let mut others = nominated.flat_map(|node| self.around.residents.on(node));
        others.any(|(_, other)| {
            other.profile.is_victim
                && self.preemption.departures.is_ending(&other.profile)
                && other.profile.priority < pod.priority
        })
    }
}

//! Pods that have all their GPUs, and that the scheduler has yet to bind.
//!
//! The scheduler clears an allocation only if some other node would take the pod. Without a timeout,
//! a pod that can run nowhere would hold its GPUs for ever.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::{PodEntry, State, claim_keys};
use crate::objects::{Key, Pod};

/// How long a scheduler that is keeping up gets to bind a pod.
const BIND_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Unbound {
    pods: HashMap<Key, Times>,
    /// When the scheduler last bound one of them, and when the newest that it has bound arrived.
    progress: Option<(Instant, Instant)>,
}

struct Times {
    arrived: Instant,
    allocated: Instant,
}

impl Unbound {
    pub fn insert(&mut self, pod: Key, arrived: Instant, allocated: Instant) {
        self.pods.insert(pod, Times { arrived, allocated });
    }

    /// Returns when the pod got its GPUs.
    pub fn remove(&mut self, pod: &Key) -> Option<Instant> {
        self.pods.remove(pod).map(|times| times.allocated)
    }

    pub fn bound(&mut self, pod: &Key, now: Instant) {
        if let Some(Times { arrived, .. }) = self.pods.remove(pod) {
            let newest = self
                .progress
                .map_or(arrived, |(_, newest)| newest.max(arrived));
            self.progress = Some((now, newest));
        }
    }

    fn overdue(&self, now: Instant) -> impl Iterator<Item = &Key> {
        // A pod that the scheduler tried too early goes to the back of its queue, behind every pod
        // that had arrived by then, however much later those get their own GPUs.
        let had_its_turn = move |due: Instant| {
            self.progress
                .is_none_or(|(at, newest)| newest > due || at + BIND_TIMEOUT <= now)
        };
        self.pods.iter().filter_map(move |(pod, times)| {
            let due = times.allocated + BIND_TIMEOUT;
            (due <= now && had_its_turn(due)).then_some(pod)
        })
    }
}

impl State {
    pub(super) fn give_up_on_unbound(&mut self, now: Instant) {
        let overdue = self
            .unbound
            .overdue(now)
            .filter(|key| self.pods[key].pod.unschedulable);
        for key in overdue.cloned().collect::<Vec<_>>() {
            let PodEntry { pod, arrived, .. } = &*self.pods[&key];
            if self.is_room_on_its_way(pod) {
                self.unbound.insert(key, *arrived, now);
                continue;
            }
            for claim in claim_keys(&key, pod) {
                if self.deallocate(&claim)
                    && let Some(entry) = self.pods.get_mut(&key)
                {
                    entry.refusals.add_everywhere(now);
                }
            }
        }
    }

    /// Whether the scheduler has preempted for the pod, and waits for a victim to go. A nomination
    /// alone does not say so: it may be ours, and Kubernetes 1.34 never clears one.
    fn is_room_on_its_way(&self, pod: &Pod) -> bool {
        let mut others = (pod.nominated.iter()).flat_map(|node| self.around.residents.on(node));
        others.any(|(_, other)| {
            other.profile.is_victim
                && other.profile.terminating
                && other.profile.priority < pod.priority
        })
    }
}

//! Pods that have all their GPUs, and that the scheduler has yet to bind.
//!
//! The scheduler clears an allocation only if some other node would take the pod. Without a timeout,
//! a pod that can run nowhere would hold its GPUs for ever.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::{State, claim_keys};
use crate::objects::Key;

/// How long a scheduler that is keeping up gets to bind a pod.
const BIND_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Unbound {
    since: HashMap<Key, Instant>,
    /// When the scheduler last bound one of them, and since when the latest that it bound had waited.
    progress: Option<(Instant, Instant)>,
}

impl Unbound {
    pub fn insert(&mut self, pod: Key, since: Instant) {
        self.since.insert(pod, since);
    }

    pub fn remove(&mut self, pod: &Key) -> Option<Instant> {
        self.since.remove(pod)
    }

    pub fn bound(&mut self, pod: &Key, now: Instant) {
        if let Some(since) = self.remove(pod) {
            let latest = self.progress.map_or(since, |(_, latest)| latest.max(since));
            self.progress = Some((now, latest));
        }
    }

    fn overdue(&self, now: Instant) -> impl Iterator<Item = &Key> {
        // A scheduler that is still binding pods from before this one has yet to get to it.
        let had_its_turn = move |since: Instant| {
            self.progress.is_none_or(|(at, latest)| {
                latest > since + BIND_TIMEOUT || at + BIND_TIMEOUT <= now
            })
        };
        let overdue = move |since: Instant| since + BIND_TIMEOUT <= now && had_its_turn(since);
        self.since
            .iter()
            .filter(move |(_, since)| overdue(**since))
            .map(|(pod, _)| pod)
    }
}

impl State {
    pub(super) fn give_up_on_unbound(&mut self, now: Instant) {
        let overdue = self
            .unbound
            .overdue(now)
            .filter(|key| self.pods[key].pod.unschedulable);
        for key in overdue.cloned().collect::<Vec<_>>() {
            for claim in claim_keys(&key, &self.pods[&key].pod) {
                if self.deallocate(&claim)
                    && let Some(entry) = self.pods.get_mut(&key)
                {
                    entry.refusals.add_everywhere(now);
                }
            }
        }
    }
}

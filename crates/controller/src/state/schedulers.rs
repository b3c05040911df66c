//! Pods whose `schedulerName` may name a scheduler that nobody runs.
//!
//! Kubernetes keeps no list of schedulers. One is known to run only from what it says of its pods.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::State;
use crate::objects::{Attempt, Key, Pod};

/// How long a scheduler gets to answer for a pod, or for any other of its pods.
const ANSWER_WITHIN: Duration = Duration::from_secs(45);

/// A scheduler might say nothing until a pod's claims are allocated. All pods get their next chance
/// together, so that they cannot hand a GPU from one to the next.
const RETRY_EVERY: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Schedulers {
    /// When each last refused or bound a pod.
    answered: HashMap<Box<str>, Instant>,
    /// The pods that their scheduler has yet to try, unless that is the default one.
    untried: HashMap<Key, Untried>,
    retried: Option<Instant>,
}

struct Untried {
    since: Instant,
    is_given_up: bool,
}

impl Schedulers {
    /// Takes in a change to a pod that has claims. `old` is `None` for a new pod.
    pub fn observe(&mut self, key: &Key, old: Option<&Pod>, pod: &Pod, now: Instant) {
        let Some(name) = &pod.scheduler else { return };
        if old.is_some_and(|old| old.attempt != pod.attempt) {
            self.answered.insert(name.clone(), now);
        }
        // From Kubernetes 1.35, a scheduler nominates the node before a binding that may be slow.
        if pod.attempt == Attempt::Untried && pod.nominated.is_none() && !pod.dormant {
            self.untried.entry(key.clone()).or_insert(Untried {
                since: now,
                is_given_up: false,
            });
        } else {
            self.forget(key);
        }
    }

    pub fn forget(&mut self, pod: &Key) {
        self.untried.remove(pod);
    }

    /// Whether the pod may yet turn out to have no scheduler.
    pub fn is_in_doubt(&self, pod: &Key) -> bool {
        self.untried.contains_key(pod)
    }

    pub fn has_given_up_on(&self, pod: &Key) -> bool {
        self.untried.get(pod).is_some_and(|pod| pod.is_given_up)
    }
}

impl State {
    pub(super) fn give_up_on_schedulers(&mut self, now: Instant) {
        let retried = self.schedulers.retried.get_or_insert(now);
        let retries = *retried + RETRY_EVERY <= now;
        if retries {
            *retried = now;
        }
        let mut untried = std::mem::take(&mut self.schedulers.untried);
        for (key, pod) in &mut untried {
            if (retries && pod.is_given_up) || self.is_provisioning(key) {
                pod.since = now;
            }
            let name = self.pods[key].pod.scheduler.as_ref();
            let answered = name.and_then(|name| self.schedulers.answered.get(name));
            let is_given_up =
                pod.since + ANSWER_WITHIN <= now && answered.is_none_or(|at| *at < pod.since);
            if std::mem::replace(&mut pod.is_given_up, is_given_up) != is_given_up {
                self.stale_pods.insert(key.clone());
            }
        }
        self.schedulers.untried = untried;
    }

    pub(super) fn wait_for_scheduler(&mut self, key: &Key) {
        let name = self.pods[key].pod.scheduler.as_deref().unwrap_or_default();
        let message = format!(
            "no scheduler named {name} has tried the pod, so it holds no GPUs; \
             start that scheduler, or create the pod without spec.schedulerName"
        );
        self.report_waiting(key, "NoScheduler", message);
        self.take_back_own_claims(key);
    }
}

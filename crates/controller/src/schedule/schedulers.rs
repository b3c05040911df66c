//! Pods whose `schedulerName` may name a scheduler that nobody runs.
//!
//! Kubernetes keeps no list of schedulers. One is known to run only from what it says of its pods.

use std::collections::HashMap;
use std::mem::replace;
use std::time::{Duration, Instant};

use crate::cluster::Cluster;
use crate::model::{Attempt, Interval, Key, Pod};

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
    retries: Interval,
}

#[derive(derive_new::new)]
struct Untried {
    since: Instant,
    #[new(default)]
    is_given_up: bool,
}

impl Schedulers {
    /// Looks at a change to a pod that has claims. `old` is `None` for a new pod.
    pub fn observe(&mut self, old: Option<&Pod>, pod: &Pod, cluster: &mut Cluster) {
        let Some(name) = &pod.scheduler else { return };
        if old.is_some_and(|old| old.attempt != pod.attempt) {
            self.answered.insert(name.clone(), cluster.now);
        }
        // From Kubernetes 1.35, a scheduler nominates the node before a binding that may be slow.
        let is_untried =
            pod.attempt == Attempt::Untried && pod.nominated.is_none() && !pod.is_inactive;
        if is_untried != self.is_in_doubt(&pod.key) {
            cluster.work.requeue([&pod.key]);
            self.forget(&pod.key);
            let untried = is_untried.then(|| (pod.key.clone(), Untried::new(cluster.now)));
            self.untried.extend(untried);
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

    pub fn tick(&mut self, cluster: &mut Cluster) {
        let (now, cache, work) = (cluster.now, &cluster.cache, &mut cluster.work);
        let retries = self.retries.restart(RETRY_EVERY, now);
        for (key, untried) in &mut self.untried {
            let Some(pod) = cache.pod(key) else { continue };
            if (retries && untried.is_given_up) || cache.is_provisioning(pod) {
                untried.since = now;
            }
            let answered = pod.scheduler.as_ref().and_then(|it| self.answered.get(it));
            let is_given_up = untried.since + ANSWER_WITHIN <= now
                && answered.is_none_or(|at| *at < untried.since);
            if replace(&mut untried.is_given_up, is_given_up) != is_given_up {
                work.requeue([key]);
            }
        }
    }
}

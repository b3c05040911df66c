//! The one path for every eviction. It goes through the API server, which honours disruption budgets.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tracing::info;

use crate::cache::Cache;
use crate::model::{
    DisruptionBudget, Event, Evicted, Eviction, EvictionCause, Failure, Key, PodOnNode, PodRef,
    Write,
};
use crate::work::Work;

/// How soon a pod is asked again, which is as often as `kubectl drain` tries.
const RETRY_DELAY: Duration = Duration::from_secs(5);

/// How long an answer is believed. A yes lasts until the watch has surely caught up, and a no for as
/// long as preemption looks for other victims.
const ANSWER_LIFETIME: Duration = Duration::from_secs(30);

/// How often a preemption's call that gets no answer is repeated. Giving up on one victim would waste
/// the others. The other causes may pass meanwhile, so their callers decide again.
const MAX_RETRIES: u32 = 9;

#[derive(Default)]
pub struct Evictions {
    requests: BTreeMap<Key, Request>,
}

struct Request {
    eviction: Eviction,
    failures: u32,
    /// `None` while the call is under way.
    answered: Option<Instant>,
    /// The last answer was no.
    is_refused: bool,
    /// The pod has been told that its budget holds an upgrade up.
    is_warned: bool,
}

/// The disruption budgets over one pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protection<'a> {
    None,
    /// A budget that lets this many more of its pods go.
    Budget(&'a Key, usize),
    /// The API server refuses to evict a pod that has two budgets.
    Several,
}

impl Protection<'_> {
    pub fn is_total(self) -> bool {
        matches!(self, Self::Budget(_, 0) | Self::Several)
    }
}

impl Evictions {
    /// Asks for the pod's eviction, unless that was done a moment ago. Returns whether it asked.
    pub fn evict(
        &mut self,
        pod: PodRef,
        cause: EvictionCause,
        now: Instant,
        work: &mut Work,
    ) -> bool {
        let last = self.request(&pod.key, &pod.uid);
        if last.is_some_and(|it| it.answered.is_none_or(|at| now < at + RETRY_DELAY)) {
            return false;
        }
        info!(pod = %pod.key, ?cause, "evicting");
        let eviction = Eviction::new(pod, cause);
        let request = Request {
            eviction: eviction.clone(),
            failures: 0,
            answered: None,
            is_refused: last.is_some_and(|it| it.is_refused),
            is_warned: last.is_some_and(|it| it.is_warned),
        };
        self.requests.insert(eviction.pod.key.clone(), request);
        work.writes.push(Write::Evict(eviction));
        true
    }

    /// The evictions that have no final answer yet, and so may still be cancelled.
    pub fn unanswered(&self) -> impl Iterator<Item = &Eviction> {
        let requests = self.requests.values().filter(|it| it.answered.is_none());
        requests.map(|it| &it.eviction)
    }

    /// Returns whether the pod is leaving, or `None` if there is no final answer yet.
    pub fn answered(
        &mut self,
        eviction: &Eviction,
        result: Result<Evicted, Failure>,
        now: Instant,
        work: &mut Work,
    ) -> Option<bool> {
        let Eviction { pod, cause, .. } = eviction;
        let request = self.requests.get_mut(&pod.key);
        let is_leaving = matches!(result, Ok(Evicted::Yes) | Err(Failure::Conflict));
        match (request.filter(|it| it.eviction.pod == *pod), result) {
            (None, _) => {}
            (Some(_), Ok(Evicted::Cancelled)) => drop(self.requests.remove(&pod.key)),
            (Some(it), Err(Failure::Error(_)))
                if cause.makes_room() && it.failures < MAX_RETRIES =>
            {
                it.failures += 1;
                work.writes.push(Write::Evict(eviction.clone()));
                return None;
            }
            (Some(request), result) => {
                (request.answered, request.is_refused) = (Some(now), !is_leaving);
                if let (Ok(Evicted::Protected(why)), EvictionCause::DriverUpgrade) = (result, cause)
                    && !std::mem::replace(&mut request.is_warned, true)
                {
                    let message = format!(
                        "the node's NVIDIA driver cannot be replaced until this pod has gone. {why}"
                    );
                    work.record(Event::warning(pod.clone(), "DriverUpgradeBlocked", message));
                }
            }
        }
        Some(is_leaving)
    }

    /// Forgets old answers. Returns whether there were any.
    pub fn expire(&mut self, now: Instant) -> bool {
        let before = self.requests.len();
        (self.requests).retain(|_, it| it.answered.is_none_or(|at| now < at + ANSWER_LIFETIME));
        self.requests.len() < before
    }

    /// Only preemption checks the disruption budgets first, so only its calls count before an answer.
    pub fn is_leaving(&self, key: &Key, pod: &PodOnNode) -> bool {
        let counts = |it: &Request| {
            !it.is_refused && (it.eviction.cause.makes_room() || it.answered.is_some())
        };
        pod.info.is_terminating() || self.request(key, &pod.uid).is_some_and(counts)
    }

    pub fn is_refused(&self, key: &Key, uid: &str) -> bool {
        self.request(key, uid).is_some_and(|it| it.is_refused)
    }

    pub fn protection<'a>(&self, pod: &PodOnNode, cache: &'a Cache) -> Protection<'a> {
        let covers = |budget: &DisruptionBudget, pod: &PodOnNode| {
            (budget.pods.as_ref()).is_some_and(|pods| pods.matches(&pod.info.labels))
        };
        let namespace = &pod.info.namespace;
        let mut budgets =
            within(&cache.disruption_budgets, namespace).filter(|(_, it)| covers(it, pod));
        let Some((name, budget)) = budgets.next() else {
            return Protection::None;
        };
        if budgets.next().is_some() {
            return Protection::Several;
        }
        // The budget has been charged for a pod by the time that the pod is terminating.
        let uncharged = within(&self.requests, namespace).filter(|&(key, _)| {
            cache.pods_by_node.get(key).is_some_and(|(_, pod)| {
                !pod.info.is_terminating() && self.is_leaving(key, pod) && covers(budget, pod)
            })
        });
        Protection::Budget(name, budget.allowed.saturating_sub(uncharged.count()))
    }

    fn request(&self, key: &Key, uid: &str) -> Option<&Request> {
        self.requests
            .get(key)
            .filter(|it| it.eviction.pod.uid == uid)
    }
}

fn within<'a, T>(
    all: &'a BTreeMap<Key, T>,
    namespace: &str,
) -> impl Iterator<Item = (&'a Key, &'a T)> {
    let onwards = all.range(Key::new(namespace, "")..);
    onwards.take_while(move |(key, _)| *key.namespace == *namespace)
}

//! Which pods the API server would let go, and which it has been asked about.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::objects::{DisruptionBudget, Key, PodRef};
use crate::suit::{Resident, Residents};

/// How long an eviction's answer is believed: a yes until the watch has surely caught up, and a no
/// for as long as other victims are looked for instead.
const ANSWER_LIFETIME: Duration = Duration::from_secs(30);

/// Each is followed by a pause of a second.
const MAX_FAILURES: u32 = 10;

#[derive(Default)]
pub struct Protection {
    pub budgets: BTreeMap<Key, DisruptionBudget>,
    requests: BTreeMap<Key, Request>,
}

/// An eviction.
struct Request {
    uid: String,
    is_refused: bool,
    failures: u32,
    /// `None` until it is answered.
    expires: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cover<'a> {
    None,
    /// A budget that lets this many more of its pods go.
    Budget(&'a Key, usize),
    /// The API server refuses to evict a pod that has two budgets.
    Several,
}

impl Cover<'_> {
    pub fn is_total(self) -> bool {
        matches!(self, Self::Budget(_, 0) | Self::Several)
    }
}

impl Protection {
    pub fn asked(&mut self, pod: &PodRef) {
        let request = Request {
            uid: pod.uid.clone(),
            is_refused: false,
            failures: 0,
            expires: None,
        };
        self.requests.insert(pod.key.clone(), request);
    }

    /// Notes a call that failed without an answer. Returns whether to repeat it.
    pub fn asks_again(&mut self, pod: &PodRef) -> bool {
        let request = self.requests.get_mut(&pod.key).filter(|r| r.uid == pod.uid);
        request.is_some_and(|request| {
            request.failures += 1;
            request.failures < MAX_FAILURES
        })
    }

    pub fn answered(&mut self, pod: &PodRef, is_leaving: bool, now: Instant) {
        if let Some(request) = self.requests.get_mut(&pod.key).filter(|r| r.uid == pod.uid) {
            request.is_refused = !is_leaving;
            request.expires = Some(now + ANSWER_LIFETIME);
        }
    }

    /// Returns whether any answer has expired.
    pub fn expire(&mut self, now: Instant) -> bool {
        let before = self.requests.len();
        (self.requests).retain(|_, request| request.expires.is_none_or(|at| at > now));
        self.requests.len() < before
    }

    pub fn is_leaving(&self, key: &Key, pod: &Resident) -> bool {
        pod.profile.terminating || self.request(key, pod).is_some_and(|r| !r.is_refused)
    }

    pub fn is_refused(&self, key: &Key, pod: &Resident) -> bool {
        self.request(key, pod).is_some_and(|r| r.is_refused)
    }

    pub fn cover(&self, pod: &Resident, residents: &Residents) -> Cover<'_> {
        let covers = |budget: &DisruptionBudget, pod: &Resident| {
            (budget.pods.as_ref()).is_some_and(|pods| pods.matches(&pod.profile.labels))
        };
        let namespace = &pod.profile.namespace;
        let mut budgets = within(&self.budgets, namespace).filter(|(_, b)| covers(b, pod));
        let Some((name, budget)) = budgets.next() else {
            return Cover::None;
        };
        if budgets.next().is_some() {
            return Cover::Several;
        }
        // The budget has been charged for a pod by the time that it is terminating.
        let uncharged = within(&self.requests, namespace).filter(|&(key, _)| {
            residents.home(key).is_some_and(|(_, pod)| {
                !pod.profile.terminating && self.is_leaving(key, pod) && covers(budget, pod)
            })
        });
        Cover::Budget(name, budget.allowed.saturating_sub(uncharged.count()))
    }

    fn request(&self, key: &Key, pod: &Resident) -> Option<&Request> {
        self.requests.get(key).filter(|r| *r.uid == *pod.uid)
    }
}

fn within<'a, T>(all: &'a BTreeMap<Key, T>, of: &str) -> impl Iterator<Item = (&'a Key, &'a T)> {
    let onwards = all.range(Key::new(of, "")..);
    onwards.take_while(move |(key, _)| key.namespace == of)
}

//! How long the room of a pod that is ending is waited for.
//!
//! A pod's deadline follows from its own deletion time and grace period, and a releasing grant has
//! its deadline in the ledger. So every leader waits for the same time. All times here are in
//! seconds since the epoch.

use std::collections::BTreeSet;
use std::mem::{replace, take};

use aliquot_api::Grant;

use crate::objects::{Claim, DEFAULT_GRACE, Key, Pod};
use crate::state::{State, claim_keys};
use crate::suit::Profile;
use crate::watch::KINDS;

/// What a node gets, after a pod's grace period, to kill the pod and let go of its GPUs.
const MARGIN: i64 = 30;

/// The most of a grace period that is waited for, where evicting another pod is quicker. Without it,
/// any tenant could keep urgent pods waiting for as long as it liked.
const LONG_GRACE: i64 = 300;

#[derive(Default)]
pub struct Departures {
    now: i64,
    /// The nodes that may have a deadline still to come.
    pub nodes: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    Awaited,
    /// It is within its grace period, but that is a long one.
    Slow,
    /// It should have gone by now, so no plan counts on it.
    Overdue,
}

impl Departures {
    /// `None` unless the pod is terminating.
    pub fn of_pod(&self, pod: &Profile) -> Option<Departure> {
        let [slow, overdue] = deadlines(pod)?;
        Some(match self.now {
            now if now < slow => Departure::Awaited,
            now if now < overdue => Departure::Slow,
            _ => Departure::Overdue,
        })
    }

    /// Whether the pod is terminating, and can still be expected to go.
    pub fn is_ending(&self, pod: &Profile) -> bool {
        matches!(self.of_pod(pod), Some(Departure::Awaited | Departure::Slow))
    }

    /// For a grant that no pod has any more. One without a deadline is about to get it.
    pub fn is_overdue(&self, deadline: Option<i64>) -> bool {
        deadline.is_some_and(|deadline| deadline <= self.now)
    }

    /// The deadline of a grant whose last pod this leader has not seen go.
    pub fn default_deadline(&self) -> i64 {
        self.now + DEFAULT_GRACE + MARGIN
    }
}

pub fn has_long_grace(pod: &Profile) -> bool {
    pod.grace_seconds > LONG_GRACE
}

/// When a terminating pod turns slow, and when it turns overdue.
fn deadlines(pod: &Profile) -> Option<[i64; 2]> {
    let start = pod.terminating_since? + MARGIN;
    let graces = [pod.grace_seconds.min(LONG_GRACE), pod.grace_seconds];
    Some(graces.map(|grace| start.saturating_add(grace)))
}

impl State {
    /// Takes the time of day, and has plans made again on the nodes where a deadline has passed.
    pub fn tell_time(&mut self, now: i64) {
        let before = replace(&mut self.preemption.departures.now, now);
        if before == now || self.listed.len() < KINDS {
            return;
        }
        for node in take(&mut self.preemption.departures.nodes) {
            let mut all = self.review_grants(&node);
            let pods = self.around.residents.on(&node);
            all.extend(
                pods.filter_map(|(_, pod)| deadlines(&pod.profile))
                    .flatten(),
            );
            if all.iter().any(|at| before < *at && *at <= now) {
                self.preemption.changes += 1;
                self.wake_promised(self.fleet.id(&node).as_slice());
            }
            if all.iter().any(|at| now < *at) {
                self.preemption.departures.nodes.insert(node);
            }
        }
    }

    /// Looks at a change to a pod, before it is taken in. A pod that is deleted by force may run on
    /// for its grace period, so its grants inherit its deadline.
    pub(in crate::state) fn note_departure(&mut self, key: &Key, new: Option<&Pod>) {
        let departures = &mut self.preemption.departures;
        let ending = new.filter(|pod| pod.profile.terminating);
        (departures.nodes).extend(ending.and_then(|pod| pod.node.clone()));

        let Some(old) = self.pods.get(key).map(|entry| &entry.pod) else {
            return;
        };
        let stays = new.is_some_and(|new| new.uid == old.uid && !new.finished);
        let Some(node) = old.node.as_ref().filter(|_| !stays && !old.finished) else {
            return;
        };
        let Some(site) = self.fleet.sites.get_mut(node) else {
            return;
        };
        let since = old.profile.terminating_since.unwrap_or(departures.now);
        let end = since + old.profile.grace_seconds.min(LONG_GRACE);
        for claim in claim_keys(key, old)
            .iter()
            .filter_map(|key| self.claims.get(key))
        {
            (site.book).set_deadline(&claim.uid, Some(end.max(departures.now) + MARGIN));
        }
        departures.nodes.insert(node.clone());
    }

    /// The pods that keep `grant` in place. `None` if it stays whatever they do.
    pub(super) fn pods_keeping(
        &self,
        grant: &Grant,
        node: &str,
    ) -> Option<Vec<(&Key, &Pod, &Claim)>> {
        let key = Key::new(&grant.claim.namespace, &grant.claim.name);
        let claim = self.claims.get(&key).filter(|claim| {
            claim.uid == grant.claim.uid && claim.allocation().is_some_and(|a| a.node == node)
        });
        let claim = match claim {
            _ if grant.releasing => return Some(Vec::new()),
            _ if (self.busy.get(&key)).is_some_and(|write| write.is_some() || claim.is_some()) => {
                return None;
            }
            None => return Some(Vec::new()),
            // Kubernetes deallocates a claim only as its last pod goes.
            Some(claim) if claim.reserved_for.is_empty() => return None,
            Some(claim) => claim,
        };
        let consumers = self.consumers.get(&key).into_iter().flatten();
        let pods = consumers.filter_map(|key| Some((key, &self.pods.get(key)?.pod, claim)));
        let holds = |pod: &Pod| !pod.dormant || (pod.node.is_some() && !pod.finished);
        Some(pods.filter(|(_, pod, _)| holds(pod)).collect())
    }

    /// Whether a grant on `node` has lost its last pod, and is not overdue.
    pub(super) fn awaits_release(&self, node: &str) -> bool {
        let (departures, book) = (&self.preemption.departures, &self.fleet.sites[node].book);
        departures.nodes.contains(node)
            && book.grants().any(|grant| {
                self.is_abandoned(grant, node) && !departures.is_overdue(book.deadline(grant))
            })
    }

    fn is_abandoned(&self, grant: &Grant, node: &str) -> bool {
        self.pods_keeping(grant, node)
            .is_some_and(|all| all.is_empty())
    }

    /// Sees that the grants which have no pod have a deadline, and no others. Returns those.
    fn review_grants(&mut self, node: &str) -> Vec<i64> {
        let Some(site) = self.fleet.sites.get(node) else {
            return Vec::new();
        };
        let default = self.preemption.departures.default_deadline();
        let reviewed = Vec::from_iter(site.book.grants().map(|grant| {
            let deadline = site.book.deadline(grant).unwrap_or(default);
            let deadline = self.is_abandoned(grant, node).then_some(deadline);
            (grant.claim.uid.clone(), deadline)
        }));
        let book = &mut self.fleet.site(node).book;
        for (claim, deadline) in &reviewed {
            book.set_deadline(claim, *deadline);
        }
        Vec::from_iter(reviewed.into_iter().filter_map(|(_, deadline)| deadline))
    }
}

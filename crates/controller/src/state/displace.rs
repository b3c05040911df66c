//! Moves the pods that are bound to a node on which they have no GPUs that they can use.
//!
//! The scheduler may have bound such a pod just as its allocation was taken back, or its GPU may have
//! refused a change. Its claims are allocated anew, which serves it if its node has room.
//! Otherwise it is evicted once another node has, so that its controller makes one that can go there.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use aliquot_allocator::NodeId;
use aliquot_api::{Grant, Inventory};

use super::{PodEntry, State, claim_keys};
use crate::objects::{Claim, Key, Pod, PodRef};
use crate::suit::{Filter, Rules};
use crate::writes::{Eviction, Write};

/// How long a pod has to get other GPUs of its node. The node must first let go of the old grant.
const PATIENCE: Duration = Duration::from_secs(5);

/// A scheduler may bind a replacement to the same node again, so each waits twice as long, up to this.
const LONGEST_PATIENCE: Duration = Duration::from_secs(30 * 60);

/// The reason of a displaced pod's condition, from which a new leader knows it for one.
pub const WRONG_NODE: &str = "WrongNode";

/// From these reasons, a new leader knows that a pod which is bound by now once was not.
const OF_SCHEDULED_PODS: [&str; 3] = [WRONG_NODE, "NodeRejected", "NoScheduler"];

/// How a pod comes by its node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BoundBy {
    Scheduler,
    /// It was created with a `nodeName`, and so would its replacement be.
    Creator,
    /// It was bound before this leader began.
    Unknown,
}

impl BoundBy {
    /// For a pod that is seen for the first time, at its creation or in the first list.
    pub fn of(pod: &Pod, is_new: bool) -> Self {
        let reason = pod.verdict.as_ref().map(|verdict| &*verdict.reason);
        if pod.node.is_none() || reason.is_some_and(|reason| OF_SCHEDULED_PODS.contains(&reason)) {
            Self::Scheduler
        } else if is_new {
            Self::Creator
        } else {
            Self::Unknown
        }
    }
}

#[derive(Default)]
pub struct Displaced {
    /// The pods that are yet to get other GPUs, by UID.
    pods: HashMap<String, Displacement>,
    /// By a controller's UID: when one of its pods was last evicted, and how long that had waited.
    evictions: HashMap<String, (Instant, Duration)>,
}

impl Displaced {
    pub fn contains(&self, pod: &Pod) -> bool {
        self.pods.contains_key(&pod.uid)
    }
}

struct Displacement {
    pod: PodRef,
    cause: Cause,
    /// Set at the next tick.
    since: Option<Instant>,
}

#[derive(Clone, Copy)]
pub enum Cause {
    MigRefused,
    IntervalRefused,
    NoAllocation,
}

impl Cause {
    fn of_refusal(grant: &Grant, inventory: &Inventory) -> Self {
        let mut fixed = inventory
            .gpus
            .iter()
            .filter(|gpu| gpu.no_interval.is_some());
        let asking = grant
            .requests
            .iter()
            .filter(|it| it.sharing.sets_interval());
        match fixed.any(|gpu| asking.clone().any(|it| it.gpus.contains_key(&gpu.uuid))) {
            true => Self::IntervalRefused,
            false => Self::MigRefused,
        }
    }

    fn eviction(self, pod: PodRef) -> Eviction {
        let (reason, why) = match self {
            Self::MigRefused => ("MIGRefused", "its GPU refused a MIG change"),
            Self::IntervalRefused => ("IntervalRefused", "its GPU refused the time-slice interval"),
            Self::NoAllocation => ("Displaced", "its node has no GPUs for it"),
        };
        Eviction {
            pod,
            reason,
            message: format!("evicted, so that it can be placed elsewhere: {why}"),
        }
    }
}

impl State {
    pub(super) fn displace(&mut self, key: &Key, cause: Cause) {
        let pod = &self.pods[key].pod;
        if pod.node.is_some() {
            (self.displaced.pods.entry(pod.uid.clone())).or_insert_with(|| Displacement {
                pod: pod.reference(key),
                cause,
                since: None,
            });
        }
    }

    /// Notes a bound pod that lacks its GPUs, unless it may have been created on its node.
    /// Takes back what it has elsewhere, and returns whether it has any such thing.
    pub(super) fn review_binding(&mut self, key: &Key) -> bool {
        let entry = &self.pods[key];
        let Some(node) = entry.pod.node.as_ref().filter(|_| self.lacks_gpus(key)) else {
            return false;
        };
        let mut elsewhere = self.own_claims(key);
        elsewhere
            .retain(|claim| (self.claims[claim].allocation()).is_some_and(|it| it.node != *node));
        if entry.bound_by == BoundBy::Scheduler || !elsewhere.is_empty() {
            self.displace(key, Cause::NoAllocation);
        }
        elsewhere
            .iter()
            .for_each(|claim| _ = self.deallocate(claim));
        !elsewhere.is_empty()
    }

    pub(super) fn take_back_refused_grants(&mut self, node: &str) {
        let site = &self.fleet.sites[node];
        let Some(ledger) = site
            .book
            .stored()
            .filter(|it| !it.status.refused.is_empty())
        else {
            return;
        };
        let mut pods = Vec::new();
        for key in &site.claims {
            let Some((claim, held)) =
                (self.claims.get(key)).and_then(|it| Some((it, it.allocation()?)))
            else {
                continue;
            };
            if !ledger.status.refused.contains(&held.id) || self.busy.contains_key(key) {
                continue;
            }
            let cause = Cause::of_refusal(&held.grant(), &ledger.status.inventory);
            let consumers = self.consumers.get(key).into_iter().flatten();
            pods.extend(consumers.map(|pod| (pod.clone(), cause)));
            // The node lets go of a grant that it had prepared, before a reboot, only with its pods.
            if !ledger.status.prepared.contains(&held.id) {
                let (claim, version) = (key.clone(), claim.version);
                self.writes.push(Write::Deallocate { claim, version });
                self.busy.insert(key.clone(), None);
            }
        }
        for (pod, cause) in pods {
            self.displace(&pod, cause);
        }
    }

    /// The evictions of the pods that have waited in vain.
    pub(super) fn stranded(&mut self, now: Instant) -> Vec<Eviction> {
        let mut displaced = std::mem::take(&mut self.displaced.pods);
        displaced.retain(|uid, Displacement { pod, .. }| {
            (self.pods.get(&pod.key)).is_some_and(|entry| entry.pod.uid == *uid)
                && self.lacks_gpus(&pod.key)
        });
        let mut evictions = Vec::new();
        for Displacement { pod, cause, since } in displaced.values_mut() {
            let entry = &self.pods[&pod.key];
            // Nothing would replace a pod that has no controller.
            let Some(owner) = entry.pod.owner.clone() else {
                continue;
            };
            let last = self.displaced.evictions.get(&owner).copied();
            let replaces = last.filter(|(at, _)| *at <= entry.arrived);
            let patience = replaces.map_or(PATIENCE, |(_, it)| (it * 2).min(LONGEST_PATIENCE));
            if now >= *since.get_or_insert(now) + patience && self.eviction_helps(&pod.key) {
                evictions.push(cause.eviction(pod.clone()));
                if last.is_none() || replaces.is_some() {
                    self.displaced.evictions.insert(owner, (now, patience));
                }
            }
        }
        self.displaced.pods = displaced;
        (self.displaced.evictions).retain(|_, (at, _)| now < *at + LONGEST_PATIENCE * 2);
        evictions
    }

    fn lacks_gpus(&self, key: &Key) -> bool {
        let pod = &self.pods[key].pod;
        let is_lacking = |claim: &Claim| match claim.allocation() {
            Some(_) => self.is_of_no_use(claim, pod),
            None => self.offer.covers(claim),
        };
        !pod.dormant && self.any_claim(key, is_lacking)
    }

    fn is_of_no_use(&self, claim: &Claim, pod: &Pod) -> bool {
        (claim.allocation()).is_some_and(|held| {
            pod.node.as_ref() != Some(&held.node) || self.fleet.is_refused(held)
        })
    }

    /// Whether the pod's replacement could start, and the pod itself is not about to.
    fn eviction_helps(&mut self, key: &Key) -> bool {
        let PodEntry { pod, bound_by, .. } = &*self.pods[key];
        if self.is_node_awaited(pod) || self.preemption.has_promised(key) {
            return false;
        }
        // Such an allocation is its node's or another pod's to give up, so the pod waits in no queue.
        let is_tied = self.any_claim(key, |claim| self.is_of_no_use(claim, pod));
        let could_move = !pod.profile.is_fixture && *bound_by != BoundBy::Creator;
        is_tied || (could_move && self.replacement_fits(key))
    }

    /// Whether a pod like this one, which waits in the queue, would fit on another node.
    fn replacement_fits(&mut self, key: &Key) -> bool {
        let ask = (self.queue.waiting.get(key)).map(|waiting| waiting.needs.ask.clone());
        ask.is_some_and(|ask| self.fits_elsewhere(key, ask, None))
    }

    /// Whether a pod like this bound one would get `ask` on another node. Without `rules`, it goes by
    /// those that the pod has kept.
    pub(super) fn fits_elsewhere(
        &mut self,
        key: &Key,
        ask: aliquot_allocator::Pod,
        rules: Option<&Rules>,
    ) -> bool {
        let pod = &self.pods[key].pod;
        let rules = rules.or(pod.rules_if_replaced.as_deref());
        let reach = self.storage.reach(key, pod, rules, &self.claims);
        let (Some(rules), Some(reach)) = (rules, reach) else {
            return false;
        };
        let (names, around) = (&self.fleet.names, &self.around);
        let filter = Filter::new(rules, &pod.profile, reach, around);
        let suits = |id: NodeId| {
            (around.nodes.get(&names[id.index()])).is_some_and(|node| {
                pod.node.as_ref() != Some(&node.name)
                    && filter.check(node).and(around.check_open(node)).is_ok()
            })
        };
        let ask = aliquot_allocator::Pod {
            resources: pod.profile.resources(),
            ..ask
        };
        self.fleet.cluster.place(&ask, suits).is_some()
    }

    pub(super) fn any_claim(&self, key: &Key, test: impl Fn(&Claim) -> bool) -> bool {
        let claims = claim_keys(key, &self.pods[key].pod);
        (claims.iter()).any(|claim| self.claims.get(claim).is_some_and(&test))
    }
}

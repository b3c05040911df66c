//! Moves the pods that were bound to a node just before its [outage](super::outages) was noticed.
//!
//! Such a pod keeps its allocation, which only its plugin could vouch for not using. It is evicted
//! if its controller would replace it, and the replacement would get GPUs on another node.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use kube::runtime::events::EventType;

use super::allow::Cap;
use super::outages::{Cause, PLUGIN_UNAVAILABLE, Stage};
use super::serve::named_claims;
use super::{PodEntry, State, claim_keys};
use crate::objects::{Claim, Key, PodRef};
use crate::writes::{Eviction, News, Replacement, Subject, Write};

/// How often each pod's prospects are looked at.
const REVIEW_INTERVAL: Duration = Duration::from_secs(2);

/// The least time between two evictions.
const EVICTION_INTERVAL: Duration = Duration::from_secs(2);

/// How long an evicted pod's replacement has to take its room, before another pod is evicted for the
/// same. A Job waits 10 s before it replaces a pod, and twice as long after each further failure.
const REPLACEMENT_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct StuckPods {
    by_uid: HashMap<String, Stuck>,
    last_eviction: Option<Instant>,
    /// The pod that was evicted then, until it has been replaced.
    unreplaced: Option<Unreplaced>,
}

struct Unreplaced {
    uid: String,
    owner: Option<String>,
}

struct Stuck {
    pod: PodRef,
    /// `None` until it has been read.
    replacement: Option<Box<Replacement>>,
    reviewed: Option<Instant>,
}

impl StuckPods {
    pub fn replacement_read(&mut self, pod: &PodRef, replacement: Option<Box<Replacement>>) {
        if let Some(stuck) = self.by_uid.get_mut(&pod.uid) {
            stuck.replacement = replacement;
        }
    }

    /// Any pod of the evicted one's controller that has come since is taken for its replacement.
    pub fn allocated(&mut self, entry: &PodEntry) {
        let is_new = self.last_eviction.is_some_and(|at| at <= entry.arrived);
        (self.unreplaced).take_if(|evicted| is_new && evicted.owner == entry.pod.owner);
    }

    /// A pod that its PodDisruptionBudget keeps gets no replacement to wait for.
    pub fn eviction_refused(&mut self, pod: &PodRef) {
        self.unreplaced.take_if(|evicted| evicted.uid == pod.uid);
    }
}

impl State {
    /// The pods that are bound to `node` and have GPUs there, but have not started.
    pub(super) fn unstarted(&self, node: &str) -> Vec<PodRef> {
        let pods = self.around.residents.on(node).filter_map(|(key, _)| {
            let pod = &self.pods.get(key)?.pod;
            let is_waiting = pod.node.is_some() && !pod.has_started && !pod.dormant;
            let has_gpus = |claim| self.fleet.sites[node].claims.contains(claim);
            (is_waiting && claim_keys(key, pod).iter().any(has_gpus)).then(|| pod.reference(key))
        });
        pods.collect()
    }

    /// Takes note of the node's stuck pods, and tells each once.
    pub(super) fn find_stuck(&mut self, node: &str, cause: Cause) {
        for pod in self.unstarted(node) {
            if self.stuck.by_uid.contains_key(&pod.uid) || !self.is_stuck(&pod) {
                continue;
            }
            self.writes.push(Write::Tell(Box::new(News {
                about: Subject::Pod(pod.clone()),
                type_: EventType::Warning,
                reason: PLUGIN_UNAVAILABLE.into(),
                message: format!("the pod cannot start on node {node}, because {cause}"),
            })));
            let stuck = Stuck {
                pod,
                replacement: None,
                reviewed: None,
            };
            self.stuck.by_uid.insert(stuck.pod.uid.clone(), stuck);
        }
    }

    /// Reviews the pod that has gone longest without, and returns its eviction if that would help.
    pub(super) fn review_stuck(&mut self, now: Instant) -> Option<Eviction> {
        let is_past = |at: Option<Instant>, interval| at.is_none_or(|at| at + interval <= now);
        let next = (self.stuck.by_uid.values()).min_by_key(|it| (it.reviewed, &it.pod.key))?;
        let pause = match self.stuck.unreplaced {
            Some(_) => REPLACEMENT_PATIENCE,
            None => EVICTION_INTERVAL,
        };
        if !is_past(next.reviewed, REVIEW_INTERVAL) || !is_past(self.stuck.last_eviction, pause) {
            return None;
        }
        let pod = next.pod.clone();
        let stuck = self.stuck.by_uid.remove(&pod.uid);
        let mut stuck = stuck.filter(|_| self.is_stuck(&pod))?;
        stuck.reviewed = Some(now);
        let helps = match &stuck.replacement {
            _ if !self.is_replaceable(&pod.key) => false,
            Some(replacement) => {
                (replacement.comes_at_once || self.could_end(&pod.key))
                    && self.would_get_gpus(&pod.key, replacement)
            }
            None => {
                let claims = claim_keys(&pod.key, &self.pods[&pod.key].pod);
                (self.writes).push(Write::ReadReplacement(pod.clone(), claims));
                false
            }
        };
        self.stuck.by_uid.insert(pod.uid.clone(), stuck);
        helps.then(|| {
            self.stuck.last_eviction = Some(now);
            self.stuck.unreplaced = Some(Unreplaced {
                uid: pod.uid.clone(),
                owner: self.pods[&pod.key].pod.owner.clone(),
            });
            Eviction {
                pod,
                // An event with the reason that the pod has been told would be folded into that one.
                reason: "NodeUnavailable",
                message:
                    "evicted, so that it can be placed elsewhere: its node cannot prepare GPUs"
                        .into(),
            }
        })
    }

    /// Whether the pod needs a plugin that has been given up on.
    fn is_stuck(&self, PodRef { key, uid }: &PodRef) -> bool {
        let entry = self.pods.get(key);
        let Some(pod) = entry.map(|entry| &entry.pod).filter(|pod| pod.uid == *uid) else {
            return false;
        };
        let is_out_of_reach = |claim: &Key| {
            let held = self.claims.get(claim).and_then(Claim::allocation);
            held.is_some_and(|held| {
                let ledger = (self.fleet.sites.get(&held.node)).and_then(|it| it.book.stored());
                (self.outages.get(&held.node)).is_some_and(|it| it.stage == Stage::GivenUp)
                    && ledger.is_none_or(|ledger| !ledger.status.prepared.contains(&held.id))
            })
        };
        !pod.has_started && !pod.dormant && claim_keys(key, pod).iter().any(is_out_of_reach)
    }

    /// Whether something would replace the pod, with one that no shared claim ties to the same node.
    fn is_replaceable(&self, key: &Key) -> bool {
        let pod = &self.pods[key].pod;
        let own = self.own_claims(key);
        let is_shared = |claim: &Key| {
            !own.contains(claim) && self.claims.get(claim).and_then(Claim::allocation).is_some()
        };
        pod.owner.is_some()
            && !pod.profile.is_fixture
            && !claim_keys(key, pod).iter().any(is_shared)
    }

    /// An evicted pod stays terminating for as long as its kubelet is away.
    fn could_end(&self, key: &Key) -> bool {
        let node = self.pods[key].pod.node.as_ref();
        let outage = node.and_then(|node| self.outages.get(node));
        outage.is_none_or(|outage| outage.cause != Cause::Kubelet)
    }

    fn would_get_gpus(&mut self, key: &Key, replacement: &Replacement) -> bool {
        let Some(mut claims) = named_claims(key, &replacement.pod, &replacement.claims) else {
            return false;
        };
        claims.retain(|named| self.offer.covers(named.claim));
        let Ok(mut needs) = self.offer.needs(&replacement.pod, &claims) else {
            return false;
        };
        let Ok(mut caps) = self.caps(key, &needs.ask) else {
            return false;
        };
        // What the pod holds stays charged to its budgets until the plugin is back, but it is no
        // part of what its replacement holds, and it leaves its quotas when the pod has gone.
        caps.retain(|cap| !matches!(cap, Cap::PerPod { .. }));
        if self.could_end(key) {
            self.leave_quotas(key, &mut caps);
        }
        needs.ask.allowance = caps.iter().map(Cap::left).collect();
        let rules = replacement.pod.rules.as_deref();
        needs.node.is_none() && self.fits_elsewhere(key, needs.ask, rules)
    }
}

//! Moves the pods whose GPU has refused a MIG change.
//!
//! Such a pod is bound already. Its claim is allocated anew, which serves it if its node has another
//! GPU for it. Otherwise it is evicted once another node has room, so that its controller makes one
//! that can go there.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use aliquot_allocator::NodeId;

use super::State;
use super::queue::Waiting;
use crate::objects::{Claim, Key, Pod, PodRef};
use crate::writes::{Eviction, Write};

/// How long a pod has to get another GPU of its node. The node must first let go of the old grant.
const PATIENCE: Duration = Duration::from_secs(5);

const EVICTED: &str = "evicted, so that it can be placed elsewhere: its GPU refused a MIG change";

/// The pods that are yet to get another GPU, by UID.
pub type Displaced = HashMap<String, Displacement>;

pub struct Displacement {
    pod: PodRef,
    claim: Key,
    /// Set at the next tick.
    since: Option<Instant>,
}

impl State {
    pub(super) fn take_back_refused_grants(&mut self, node: &str) {
        let site = &self.fleet.sites[node];
        let Some(ledger) = site
            .book
            .stored()
            .filter(|it| !it.status.refused.is_empty())
        else {
            return;
        };
        for key in &site.claims {
            let Some((claim, held)) =
                (self.claims.get(key)).and_then(|it| Some((it, it.allocation()?)))
            else {
                continue;
            };
            if !ledger.status.refused.contains(&held.id) || self.busy.contains_key(key) {
                continue;
            }
            let consumers = self.consumers.get(key).into_iter().flatten();
            let pods = consumers.filter_map(|key| Some((key, &self.pods.get(key)?.pod)));
            for (name, pod) in pods.filter(|(_, pod)| pod.node.is_some()) {
                (self.displaced.entry(pod.uid.clone())).or_insert(Displacement {
                    pod: pod.reference(name),
                    claim: key.clone(),
                    since: None,
                });
            }
            // The node lets go of a grant that it had prepared, before a reboot, only with its pods.
            if !ledger.status.prepared.contains(&held.id) {
                let (claim, version) = (key.clone(), claim.version);
                self.writes.push(Write::Deallocate { claim, version });
                self.busy.insert(key.clone(), None);
            }
        }
    }

    /// The evictions of the pods that have waited in vain.
    pub(super) fn stranded(&mut self, now: Instant) -> Vec<Eviction> {
        let mut displaced = std::mem::take(&mut self.displaced);
        displaced.retain(|uid, displacement| self.is_displaced(uid, displacement));
        let mut evictions = Vec::new();
        for Displacement { pod, claim, since } in displaced.values_mut() {
            if now >= *since.get_or_insert(now) + PATIENCE && self.eviction_helps(&pod.key, claim) {
                evictions.push(Eviction {
                    pod: pod.clone(),
                    reason: "MIGRefused",
                    message: EVICTED.into(),
                });
            }
        }
        self.displaced = displaced;
        evictions
    }

    fn is_displaced(&self, uid: &str, Displacement { pod, claim, .. }: &Displacement) -> bool {
        let held = self.claims.get(claim).and_then(Claim::allocation);
        (self.pods.get(&pod.key)).is_some_and(|entry| entry.pod.uid == uid && !entry.pod.dormant)
            && held.is_none_or(|held| self.fleet.is_refused(held))
    }

    /// Whether something would replace the pod, with one that could start.
    fn eviction_helps(&mut self, pod: &Key, claim: &Key) -> bool {
        let Pod {
            owner,
            node,
            profile,
            ..
        } = &self.pods[pod].pod;
        let holds_grant = self.claims.get(claim).and_then(Claim::allocation).is_some();
        let (names, around) = (&self.fleet.names, &self.around);
        let is_another_open_node = |id: NodeId| {
            let name = &names[id.index()];
            node.as_ref() != Some(name)
                && (around.nodes.get(name)).is_some_and(|node| around.check_open(node).is_ok())
        };
        let fits_elsewhere = |waiting: &Waiting| {
            let placement = (self.fleet.cluster).place(&waiting.needs.ask, is_another_open_node);
            placement.is_some()
        };
        let waiting = self.queue.waiting.get(pod).filter(|_| !profile.is_fixture);
        owner.is_some() && (holds_grant || waiting.is_some_and(fits_elsewhere))
    }
}

//! Moves the pods whose GPU has refused a MIG change.
//!
//! Such a pod is bound already. Its claim is allocated anew, which serves it if its node has another
//! GPU for it. Otherwise it is evicted, so that its controller makes one that can go anywhere.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::State;
use crate::objects::{Claim, Key, PodRef};
use crate::writes::{Eviction, Write};

/// How long a pod has to get another GPU of its node. The node must first let go of the old grant.
const PATIENCE: Duration = Duration::from_secs(5);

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
        let mut evictions = Vec::new();
        self.displaced.retain(|uid, Displacement { pod, claim, since }| {
            let entry = self.pods.get(&pod.key);
            let Some(entry) = entry.filter(|it| it.pod.uid == *uid && !it.pod.dormant) else {
                return false;
            };
            let held = self.claims.get(claim).and_then(Claim::allocation);
if held.is_some_and(|held| !self.fleet.is_refused(held)) { return false; }
// Nothing would replace a pod that has no controller, so it waits for its node.
if now >= *since.get_or_insert(now) + PATIENCE && entry.pod.owner.is_some() {
evictions.push(Eviction {
                    pod: pod.clone(),
                    reason: "MIGRefused",
                    message: "evicted, so that it can be placed elsewhere: its GPU refused a MIG change".into(),
                });
            }
            true
        });
        evictions
    }
}

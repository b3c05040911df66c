//! Evicts the pods that hold a node's GPUs, so that its driver can be unloaded, and those that
//! [`displace`](super::displace) has found no other GPU for, or that are [`stuck`](super::stuck).
//!
//! For an upgrade, the plugin must ask for it. The GPU Operator marks a node in the same way after a
//! boot, and when its driver's pod restarts and leaves the driver loaded.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use aliquot_api::ClosedFor;
use kube::runtime::events::EventType;

use super::State;
use crate::objects::PodRef;
use crate::writes::{Evicted, Eviction, Failure, News, Subject, Write};

/// As often as `kubectl drain` tries.
const RETRY_DELAY: Duration = Duration::from_secs(5);

const UPGRADE: &str = "DriverUpgrade";

/// A pod that has been asked to go.
pub struct Leaver {
    /// When to ask again. `None` while an eviction is under way.
    next: Option<Instant>,
    /// It has been told that its budget holds the upgrade up.
    warned: bool,
}

/// By UID.
pub type Leavers = HashMap<String, Leaver>;

impl State {
    pub(super) fn vacate(&mut self, now: Instant) {
        let upgraded = (self.around.closures.iter())
            .filter(|(_, reason)| **reason == ClosedFor::DriverUpgrade);
        let holders = upgraded.flat_map(|(node, _)| self.holders(node));
        let holders = holders.map(|pod| Eviction {
            pod,
            reason: UPGRADE,
            message: "evicted, so that the node's NVIDIA driver can be replaced".into(),
        });
        let mut evictions: Vec<_> = holders.collect();
        evictions.extend(self.stranded(now));
        evictions.extend(self.review_stuck(now));
        let uids: HashSet<_> = evictions.iter().map(|it| &it.pod.uid).collect();
        self.leavers.retain(|uid, _| uids.contains(uid));

        for eviction in evictions {
            let leaver = self
                .leavers
                .entry(eviction.pod.uid.clone())
                .or_insert(Leaver {
                    next: Some(now),
                    warned: false,
                });
            if leaver.next.take_if(|next| *next <= now).is_some() {
                self.writes.push(Write::Evict(eviction));
            }
        }
    }

    pub(super) fn evicted(
        &mut self,
        eviction: Eviction,
        result: Result<Evicted, Failure>,
        now: Instant,
    ) {
        if let Ok(Evicted::Protected(_)) = result {
            self.stuck.eviction_refused(&eviction.pod);
        }
        let Some(leaver) = self.leavers.get_mut(&eviction.pod.uid) else {
            return;
        };
        leaver.next = Some(now + RETRY_DELAY);
        // A pod that has yet to start says in its own events what it waits for.
        if let (Ok(Evicted::Protected(why)), UPGRADE) = (result, eviction.reason)
            && !std::mem::replace(&mut leaver.warned, true)
        {
            self.writes.push(Write::Tell(Box::new(News {
                about: Subject::Pod(eviction.pod),
                type_: EventType::Warning,
                reason: "DriverUpgradeBlocked".into(),
                message: format!(
                    "the node's NVIDIA driver cannot be replaced until this pod has gone. {why}"
                ),
            })));
        }
    }

    /// A pod that is not bound yet either comes to be, or gives its GPUs back.
    fn holders(&self, node: &str) -> impl Iterator<Item = PodRef> {
        let site = (self.fleet.sites.get(node))
            .filter(|site| (site.book.stored()).is_some_and(|ledger| ledger.status.vacating));
        let claims = site.into_iter().flat_map(|site| &site.claims);
        let consumers = claims.filter_map(|claim| self.consumers.get(claim));
        consumers.flatten().filter_map(move |key| {
            let pod = &self.pods.get(key)?.pod;
            (pod.node.as_deref() == Some(node) && !pod.dormant).then(|| pod.reference(key))
        })
    }
}

//! The nodes on which no new claim could be prepared, because the kubelet or its plugin is away.
//!
//! Such a node gets no new claims from the first moment. Whatever costs a write or a pod waits for
//! a later [`Stage`], since most outages are restarts that end within seconds.

use std::collections::{BTreeSet, HashMap};
use std::mem::take;
use std::time::{Duration, Instant};

use aliquot_api::{ClosedFor, Closure};

use super::State;
use crate::objects::{Key, Node, Pod};
use crate::writes::Write;

/// The kubelet takes up to 12 s to find that a plugin hangs, so people hear of it within 30 s.
const ANNOUNCE_AFTER: Duration = Duration::from_secs(15);

/// Time enough to replace a plugin's pod, with the pull of its image.
const GIVE_UP_AFTER: Duration = Duration::from_secs(30);

/// The reason of a pod that waits for such a node.
pub const PLUGIN_UNAVAILABLE: &str = "PluginUnavailable";

/// By node.
pub type Outages = HashMap<String, Outage>;

pub struct Outage {
    pub cause: Cause,
    pub stage: Stage,
    /// Set at the next tick.
    since: Option<Instant>,
    /// The pods that have preempted on the node, and are not served until it is back or given up.
    preemptors: BTreeSet<Key>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Cause {
    #[error("its kubelet is not ready")]
    Kubelet,
    #[error("its kubelet plugin has no pod")]
    NoPod,
    #[error("its kubelet plugin is not ready")]
    Unready,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Only the search knows.
    New,
    /// The ledger says so, and pods that are not bound yet are placed again.
    Announced,
    /// Pods that would fit the node may preempt elsewhere, and those that are
    /// [stuck](super::stuck) on it are moved.
    GivenUp,
}

impl Outage {
    pub fn closure(&self) -> Closure {
        let fix = match self.cause {
            Cause::Kubelet => "see kubectl describe node, and the kubelet's log",
            Cause::NoPod => "see the events of the DaemonSet aliquot-kubelet-plugin",
            Cause::Unready => "see the events and the log of the plugin's pod",
        };
        Closure {
            reason: ClosedFor::PluginUnavailable,
            cause: self.cause.to_string(),
            fix: fix.into(),
        }
    }

    /// Until when a pod that fits the node waits for it, and evicts nobody elsewhere.
    pub fn awaited_until(&self, now: Instant) -> Option<Instant> {
        (self.stage != Stage::GivenUp).then(|| self.since.unwrap_or(now) + GIVE_UP_AFTER)
    }
}

impl State {
    /// Marks the nodes whose outage may begin, end or hold up another pod with this change of a pod.
    pub(super) fn note_pod_for_outages(&mut self, key: &Key, pod: Option<&Pod>) {
        let is_ours = key.namespace == self.namespace;
        let before = is_ours.then(|| self.around.residents.home(key)).flatten();
        let before = before.map(|(node, resident)| (node, &resident.profile));
        let after = pod.and_then(|pod| Some((pod.node.as_deref()?, &pod.profile)));
        for (node, profile) in before.into_iter().chain(after) {
            if (is_ours && profile.plugin_is_ready.is_some()) || self.outages.contains_key(node) {
                self.stale_nodes.insert(node.into());
            }
        }
    }

    pub(super) fn review_outage(&mut self, name: &str) {
        let node = self.around.nodes.get(name).filter(|node| node.is_served());
        let Some(cause) = node.and_then(|node| self.cause_of_outage(node)) else {
            let is_back = node.is_some();
            if let Some(outage) = self.outages.remove(name) {
                self.stale_pods.extend(outage.preemptors);
                // Their kubelet has tried them in vain, and would try again only in a minute or more.
                let unstarted = self.unstarted(name).into_iter().filter(|_| is_back);
                self.writes.extend(unstarted.map(Write::Wake));
            }
            return;
        };
        let outage = self.outages.entry(name.into()).or_insert(Outage {
            cause,
            stage: Stage::New,
            since: None,
            preemptors: BTreeSet::new(),
        });
        outage.cause = cause;
        let stage = outage.stage;
        if stage != Stage::New {
            self.take_back_unbound(name);
        }
        if stage == Stage::GivenUp {
            self.find_stuck(name, cause);
        }
    }

    pub(super) fn tick_outages(&mut self, now: Instant) {
        for (node, outage) in &mut self.outages {
            let age = now - *outage.since.get_or_insert(now);
            outage.stage = match outage.stage {
                Stage::New if age >= ANNOUNCE_AFTER => Stage::Announced,
                Stage::Announced if age >= GIVE_UP_AFTER => {
                    self.stale_pods.extend(take(&mut outage.preemptors));
                    Stage::GivenUp
                }
                _ => continue,
            };
            self.stale_nodes.insert(node.clone());
        }
    }

    /// Whether the pod has preempted on a node that may be back soon. It then keeps what it was
    /// promised, since a new plan would make those evictions vain.
    pub(super) fn awaits_its_node(&mut self, key: &Key) -> bool {
        let pod = &self.pods[key].pod;
        let node = if self.preemption.has_promised(key) {
            self.around.residents.home(key).map(|(node, _)| node)
        } else {
            // An earlier leader made the promise.
            let is_preempting = (pod.verdict.as_ref()).is_some_and(|it| it.reason == "Preempting");
            (pod.nominated.as_deref()).filter(|_| is_preempting && pod.node.is_none())
        };
        let outage = node.and_then(|node| self.outages.get_mut(node));
        let Some(outage) = outage.filter(|outage| outage.stage != Stage::GivenUp) else {
            return false;
        };
        outage.preemptors.insert(key.clone());
        true
    }

    /// Whether the pod is bound to a node that may be back soon.
    pub(super) fn is_node_awaited(&self, pod: &Pod) -> bool {
        let outage = pod.node.as_ref().and_then(|node| self.outages.get(node));
        outage.is_some_and(|outage| outage.stage != Stage::GivenUp)
    }

    /// A pod whose volume is being made for the node can go to no other, and is about to be bound.
    fn take_back_unbound(&mut self, node: &str) {
        for claim in self.fleet.site(node).claims.clone() {
            let mut pods = self.consumers.get(&claim).into_iter().flatten();
            if !pods.any(|pod| self.is_provisioning(pod)) {
                self.deallocate(&claim);
            }
        }
    }

    /// Anyone can give a pod the plugin's labels, but not in Aliquot's namespace.
    fn cause_of_outage(&self, node: &Node) -> Option<Cause> {
        if !node.is_ready {
            return Some(Cause::Kubelet);
        }
        let plugins = self.around.residents.on(&node.name);
        let plugins = plugins.filter_map(|(key, pod)| {
            (pod.profile.plugin_is_ready).filter(|_| key.namespace == self.namespace)
        });
        match plugins.max() {
            None => Some(Cause::NoPod),
            Some(false) => Some(Cause::Unready),
            Some(true) => None,
        }
    }
}

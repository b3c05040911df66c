//! Which nodes are closed to new claims, and what upgrades, drains and autoscalers need of them.
//!
//! A node is closed while its driver is upgraded, while an autoscaler removes it, while another system
//! has its GPUs, or during an [`Outage`].

mod autoscalers;
mod daemon_budget;
mod drain;
mod maintenance;
mod outage;

use std::collections::HashMap;
use std::time::Instant;

use aliquot_api::ClosedFor;

pub use self::autoscalers::Autoscalers;
pub use self::daemon_budget::DaemonBudget;
pub use self::drain::Drains;
pub use self::outage::{Cause, Outage, Stage};
use crate::cache::{Cache, CachedPod};
use crate::ledger::Ledgers;
use crate::model::{Key, Node, Pod, PodPatch};
use crate::work::Work;

#[derive(derive_new::new)]
pub struct Availability {
    /// Aliquot's own namespace, where the plugins' pods are.
    namespace: String,
    #[new(default)]
    closed: HashMap<String, ClosedFor>,
    #[new(default)]
    outages: HashMap<String, Outage>,
}

impl Availability {
    pub fn closed_for(&self, node: &str) -> Option<ClosedFor> {
        self.closed.get(node).copied()
    }

    pub fn outage(&self, node: &str) -> Option<&Outage> {
        self.outages.get(node)
    }

    /// Whether the node has an outage from which it may be back soon.
    pub fn is_awaited(&self, node: &str) -> bool {
        self.outage(node).and_then(Outage::awaited_until).is_some()
    }

    /// Looks at a change to a pod, before the cache takes it in. It may begin or end an outage, or
    /// put the pod on a node that has one.
    pub fn observe_pod(&self, key: &Key, new: Option<&Pod>, cache: &Cache, work: &mut Work) {
        let is_ours = *key.namespace == self.namespace;
        let before = is_ours.then(|| cache.pods_by_node.get(key)).flatten();
        let before = before.map(|(node, pod)| (node, &pod.info));
        let after = new.and_then(|pod| Some((pod.node.as_deref()?, &pod.info)));
        for (node, info) in before.into_iter().chain(after) {
            if (is_ours && info.plugin_is_ready.is_some()) || self.outages.contains_key(node) {
                work.reconcile(node);
            }
        }
    }

    pub fn tick(&mut self, now: Instant, work: &mut Work) {
        for (node, outage) in &mut self.outages {
            if outage.advance(now) {
                work.reconcile(node);
                // This wakes the pods that have preempted there, and have waited for the node.
                work.open(node);
            }
        }
    }

    pub fn review(
        &mut self,
        name: &str,
        now: Instant,
        cache: &Cache,
        ledgers: &mut Ledgers,
        work: &mut Work,
    ) {
        let node = cache.served_node(name);
        if let Some(cause) = node.and_then(|node| self.cause_of_outage(node, cache)) {
            let outage = self.outages.entry(name.into());
            outage.or_insert(Outage::new(cause, now)).cause = cause;
        } else if self.outages.remove(name).is_some() {
            work.open(name);
            // Their kubelet has tried them in vain, and would try again only in a minute or more.
            for pod in unstarted(name, cache).filter(|_| node.is_some()) {
                work.patch_pod(pod.reference(), PodPatch::Wake);
            }
        }
        let outage = self.outages.get(name);
        if outage.is_some_and(|outage| outage.stage != Stage::New) {
            for (claim, _) in cache.allocations_on(name) {
                // A pod whose volume is being made for the node can go to no other.
                if !cache.consumers(claim).any(|pod| cache.is_provisioning(pod)) {
                    ledgers.claims.deallocate(claim, cache, work);
                }
            }
        }

        let is_vacating = (ledgers.of(name).stored()).is_some_and(|it| it.status.vacating);
        let closure = node.and_then(|node| {
            maintenance::upgrade(node, is_vacating)
                .or_else(|| maintenance::scale_down(node))
                .or_else(|| cache.other_systems.closure(node))
        });
        let may_pass = closure.is_none() && outage.is_some_and(|it| it.stage == Stage::New);
        let closure = closure.or(outage.map(Outage::closure));
        let reason = closure.as_ref().map(|closure| closure.reason);
        if self.closed.remove(name) != reason {
            work.open(name);
        }
        self.closed.extend(reason.map(|it| (name.into(), it)));
        if !may_pass || (ledgers.of(name).stored()).is_some_and(|it| it.closed.is_some()) {
            ledgers.set_closed(name, closure);
        }
    }

    /// The pods that must go so that a node's driver can be unloaded. The GPU Operator's labels are the
    /// same at a boot and at a harmless restart, so the node's plugin has to ask for this.
    pub fn blocking_upgrades<'a>(
        &'a self,
        cache: &'a Cache,
        ledgers: &'a Ledgers,
    ) -> impl Iterator<Item = &'a CachedPod> {
        let vacating = self.closed.iter().filter(|(node, reason)| {
            **reason == ClosedFor::DriverUpgrade
                && (ledgers.of(node).stored()).is_some_and(|it| it.status.vacating)
        });
        vacating.flat_map(|(node, _)| bound_with_gpus(node, cache))
    }

    /// Anyone can give a pod the plugin's labels, but not in Aliquot's namespace.
    fn cause_of_outage(&self, node: &Node, cache: &Cache) -> Option<Cause> {
        if !node.is_ready {
            return Some(Cause::Kubelet);
        }
        let plugins = cache.pods_by_node.on(&node.name).filter_map(|(key, pod)| {
            (pod.info.plugin_is_ready).filter(|_| *key.namespace == self.namespace)
        });
        match plugins.max() {
            None => Some(Cause::NoPod),
            Some(false) => Some(Cause::Unready),
            Some(true) => None,
        }
    }
}

/// The pods that are bound to `node` and have GPUs there, but have not started.
pub fn unstarted<'a>(node: &'a str, cache: &'a Cache) -> impl Iterator<Item = &'a CachedPod> {
    bound_with_gpus(node, cache).filter(|pod| !pod.has_started)
}

fn bound_with_gpus<'a>(node: &'a str, cache: &'a Cache) -> impl Iterator<Item = &'a CachedPod> {
    let pods = (cache.pods_by_node.on(node)).filter_map(|(key, _)| cache.pod(key));
    let is_here = move |claim| cache.allocation(claim).is_some_and(|it| it.node == node);
    (pods.map(|pod| &**pod))
        .filter(move |pod| pod.node.is_some() && !pod.is_inactive && pod.claim_keys().any(is_here))
}

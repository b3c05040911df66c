//! What the scheduler learns from changes and from the outcomes of writes. It sees each change to a
//! pod or a claim before the cache takes that in, and so can compare the old with the new.

use super::binding::is_binding;
use super::{Scheduler, hints};
use crate::cluster::Cluster;
use crate::model::{Allocate, Claim, Eviction, EvictionCause, Failure, Key, Pod};

impl Scheduler {
    /// Any change at all might let a pod preempt that could not before.
    pub fn observe_change(&mut self) {
        self.preemption.note_change();
    }

    pub fn observe_pod(&mut self, key: &Key, new: Option<&Pod>, cluster: &mut Cluster) {
        self.missed.observe(key, new);
        let new = new.filter(|pod| !pod.claims.is_empty());
        let mut old = cluster.cache.pod(key).cloned();
        let gone = old.take_if(|old| new.is_none_or(|new| new.uid != old.uid));
        if gone.is_some() {
            self.queue.pop(key);
            self.schedulers.forget(key);
            self.conditions.forget(key);
            if let Some(hold) = self.snapshot.release(key) {
                hints::pass_on(&hold, &self.queue, cluster, &mut self.snapshot);
            }
        }
        let Some(new) = new else { return };
        let old = old.as_deref().map(|old| &**old);
        self.schedulers.observe(old, new, cluster);
        self.observe_binding(new, cluster);
        if let Some(old) = old.filter(|old| old.node.is_none()) {
            let queued = self.queue.entry(key);
            queued.nomination.observe(old, new);
            if new.node.is_some() {
                queued.backoff = Default::default();
            }
        }
    }

    pub fn observe_binding(&mut self, pod: &Pod, cluster: &Cluster) {
        if pod.node.is_some()
            && is_binding(&pod.key, &self.queue)
            && let Some(pod) = cluster.cache.pod(&pod.key)
        {
            self.bindings.note_bound(pod, cluster.now);
        }
    }

    /// A pod that is not bound loses its reservation only if its scheduler did not accept the node,
    /// or if its GPU or its node has failed.
    pub fn observe_claim(&mut self, key: &Key, new: Option<&Claim>, cluster: &Cluster) {
        let Some((old, allocation)) = cluster.cache.claim(key).zip(cluster.cache.allocation(key))
        else {
            return;
        };
        let ledger = cluster.ledgers.of(&allocation.node);
        let has_failed = || {
            ledger.books_unhealthy_gpu(allocation)
                || ledger.has_refused(&allocation.id)
                || cluster.nodes.outage(&allocation.node).is_some()
        };
        let kept = new.filter(|new| new.allocation() == Some(allocation));
        for pod in cluster.cache.consumers(key) {
            if !pod.is_inactive
                && pod.node.is_none()
                && old.reserved_for.contains(&pod.uid)
                && kept.is_none_or(|claim| !claim.reserved_for.contains(&pod.uid))
                && !self.schedulers.has_given_up_on(&pod.key)
                && !has_failed()
            {
                let cause = "the scheduler did not accept the node".into();
                (self.queue.entry(&pod.key).backoff).add(&allocation.node, cause, cluster.now);
            }
        }
    }

    /// Follows a node whose ledger has just been reconciled.
    pub fn observe_ledger(&mut self, node: &str, cluster: &mut Cluster) {
        self.preemption.observe_ledger(node, cluster);
        self.stuck.review_node(node, cluster);
        self.displaced.review_node(node, cluster);
        self.snapshot.sync_gpus(node, cluster);
    }

    /// A pod or a grant on the node has been waited for long enough.
    pub fn observe_deadline(&mut self, node: &str, cluster: &mut Cluster) {
        self.preemption.note_change();
        (cluster.work).requeue(hints::preemptors_on(node, &self.queue, &self.snapshot));
    }

    pub fn allocation_ended(
        &mut self,
        allocate: &Allocate,
        failure: Option<&Failure>,
        cluster: &Cluster,
    ) {
        let Some(pod) = cluster.cache.same_pod(&allocate.pod) else {
            return;
        };
        let writes = &cluster.ledgers.claims;
        match failure {
            None if pod.claim_keys().any(|it| writes.is_writing(it)) => {}
            None => self.allocations.push(cluster.now - pod.arrived),
            Some(Failure::Conflict) => {}
            Some(Failure::Error(error)) => {
                let cause = format!("the allocation could not be written: {error}");
                let backoff = &mut self.queue.entry(&pod.key).backoff;
                backoff.add_failed_write(&allocate.allocation.node, cause, cluster.now);
            }
        }
    }

    pub fn eviction_ended(&mut self, eviction: &Eviction, is_leaving: bool, cluster: &mut Cluster) {
        match &eviction.cause {
            EvictionCause::Preempted(by, _) | EvictionCause::IdleReclaimed(by, _)
                if is_leaving && cluster.cache.same_pod(by).is_some() =>
            {
                self.queue.entry(&by.key).backoff.note_eviction(cluster.now);
            }
            _ if is_leaving => {}
            // The preemptors there must plan again, without this victim.
            EvictionCause::Preempted(_, node) => cluster.work.open(node),
            EvictionCause::IdleReclaimed(_, node) => {
                self.idle.spare(&eviction.pod, &cluster.cache);
                cluster.work.open(node);
            }
            _ => {
                self.stuck.eviction_refused(&eviction.pod);
                if let Some((node, _)) = cluster.cache.pods_by_node.get(&eviction.pod.key) {
                    (cluster.work).requeue(hints::preemptors_on(node, &self.queue, &self.snapshot));
                }
            }
        }
    }
}

//! Everything that the controller knows and decides. It does no I/O and reads no clock.
//!
//! Changes, the outcomes of writes and ticks only leave [`Work`](crate::work::Work).
//! [`Engine::decide`] does that work, and returns the writes that follow from it.

mod observe;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::mem::{Discriminant, replace, take};
use std::sync::Arc;
use std::time::Instant;

use aliquot_dialect::Dialects;
use k8s_openapi::jiff::Timestamp;

use crate::cluster::Cluster;
use crate::model::{Change, Claim, EvictionCause, Failure, Key, Outcome, Write};
use crate::nodes::{Autoscalers, DaemonBudget};
use crate::resize::Resizer;
use crate::schedule::Scheduler;
use crate::status::Publisher;
use crate::telemetry::Stats;

pub struct Engine {
    /// The kinds that have been listed. Nothing is decided until all have.
    listed: HashSet<Discriminant<Change>>,
    cluster: Cluster,
    scheduler: Scheduler,
    resizer: Resizer,
    publisher: Publisher,
    autoscalers: Autoscalers,
    daemon_budget: DaemonBudget,
    /// There has been a tick since the last decision.
    has_ticked: bool,
}

impl Engine {
    pub fn new(namespace: &str, dialects: Arc<Dialects>, now: Instant, time: Timestamp) -> Self {
        let mut cluster = Cluster::new(namespace, dialects, now);
        cluster.cache.time_of_day = time.as_second();
        Self {
            listed: HashSet::new(),
            cluster,
            scheduler: Scheduler::default(),
            resizer: Resizer::default(),
            publisher: Publisher::default(),
            autoscalers: Autoscalers::default(),
            daemon_budget: DaemonBudget::new(namespace),
            has_ticked: false,
        }
    }

    /// Says that this controller serves the webhook.
    pub fn expect_webhook(&mut self) {
        self.scheduler.missed.has_webhook = true;
    }

    /// The writes that bring the cluster closer to what it should be.
    pub fn decide(&mut self, now: Instant) -> Vec<Write> {
        let (cluster, scheduler) = (&mut self.cluster, &mut self.scheduler);
        cluster.now = now;
        if !cluster.cache.has_synced {
            return Vec::new();
        }
        if let Some(writes) = cluster.ledgers.fence.doubt() {
            return writes;
        }

        cluster.work.writes.extend(self.daemon_budget.write(now));
        let (changed, must_recount) = cluster.quotas.take_changed();
        let ledgers = &cluster.ledgers;
        for (node, _) in ledgers.iter().take_while(|_| must_recount) {
            ledgers.count(node, &cluster.cache, &mut cluster.quotas);
        }
        if !changed.is_empty() {
            scheduler.requeue_below(&changed, cluster);
        }
        // Ledgers come first, so that a lost grant is back before another pod can take its GPU.
        for node in cluster.work.ledgers.clone() {
            cluster.reconcile(&node);
            scheduler.observe_ledger(&node, cluster);
        }
        if (cluster.ledgers).advance_fence(cluster.quotas.has_limits(), now, &mut cluster.work) {
            scheduler.requeue_awaiting_budgets(cluster);
        }

        scheduler.run(cluster);
        let has_ticked = take(&mut self.has_ticked);
        if has_ticked {
            scheduler.retry_preemption(cluster);
        }

        // This comes after the waiting pods have taken their room and their holds.
        self.resizer.run(cluster, &mut scheduler.snapshot);

        for node in take(&mut cluster.work.ledgers) {
            cluster.work.writes.extend(cluster.ledgers.flush(&node));
        }
        if has_ticked {
            self.publisher.publish(cluster, &mut scheduler.snapshot);
        }
        take(&mut cluster.work.writes)
    }

    /// Takes in how a write went.
    pub fn complete(&mut self, outcome: Outcome, now: Instant) {
        let (cluster, scheduler) = (&mut self.cluster, &mut self.scheduler);
        cluster.now = now;
        let (cache, ledgers, work) = (&cluster.cache, &mut cluster.ledgers, &mut cluster.work);
        match outcome {
            Outcome::Ledger(node, result) => {
                for failed in ledgers.written(&node, result.as_deref(), now, cache, work) {
                    scheduler.allocation_ended(&failed, result.as_ref().err(), cluster);
                }
            }
            Outcome::Claim(key, result) => {
                if let Some(allocate) = ledgers.claims.end(&key, cache, work) {
                    scheduler.allocation_ended(&allocate, result.as_ref().err(), cluster);
                }
                self.put_reply(key, result);
            }
            Outcome::Resize(record, result) => {
                let key = record.claim.clone();
                (self.resizer).written(*record, result.as_deref().ok(), cluster);
                self.put_reply(key, result);
            }
            Outcome::Eviction(eviction, result) => {
                if let Some(is_leaving) = cluster.evictions.answered(&eviction, result, now, work) {
                    scheduler.eviction_ended(&eviction, is_leaving, cluster);
                }
            }
            Outcome::Condition(pod, result) => {
                if let Some(pod) = cache.same_pod(&pod) {
                    scheduler.conditions.written(pod, result, work);
                }
            }
            Outcome::Replacement(pod, read) => scheduler.stuck.replacement_read(&pod, read),
            Outcome::Published(object, result) => self.publisher.written(&object, result.is_ok()),
            Outcome::Leads(leads) => ledgers.fence.lease_read(leads),
            Outcome::NodeUpdate(node) => self.autoscalers.written(&node),
            Outcome::Done => {}
        }
    }

    fn put_reply(&mut self, key: Key, reply: Result<Box<Claim>, Failure>) {
        // The watch may have shown since that the claim is gone.
        if let Ok(claim) = reply
            && let Some(cached) = self.cluster.cache.claim(&key)
            && cached.uid == claim.uid
        {
            self.put_claim(key, Some(*claim));
        }
    }

    /// Acts on every deadline that has passed.
    pub fn tick(&mut self, now: Instant, time: Timestamp) {
        let (cluster, scheduler) = (&mut self.cluster, &mut self.scheduler);
        (cluster.now, self.has_ticked) = (now, true);
        let before = replace(&mut cluster.cache.time_of_day, time.as_second());
        if cluster.cache.has_synced && before != time.as_second() {
            for node in cluster.ledgers.pass_deadlines(before, &cluster.cache) {
                scheduler.observe_deadline(&node, cluster);
            }
        }
        if cluster.evictions.expire(now) {
            scheduler.observe_change();
        }
        let (cache, ledgers, work) = (&cluster.cache, &cluster.ledgers, &mut cluster.work);
        cluster.nodes.tick(now, work);
        for pod in cluster.nodes.blocking_upgrades(cache, ledgers) {
            let cause = EvictionCause::DriverUpgrade;
            cluster.evictions.evict(pod.reference(), cause, now, work);
        }
        cluster.drains.tick(now, cache, work);
        self.autoscalers.tick(now, cache, ledgers, work);
        scheduler.tick(cluster);
    }

    pub fn stats(&mut self) -> Stats {
        self.scheduler.stats(&self.cluster)
    }
}

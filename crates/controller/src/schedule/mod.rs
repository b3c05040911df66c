//! Decides which pod gets which GPUs, who is evicted for it, and why it waits.
//!
//! Each pod is in one [`phase`], which the [`queue`] keeps. [`Scheduler::run`] picks the pods that a
//! change may have helped, and gives each a scheduling [`cycle`], in which its next phase is decided.

mod backoff;
mod binding;
mod conditions;
mod cycle;
mod filter;
mod grant;
mod hints;
mod idle;
mod nomination;
mod observe;
mod phase;
mod preempt;
mod queue;
mod reschedule;
mod schedulers;
mod search;
mod throttle;
mod trial;

use std::collections::BTreeSet;
use std::mem::take;
use std::time::Duration;

use aliquot_allocator::NodeId;

use self::binding::BindingTimeouts;
use self::conditions::Conditions;
pub use self::filter::check_open;
use self::hints::Timers;
use self::idle::IdleVictims;
#[cfg(test)]
pub use self::nomination::NOMINATE_FROM_NODES;
pub use self::phase::Phase;
use self::preempt::{MOST_SEARCHES_PER_TICK, Preemption};
use self::queue::Queue;
use self::reschedule::{Displaced, Missed, Stuck};
use self::schedulers::Schedulers;
use self::search::Search;
use self::throttle::Throttle;
use crate::cluster::Cluster;
use crate::model::Key;
use crate::snapshot::Snapshot;
use crate::telemetry::Stats;

#[derive(Default)]
pub struct Scheduler {
    pub snapshot: Snapshot,
    pub conditions: Conditions,
    pub idle: IdleVictims,
    pub missed: Missed,
    pub stuck: Stuck,
    queue: Queue,
    throttle: Throttle,
    timers: Timers,
    preemption: Preemption,
    bindings: BindingTimeouts,
    schedulers: Schedulers,
    displaced: Displaced,
    /// How long each pod took that has been allocated since the last statistics.
    allocations: Vec<Duration>,
}

impl Scheduler {
    /// Schedules the requeued pods, and the waiting ones that new room or quota may help, in order.
    pub fn run(&mut self, cluster: &mut Cluster) {
        self.snapshot.sync_pods(cluster);
        for node in take(&mut cluster.work.opened) {
            self.snapshot.open(&node);
        }
        let opened = Vec::from_iter(take(&mut self.snapshot.opened));
        for id in &opened {
            let node = self.snapshot.nodes.name(*id);
            (cluster.work).requeue(hints::preemptors_on(node, &self.queue, &self.snapshot));
        }
        let (queue, snapshot) = (&self.queue, &mut self.snapshot);
        let limited = hints::limited(queue, cluster, snapshot);
        let fitting = hints::fitting(&opened, queue, &mut self.throttle, cluster, snapshot);
        let requeued = take(&mut cluster.work.pods);
        let pods = requeued.iter().chain(&fitting).chain(&limited);
        let pods = pods.filter_map(|key| Some((cluster.cache.pod(key)?.order(), key)));
        for (_, pod) in BTreeSet::from_iter(pods) {
            // The pods before it may have taken the room or the quota that it hoped for.
            if requeued.contains(pod)
                || hints::has_more_quota(pod, &self.queue, cluster)
                || (fitting.contains(pod) && self.still_fits(pod, &opened, cluster))
            {
                self.schedule(pod, cluster);
            }
        }
        while let Some(pod) = self.throttle.call() {
            self.schedule(&pod, cluster);
        }
        idle::cancel_needless_evictions(cluster, &self.snapshot.holds);
    }

    /// Whether one of `nodes` has room for the waiting pod, and may be feasible for it.
    fn still_fits(&mut self, pod: &Key, nodes: &[NodeId], cluster: &Cluster) -> bool {
        let pending = self.queue.pending(pod, cluster);
        let search = pending.and_then(|(pending, _)| Search::new(pending, &mut self.snapshot));
        search.is_some_and(|mut search| search.might_fit(nodes))
    }

    /// Searches again for the pods whose last search is the oldest, as far as this tick's work goes.
    pub fn retry_preemption(&mut self, cluster: &mut Cluster) {
        let version = Some(self.preemption.version(&self.snapshot));
        let mut due = Vec::from_iter(self.queue.waiting().filter_map(|(key, waiting)| {
            let priority = waiting.requests.pod.priority;
            let may_preempt = self.preemption.may_have_victims(priority, &cluster.cache)
                && waiting.diagnosis.until.is_none()
                && !self.snapshot.holds.is_preemptor(key);
            let pod = may_preempt.then(|| cluster.cache.pod(key))??;
            let failed_at = self.queue.get(key)?.last_search.failed_at;
            let is_due = failed_at != version && self.preemption.may_evict_for(pod);
            is_due.then(|| (failed_at, pod.order(), pod.clone()))
        }));
        due.sort_unstable_by_key(|(failed_at, order, _)| (*failed_at, *order));
        for (.., pod) in due.iter().take(MOST_SEARCHES_PER_TICK) {
            let Some((pending, last)) = self.queue.pending(&pod.key, cluster) else {
                continue;
            };
            if !self.preemption.can_afford(last) {
                break;
            }
            let failure = last.failure;
            let found = self.preemption.search(pending, last, &mut self.snapshot);
            // A cycle rewrites the pod's condition, which costs too much for one that is no better off.
            if found.is_some() || failure != last.failure {
                self.schedule(&pod.key, cluster);
            }
        }
    }

    /// Acts on every deadline that has passed.
    pub fn tick(&mut self, cluster: &mut Cluster) {
        let (queue, snapshot) = (&mut self.queue, &mut self.snapshot);
        self.timers.tick(queue, cluster, snapshot);
        self.throttle.tick();
        self.bindings.expire(queue, cluster);
        self.schedulers.tick(cluster);
        self.preemption.tick(cluster.now);
        self.displaced.tick(queue, cluster, snapshot);
        self.idle.tick(&cluster.cache);
        self.missed.tick(cluster);
        self.stuck.tick(cluster, snapshot);
    }

    /// Requeues the pods that wait and lie at or below one of these namespaces.
    pub fn requeue_below(&self, namespaces: &BTreeSet<String>, cluster: &mut Cluster) {
        let waits = |it: &Phase| it.reason().is_some() || it.awaits_budgets();
        let below = self.queue.in_phase(waits).filter(|pod| {
            let lineage = cluster.quotas.tenants().lineage(&pod.namespace);
            lineage.iter().any(|name| namespaces.contains(*name))
        });
        cluster.work.requeue(below);
    }

    pub fn requeue_awaiting_budgets(&self, cluster: &mut Cluster) {
        let pods = self.queue.in_phase(Phase::awaits_budgets);
        cluster.work.requeue(pods);
    }

    pub fn requeue_waiting(&self, cluster: &mut Cluster) {
        let pods = self.queue.waiting().map(|(pod, _)| pod);
        cluster.work.requeue(pods);
    }

    pub fn stats(&mut self, cluster: &Cluster) -> Stats {
        Stats {
            has_listed: cluster.cache.has_synced,
            waiting: self.queue.summary(&cluster.cache),
            allocations: take(&mut self.allocations),
        }
    }

    #[cfg(test)]
    pub fn phase(&self, pod: &Key) -> Option<&Phase> {
        Some(self.queue.get(pod)?.phase())
    }

    #[cfg(test)]
    pub fn preemption_debt(&self) -> usize {
        self.preemption.debt()
    }
}

//! Which of the pods that wait for room are worth trying again, like kube-scheduler's queueing hints.
//!
//! A waiting pod costs nothing until something changes that might help it.

use std::collections::{BTreeSet, HashSet};
use std::time::{Duration, Instant};

use aliquot_allocator::NodeId;

use super::phase::{Phase, Waiting};
use super::queue::Queue;
use super::throttle::Throttle;
use crate::cluster::Cluster;
use crate::model::Key;
use crate::snapshot::{Hold, Snapshot};

/// Any pod anywhere may matter to a pod with affinity, so such changes are looked at in batches.
const NEIGHBOURS_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Timers {
    /// When the last of those batches was, and the cache's version of neighbours then.
    neighbours_seen: Option<(Instant, u64)>,
}

impl Timers {
    /// Requeues the pods whose time has come. Among them is the one whose explanation is the most out
    /// of date: one at a time keeps a short queue's fresh, and a long queue's writes few.
    pub fn tick(&mut self, queue: &Queue, cluster: &mut Cluster, snapshot: &Snapshot) {
        let (now, version) = (cluster.now, cluster.cache.neighbours_version);
        let have_neighbours_changed = (self.neighbours_seen)
            .is_none_or(|(at, seen)| seen != version && at + NEIGHBOURS_INTERVAL <= now);
        if have_neighbours_changed {
            self.neighbours_seen = Some((now, version));
        }
        let due = queue.waiting().filter(|(_, Waiting { diagnosis, .. })| {
            (have_neighbours_changed && diagnosis.depends_on_neighbours)
                || diagnosis.until.is_some_and(|until| until <= now)
        });
        let latest = snapshot.version();
        let outdated = queue.waiting().filter(|(_, it)| it.tried_at < latest);
        let oldest = outdated.min_by_key(|(_, it)| it.tried_at);
        cluster.work.requeue(due.chain(oldest).map(|(pod, _)| pod));

        // A node that has gone is never opened, so its preemptors have to be found here.
        let is_lost = |pod: &&Key| {
            (snapshot.holds.of(pod)).is_none_or(|it| snapshot.nodes.id(&it.node).is_none())
        };
        (cluster.work).requeue(queue.in_phase(has_preempted).filter(is_lost));

        if cluster.ledgers.fence.is_slow(now) {
            let untold =
                queue.in_phase(|it| matches!(it, Phase::AwaitingBudgets { is_told: false }));
            let tenants = cluster.quotas.tenants();
            (cluster.work).requeue(untold.filter(|pod| tenants.is_active(&pod.namespace)));
        }
    }
}

fn has_preempted(phase: &Phase) -> bool {
    matches!(phase, Phase::Preempting(_) | Phase::AwaitingNode)
}

/// The pods that have preempted on `node`.
pub fn preemptors_on<'a>(
    node: &str,
    queue: &'a Queue,
    snapshot: &'a Snapshot,
) -> impl Iterator<Item = &'a Key> {
    let holders = snapshot.holds.on(node).map(|(pod, _)| pod);
    holders.filter(|pod| queue.get(pod).is_some_and(|it| has_preempted(it.phase())))
}

/// Gives other waiting pods their turn at a released hold's GPUs, before any of lower priority.
pub fn pass_on(hold: &Hold, queue: &Queue, cluster: &mut Cluster, snapshot: &mut Snapshot) {
    snapshot.open(&hold.node);
    let waiting = queue.waiting();
    let next = waiting.filter(|(_, it)| it.diagnosis.is_next_to_hold);
    let next = next.filter_map(|(pod, _)| Some((cluster.cache.pod(pod)?.order(), pod)));
    let next = BTreeSet::from_iter(next).into_iter().take(hold.gpus.len());
    cluster.work.requeue(next.map(|(_, pod)| pod));
}

/// The waiting pods whose GPUs, CPU and memory would fit one of the `opened` nodes.
pub fn fitting(
    opened: &[NodeId],
    queue: &Queue,
    throttle: &mut Throttle,
    cluster: &Cluster,
    snapshot: &mut Snapshot,
) -> HashSet<Key> {
    if opened.is_empty() {
        return HashSet::new();
    }
    let allocator = &mut snapshot.allocator;
    allocator.take_effort();
    let fitting = queue.waiting().filter(|(key, waiting)| {
        let pod = cluster.cache.pod(key);
        if !pod.is_some_and(|pod| throttle.admits(pod)) {
            return false;
        }
        let fits = allocator.place_among(&waiting.requests.pod, opened, |_| true);
        let effort = allocator.take_effort();
        throttle.charge(key, effort.steps);
        fits.is_some() || effort.unfinished
    });
    fitting.map(|(pod, _)| pod.clone()).collect()
}

/// The waiting pods that freed quota may help. This also requeues the pods that hold GPUs which they
/// may no longer be able to afford.
pub fn limited(queue: &Queue, cluster: &mut Cluster, snapshot: &Snapshot) -> Vec<Key> {
    let (trend, waiting) = (cluster.quotas.take_trend(), queue.waiting());
    let limited = waiting.filter(|(_, it)| !it.remaining.is_unlimited());
    if trend.has_risen {
        let poorer = Vec::from_iter(limited.clone().filter(|(pod, it)| {
            let now = || cluster.remaining(pod, &it.requests);
            snapshot.holds.of(pod).is_some() && !it.remaining.is_within(&now())
        }));
        cluster.work.requeue(poorer.iter().map(|(pod, _)| *pod));
    }
    let helped = trend.has_fallen.then_some(limited).into_iter().flatten();
    helped.map(|(pod, _)| pod.clone()).collect()
}

/// Whether more quota remains than when the waiting pod was last tried, and enough of what it lacked.
pub fn has_more_quota(pod: &Key, queue: &Queue, cluster: &Cluster) -> bool {
    let Some(waiting) = queue.get(pod).and_then(|it| it.phase().waiting()) else {
        return false;
    };
    let now = cluster.remaining(pod, &waiting.requests);
    let is_left = |(measure, needed): &(_, u64)| now.get(measure).is_none_or(|it| it >= *needed);
    !now.is_within(&waiting.remaining) && waiting.diagnosis.short_of.as_ref().is_none_or(is_left)
}

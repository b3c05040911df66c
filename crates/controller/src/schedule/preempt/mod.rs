//! Finds the node on which making room for a pod does the least harm.
//!
//! A plan is made afresh in each of its pod's scheduling cycles. Pods that are leaving cost a plan
//! nothing, so that evicts nobody more, and a new leader needs only the pod's `nominatedNodeName`.
//! Once such a pod is past its deadline, the plan does without it.

mod victims;

use std::collections::HashSet;
use std::time::Instant;

use aliquot_allocator::NodeId;

pub use self::victims::Candidate;
use self::victims::{NoCandidate, Patience, Rank, VictimSearch};
use super::search::{Pending, Search};
use crate::cache::Cache;
use crate::cluster::Cluster;
use crate::model::{Pod, Reason, Termination};
use crate::snapshot::Snapshot;

/// The work that each tick allows to preemption. The unit is one question to the allocator about one node.
const WORK_PER_TICK: usize = 1000;

/// How far ahead of the ticks pods' first searches may get, so that a job's pods preempt together.
const CREDIT: usize = 16 * WORK_PER_TICK;

/// What a search costs even if it asks about no node.
const LEAST_WORK: usize = 20;

/// No tick can pay for more searches than this.
pub const MOST_SEARCHES_PER_TICK: usize = WORK_PER_TICK / LEAST_WORK;

/// A search that has done this much tries no further node. It covers 5,000 with ordinary claims.
const MOST_WORK: usize = 20_000;

/// One pass over the cluster costs a unit of work for this many nodes.
const NODES_PER_UNIT: usize = 50;

/// How many nodes' candidates are compared.
const MOST_CANDIDATES: usize = 16;

#[derive(Default)]
pub struct Preemption {
    /// The work that ticks have yet to pay for.
    debt: usize,
    /// Counts the changes outside the snapshot, any of which might let a search succeed.
    changes: u64,
    /// When the first backoff ends that has kept a search from evicting.
    alarm: Option<Instant>,
    /// The nodes that report an idle grant.
    with_idle: HashSet<String>,
}

/// How one pod's last search for a candidate went.
#[derive(Default)]
pub struct LastSearch {
    /// The node on which it found one.
    node: Option<String>,
    /// The version of the cluster, if it found none.
    pub failed_at: Option<u64>,
    pub failure: NoCandidate,
}

/// The lowest rank of a node's pods with claims, and the node. That is `None` if room may come
/// free there without any eviction.
type PotentialNode = (Option<Rank>, NodeId);

impl LastSearch {
    pub fn succeeded_on(node: &str) -> Self {
        Self {
            node: Some(node.into()),
            ..Self::default()
        }
    }

    /// What the search adds to the reason why the pod has no room.
    pub fn explain(&self, pod: &Pod, may_evict: bool) -> &'static str {
        match self.failure {
            _ if pod.replaces_idle => {
                ". It replaces a pod that was evicted for being idle, so it evicts nobody and is \
                 served last; to end that, delete it, or its annotation aliquot.dev/replaces-idle-pod"
            }
            _ if !may_evict => {
                ". It evicts nobody for a while, because its last evictions did not start it"
            }
            NoCandidate::NoRoom => "",
            NoCandidate::Protected => {
                ". Evicting pods that are idle or of lower priority would make room, \
                 but a PodDisruptionBudget does not allow it"
            }
        }
    }
}

impl Preemption {
    pub fn note_change(&mut self) {
        self.changes += 1;
    }

    pub fn observe_ledger(&mut self, node: &str, cluster: &Cluster) {
        match cluster.ledgers.of(node).reports_any_idle() {
            true => self.with_idle.insert(node.into()),
            false => self.with_idle.remove(node),
        };
    }

    /// Whether any pod is idle, or below this priority.
    pub fn may_have_victims(&self, priority: i32, cache: &Cache) -> bool {
        !self.with_idle.is_empty() || cache.pods_by_node.has_any_below(priority)
    }

    /// An idle pod has agreed to give way, so it does so whatever the other's `preemptionPolicy`.
    pub fn may_evict_for(&self, pod: &Pod) -> bool {
        !pod.replaces_idle && (pod.preempts || !self.with_idle.is_empty())
    }

    pub fn tick(&mut self, now: Instant) {
        self.debt = self.debt.saturating_sub(WORK_PER_TICK);
        self.changes += u64::from(self.alarm.take_if(|at| *at <= now).is_some());
    }

    #[cfg(test)]
    pub fn debt(&self) -> usize {
        self.debt
    }

    /// Whether this tick has work left for the pod's next search.
    pub fn can_afford(&self, last: &LastSearch) -> bool {
        self.debt < last.failed_at.map_or(CREDIT, |_| WORK_PER_TICK)
    }

    /// This number changes whenever a search might end differently.
    pub fn version(&self, snapshot: &Snapshot) -> u64 {
        snapshot.version() + self.changes
    }

    /// How to make room for a pod that has none. A pod stays with its node for as long as it can.
    pub fn find(
        &mut self,
        pending: Pending<'_>,
        last: &mut LastSearch,
        snapshot: &mut Snapshot,
    ) -> Option<Candidate> {
        if !may_preempt(pending, snapshot) {
            return None;
        }
        let (pod, cache) = (pending.pod, &pending.cluster.cache);
        let outranks = self.may_evict_for(pod) && self.may_have_victims(pod.priority, cache);
        if !outranks {
            last.failure = NoCandidate::NoRoom;
        }
        let may_have_evicted = pod.preempts || pod.was_told(Reason::Preempting);
        let nominated = || pod.nominated.clone().filter(|_| may_have_evicted);
        let node = last.node.take().or_else(nominated);
        let id = node.and_then(|node| snapshot.nodes.id(&node));
        let there = id.and_then(|id| self.among(vec![(None, id)], pending, snapshot).ok());
        let looks_further = there.as_ref().is_none_or(|it| it.is_doubtful);
        if looks_further && outranks && last.failed_at.is_none() && self.can_afford(last) {
            return self.search(pending, last, snapshot).or(there);
        }
        there
    }

    /// Searches the whole cluster, and notes in `last` how that went.
    pub fn search(
        &mut self,
        pending: Pending<'_>,
        last: &mut LastSearch,
        snapshot: &mut Snapshot,
    ) -> Option<Candidate> {
        let size = snapshot.nodes.iter().len();
        self.debt += LEAST_WORK + size / NODES_PER_UNIT;
        let mut found = Err(NoCandidate::NoRoom);
        if may_preempt(pending, snapshot)
            && Search::new(pending, snapshot).is_some_and(|mut it| it.could_ever_fit())
        {
            self.debt += size / 10;
            let nodes = potential_nodes(pending.pod, pending.cluster, snapshot);
            found = self.among(nodes, pending, snapshot);
        }
        let pause_ends = pending.backoff.next_lapse(pending.cluster.now);
        self.alarm = self.alarm.into_iter().chain(pause_ends).min();
        *last = match &found {
            Ok(candidate) => LastSearch::succeeded_on(snapshot.nodes.name(candidate.node)),
            Err(failure) => LastSearch {
                node: None,
                failed_at: Some(self.version(snapshot)),
                failure: *failure,
            },
        };
        found.ok()
    }

    fn among(
        &mut self,
        mut nodes: Vec<PotentialNode>,
        pending: Pending<'_>,
        snapshot: &mut Snapshot,
    ) -> Result<Candidate, NoCandidate> {
        let search = Search::new(pending, snapshot).ok_or(NoCandidate::NoRoom)?;
        nodes.retain(|(_, id)| search.may_preempt_on(*id));
        let usual = self.best(&nodes, Patience::Usual, pending, snapshot);
        if usual.as_ref().is_ok_and(|it| !it.has_slow_victim) {
            return usual;
        }
        // A victim that may take long is no better than a slow pod that is on its way already.
        let (mut slow, ledgers) = (nodes.clone(), &pending.cluster.ledgers);
        slow.retain(|(_, id)| ledgers.has_deadlines(snapshot.nodes.name(*id)));
        let Ok(mut patient) = self.best(&slow, Patience::Patient, pending, snapshot) else {
            return usual;
        };
        patient.is_doubtful = true;
        let quick = usual.and_then(|_| self.best(&nodes, Patience::Quick, pending, snapshot));
        Ok(quick.unwrap_or(patient))
    }

    fn best(
        &mut self,
        nodes: &[PotentialNode],
        patience: Patience,
        pending: Pending<'_>,
        snapshot: &mut Snapshot,
    ) -> Result<Candidate, NoCandidate> {
        let (mut found, mut failure, mut work) = (Vec::new(), NoCandidate::NoRoom, 0);
        for &(lowest, id) in nodes {
            let is_unbeatable =
                |it: &Candidate| !it.is_doubtful && it.harm.count <= 1 && it.harm.highest <= lowest;
            if found.len() == MOST_CANDIDATES || work > MOST_WORK || found.iter().any(is_unbeatable)
            {
                break;
            }
            // In a busy cluster, nodes that pods are leaving would fill the list by themselves.
            if lowest.is_none() && found.len() >= MOST_CANDIDATES / 2 {
                continue;
            }
            match VictimSearch::new(id, pending, patience, snapshot, &mut work).run() {
                Ok(candidate) => found.push(candidate),
                Err(here) => failure = failure.max(here),
            }
        }
        self.debt += work;
        let best =
            (found.into_iter()).min_by_key(|it| (it.is_doubtful, it.harm, it.ready.is_none()));
        best.ok_or(failure)
    }
}

fn may_preempt(pending: Pending<'_>, snapshot: &Snapshot) -> bool {
    let (pod, cache) = (pending.pod, &pending.cluster.cache);
    // A pod that is about to give claims back is not yet asking for all that it needs.
    let asks_for_all = pod.node.is_some() || cache.own_claims(pod).is_empty();
    // Room is made for a shared claim once, not for each of its pods.
    let pending = pod.claim_keys().filter(|it| cache.allocation(it).is_none());
    let mut sharers = pending.flat_map(|claim| cache.consumers(claim));
    !pod.replaces_idle && asks_for_all && !sharers.any(|it| snapshot.holds.is_preemptor(&it.key))
}

/// The nodes that have a pod that `preemptor` may evict, or where room may come free. The likeliest come first.
fn potential_nodes(preemptor: &Pod, cluster: &Cluster, snapshot: &Snapshot) -> Vec<PotentialNode> {
    let Cluster { cache, ledgers, .. } = cluster;
    let mut nodes = Vec::from_iter(snapshot.nodes.iter().filter_map(|(node, id)| {
        let (mut has_lower, mut lowest) = (false, Some(Rank::AtWork(i32::MAX)));
        let has_idle = ledgers.of(node).reports_any_idle();
        for (key, pod) in cache.pods_by_node.on(node) {
            let rank = Rank::of(&pod.info, has_idle && cluster.is_idle(key));
            has_lower |= pod.info.is_terminating() || rank.gives_way_to(preemptor, &pod.info);
            if pod.info.has_claims {
                let stays = pod.info.termination(cache.time_of_day) != Some(Termination::OnTime);
                lowest = lowest.min(stays.then_some(rank));
            }
        }
        // A grant may have lost its pod, or another preemptor may be freeing more than it needs.
        let is_changing = !ledgers.of(node).is_idle()
            || ledgers.awaits_release(node, cache)
            || (snapshot.holds.on(node)).any(|(_, hold)| hold.planned.is_some());
        (has_lower || is_changing).then_some((lowest.filter(|_| !is_changing), id))
    }));
    nodes.sort_unstable();
    nodes
}

//! Finds the victims on one node.
//!
//! It evicts every pod up to some rank in a trial, and then reprieves all that it can. That leaves
//! no needless victim, but how few it leaves depends on who is reprieved first, so several orders are
//! tried. The allocator itself judges every step.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use aliquot_allocator::{NodeId, Placement};
use aliquot_api::GpuUuid;

use crate::evict::Protection;
use crate::model::{Pod, PodInfo, PodOnNode, Termination};
use crate::schedule::filter::{Filter, fits_beside};
use crate::schedule::search::Pending;
use crate::schedule::trial::{Fate, Plan, Trial};
use crate::snapshot::Snapshot;

/// A hard question counts as one more unit of work for each of this many of the allocator's steps.
const STEPS_PER_UNIT: usize = 5000;

/// A way to make room for a pod on one node.
pub struct Candidate {
    pub node: NodeId,
    pub plan: Plan,
    /// Where the pod fits already, beside what other preemptors are to get.
    pub ready: Option<Placement>,
    /// A victim has a long grace period.
    pub has_slow_victim: bool,
    /// It waits for a slow pod, or has victims on a node that has failed to end another pod. Any
    /// other candidate is better.
    pub is_doubtful: bool,
    pub harm: Harm,
}

/// What a set of victims costs. The least is best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Harm {
    pub highest: Option<Rank>,
    at_work: usize,
    pub count: usize,
    sum_of_priorities: i64,
}

/// How much a pod is worth keeping. The lowest go first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    Idle,
    /// It has this priority.
    AtWork(i32),
}

impl Rank {
    pub fn of(pod: &PodInfo, is_idle: bool) -> Self {
        match is_idle {
            true => Self::Idle,
            false => Self::AtWork(pod.priority),
        }
    }

    /// Whether `preemptor` may evict `pod`, which has this rank.
    pub fn gives_way_to(self, preemptor: &Pod, pod: &PodInfo) -> bool {
        self == Self::Idle || (preemptor.preempts && pod.is_preemptible_by(preemptor.priority))
    }
}

/// Why a node has no candidate. Of several nodes' reasons, the pod's owner is told the greatest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum NoCandidate {
    #[default]
    NoRoom,
    /// It would have one but for PodDisruptionBudgets.
    Protected,
}

/// What a candidate may count on, where grace periods are long.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Patience {
    /// It may have any victim, and does without the pods that are slow to end.
    Usual,
    /// It has no victim with a long grace period, and does without the pods that are slow to end.
    Quick,
    /// It has no victim, and waits for the pods that are slow to end.
    Patient,
}

/// A pod that the preemptor may evict.
#[derive(derive_new::new)]
struct Preemptible<'a> {
    /// Its index among the node's pods.
    at: usize,
    pod: &'a PodOnNode,
    rank: Rank,
    protection: Protection<'a>,
    /// Each GPU that it keeps booked, with the MiB that it books there.
    #[new(default)]
    gpus: Vec<(&'a GpuUuid, u64)>,
}

/// In its methods, `evicted` has one flag for each of `pods`.
pub struct VictimSearch<'a, 'w> {
    trial: Trial<'a>,
    id: NodeId,
    preemptor: Pending<'a>,
    pods: Vec<Preemptible<'a>>,
    /// A pod or a grant here is overdue, so a victim may not end either.
    has_overdue: bool,
    /// Counts the questions to the allocator.
    work: &'w mut usize,
}

impl<'a, 'w> VictimSearch<'a, 'w> {
    pub fn new(
        id: NodeId,
        preemptor: Pending<'a>,
        patience: Patience,
        snapshot: &'a mut Snapshot,
        work: &'w mut usize,
    ) -> Self {
        let (pod, backoff, cluster) = (preemptor.pod, preemptor.backoff, preemptor.cluster);
        let mut trial = Trial::new(pod.priority, cluster, snapshot);
        let (cache, evictions, node) = (&cluster.cache, &cluster.evictions, trial.node(id));
        // The room would be of no use on a node whose ledger does not take the pod's grant.
        let may_evict = patience != Patience::Patient
            && backoff.may_evict(cluster.now)
            && cluster.ledgers.of(&node.node.name).failures().is_none();
        let filter =
            (pod.rules.as_ref()).map(|rules| Filter::new(rules, &pod.info, Vec::new(), cache));
        let (mut pods, mut has_overdue) = (Vec::new(), node.has_overdue_grant);
        let has_idle = cluster.ledgers.of(&node.node.name).reports_any_idle();
        for (at, other) in node.pods.iter_mut().enumerate() {
            let rank = Rank::of(&other.pod.info, has_idle && cluster.is_idle(other.key));
            let termination = other.pod.info.termination(cache.time_of_day);
            has_overdue |= termination == Some(Termination::Overdue);
            let is_leaving = match termination {
                Some(Termination::Slow) => patience == Patience::Patient,
                Some(Termination::Overdue) => false,
                Some(Termination::OnTime) | None => evictions.is_leaving(other.key, other.pod),
            };
            if is_leaving {
                other.fate = Fate::Leaves;
            } else if may_evict
                && other.is_bound
                && termination.is_none()
                && rank.gives_way_to(pod, &other.pod.info)
                && !(patience == Patience::Quick && other.pod.info.has_long_grace())
                && !evictions.is_refused(other.key, &other.pod.uid)
                && !filter.iter().any(|it| it.has_affinity_for(&other.pod.info))
            {
                other.fate = Fate::Evicted;
                let protection = evictions.protection(other.pod, cache);
                pods.push(Preemptible::new(at, other.pod, rank, protection));
            }
        }
        node.awaits_releases = true;
        for (grant, keepers) in node.released() {
            let booked = grant.requests.iter().filter(|request| !request.admin);
            let gpus = (booked.flat_map(|it| &it.gpus)).map(|(gpu, it)| (gpu, it.memory.as_mib()));
            for keeper in keepers {
                if let Ok(found) = pods.binary_search_by_key(&keeper.at, |it| it.at) {
                    pods[found].gpus.extend(gpus.clone());
                }
            }
        }
        Self {
            trial,
            id,
            preemptor,
            pods,
            has_overdue,
            work,
        }
    }

    pub fn run(mut self) -> Result<Candidate, NoCandidate> {
        let [everybody, nobody] = [true, false].map(|goes| vec![goes; self.pods.len()]);
        self.fit(&everybody).ok_or(NoCandidate::NoRoom)?;
        if let Some(placement) = self.fit(&nobody) {
            return Ok(self.without_victims(placement));
        }

        let orders = orders(&self.pods);
        for highest in BTreeSet::from_iter(self.pods.iter().map(|it| it.rank)) {
            let may_go = |it: &Preemptible<'_>| it.rank <= highest && !it.protection.is_total();
            let most = Vec::from_iter(self.pods.iter().map(may_go));
            if self.fit(&most).is_none() {
                continue;
            }
            let mut found = Vec::new();
            for order in &orders {
                let mut evicted = most.clone();
                let order = Vec::from_iter(order.iter().copied().filter(|at| most[*at]));
                self.reprieve(&order, &mut evicted);
                if self.is_within_budgets(&evicted) {
                    let (harm, placement) = (self.harm(&evicted), self.fit(&evicted));
                    found.extend(placement.map(|placement| (harm, evicted, placement)));
                }
                if found.last().is_some_and(|(harm, ..)| harm.count == 1) {
                    break;
                }
            }
            if let Some((_, evicted, placement)) = found.into_iter().min_by_key(|(harm, ..)| *harm)
            {
                return Ok(self.candidate(&evicted, placement));
            }
        }
        Err(NoCandidate::Protected)
    }

    /// The pods that are leaving anyway make enough room. It may even be there without them.
    fn without_victims(mut self, later: Placement) -> Candidate {
        let (nobody, node) = (vec![false; self.pods.len()], self.trial.node(self.id));
        node.awaits_releases = false;
        node.pods.iter_mut().for_each(|pod| pod.fate = Fate::Stays);
        let name = &node.node.name;
        let ledger = self.trial.cluster.ledgers.of(name);
        // The node has to let go of an earlier grant of the preemptor's own claim first.
        let has_own_grant =
            (self.preemptor.requests.pod.claims.iter()).any(|it| ledger.has(&it.claim.uid));
        let now = self.fit(&nobody);
        Candidate {
            ready: now.clone().filter(|_| !has_own_grant),
            ..self.candidate(&nobody, now.unwrap_or(later))
        }
    }

    fn candidate(mut self, evicted: &[bool], placement: Placement) -> Candidate {
        self.set_fates(evicted);
        self.trial.assume(self.preemptor.pod, placement);
        let has_slow_victim = self.victims(evicted).any(|it| it.pod.info.has_long_grace());
        Candidate {
            node: self.id,
            ready: None,
            has_slow_victim,
            is_doubtful: self.has_overdue && evicted.contains(&true),
            harm: self.harm(evicted),
            plan: self.trial.into_plan(),
        }
    }

    /// Reprieves each of `group` in turn if the pod still fits, and whole halves at once where it can.
    fn reprieve(&mut self, group: &[usize], evicted: &mut [bool]) {
        group.iter().for_each(|at| evicted[*at] = false);
        if self.fit(evicted).is_some() {
            return;
        }
        group.iter().for_each(|at| evicted[*at] = true);
        if group.len() > 1 {
            let (first, second) = group.split_at(group.len() / 2);
            self.reprieve(first, evicted);
            self.reprieve(second, evicted);
        }
    }

    fn victims(&self, evicted: &[bool]) -> impl Iterator<Item = &Preemptible<'a>> + Clone {
        (self.pods.iter().zip(evicted)).filter_map(|(pod, goes)| goes.then_some(pod))
    }

    fn is_within_budgets(&self, evicted: &[bool]) -> bool {
        let protections = self.victims(evicted).map(|it| it.protection);
        protections.clone().all(|own| match own {
            Protection::Budget(_, most) => {
                protections.clone().filter(|it| *it == own).count() <= most
            }
            Protection::None | Protection::Several => true,
        })
    }

    fn harm(&self, evicted: &[bool]) -> Harm {
        let victims = || self.victims(evicted);
        Harm {
            highest: victims().map(|it| it.rank).max(),
            at_work: victims().filter(|it| it.rank != Rank::Idle).count(),
            count: victims().count(),
            sum_of_priorities: victims().map(|it| i64::from(it.pod.info.priority)).sum(),
        }
    }

    fn set_fates(&mut self, evicted: &[bool]) {
        let node = self.trial.node(self.id);
        for (pod, goes) in self.pods.iter().zip(evicted) {
            node.pods[pod.at].fate = if *goes { Fate::Evicted } else { Fate::Stays };
        }
    }

    fn fit(&mut self, evicted: &[bool]) -> Option<Placement> {
        self.set_fates(evicted);
        *self.work += 1;
        let (Pending { pod, requests, .. }, node) = (self.preemptor, self.trial.node(self.id));
        let others = node.remaining().filter(|(key, _)| **key != pod.key);
        let others = others.map(|(_, info)| info);
        fits_beside(&pod.info, &pod.info.other_resources, node.node, others).ok()?;
        let (placement, steps) = self.trial.fit_on(requests, self.id);
        *self.work += steps / STEPS_PER_UNIT;
        placement
    }
}

/// Orders in which to reprieve the pods. Those that come last are the likeliest victims.
fn orders(pods: &[Preemptible<'_>]) -> Vec<Vec<usize>> {
    let memory = |at: usize| pods[at].gpus.iter().map(|(_, mib)| mib).sum::<u64>();
    let first_gpu = |at: usize| pods[at].gpus.first().map(|(gpu, _)| *gpu);
    let seniority = |at: usize| (Reverse(pods[at].pod.info.priority), pods[at].pod.created);

    // One large pod frees as much as several small ones.
    let mut by_size = Vec::from_iter(0..pods.len());
    by_size.sort_by_key(|at| {
        let info = &pods[*at].pod.info;
        (info.cpu_millis, info.memory_bytes, seniority(*at))
    });

    // The GPUs with the fewest pods are the cheapest to empty. Pods without any make up the rest.
    let mut by_gpu = BTreeMap::<_, Vec<usize>>::new();
    for at in &by_size {
        by_gpu.entry(first_gpu(*at)).or_default().push(*at);
    }
    let without_gpus = by_gpu.remove(&None).unwrap_or_default();
    let mut by_gpu: Vec<_> = by_gpu.into_values().collect();
    for sharers in &mut by_gpu {
        sharers.sort_by_key(|at| memory(*at));
    }
    by_gpu.sort_by_key(|sharers| {
        let all = sharers.iter().copied();
        let booked: u64 = all.clone().map(memory).sum();
        (Reverse(sharers.len()), booked, all.map(seniority).min())
    });
    let fullest_first = [by_gpu.concat(), without_gpus].concat();

    let putting_last = |order: &[usize], is_last: &dyn Fn(&Preemptible<'_>) -> bool| {
        let mut order = order.to_vec();
        order.sort_by_key(|at| is_last(&pods[*at]));
        order
    };
    let mut orders = vec![fullest_first.clone(), by_size];
    // A share needs only part of one GPU, and that may be any.
    for gpu in BTreeSet::from_iter(pods.iter().flat_map(|c| &c.gpus).map(|(gpu, _)| gpu)) {
        let is_there = |c: &Preemptible<'_>| c.gpus.iter().any(|(other, _)| other == gpu);
        orders.push(putting_last(&fullest_first, &is_there));
    }
    for order in &mut orders {
        order.sort_by_key(|at| pods[*at].rank == Rank::Idle);
    }
    if pods.iter().any(|c| c.protection != Protection::None) {
        let within_budgets =
            |order: &Vec<usize>| putting_last(order, &|c| c.protection == Protection::None);
        let more: Vec<_> = orders.iter().map(within_budgets).collect();
        orders.extend(more);
    }
    orders
}

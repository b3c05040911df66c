//! Finds the victims on one node.
//!
//! It supposes that every candidate up to some priority has gone, and then spares all whom it can.
//! That leaves no needless victim, but how few it leaves depends on who is spared first, so several
//! orders are tried. The allocator itself judges every step.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use aliquot_allocator::{Cluster, Placement, Pod};

use super::Plan;
use super::departures::has_long_grace;
use super::protection::Cover;
use super::scene::{Candidate, Gone, Scene};
use crate::objects::PodRef;

/// A hard question counts as a unit of work more for each of this many of the allocator's steps.
const STEPS_PER_UNIT: usize = 5000;

/// Why a node has no plan. The greater says more.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Miss {
    #[default]
    NoRoom,
    /// It would have one but for PodDisruptionBudgets.
    Protected,
}

impl Miss {
    /// What it adds to the reason why the pod has no room.
    pub fn explain(self) -> &'static str {
        match self {
            Self::NoRoom => "",
            Self::Protected => {
                ". Evicting pods of lower priority would make room, \
                 but a PodDisruptionBudget does not allow it"
            }
        }
    }
}

/// Questions to the allocator about one pod.
pub struct Trials<'a> {
    cluster: &'a mut Cluster,
    ask: &'a Pod,
    pub work: usize,
}

impl<'a> Trials<'a> {
    pub fn new(cluster: &'a mut Cluster, ask: &'a Pod) -> Self {
        Self {
            cluster,
            ask,
            work: 0,
        }
    }

    pub fn plan(&mut self, scene: &Scene<'_>) -> Result<Plan, Miss> {
        let candidates = &scene.candidates;
        let nobody = vec![false; candidates.len()];
        if !self.fits(scene, &vec![true; candidates.len()]) {
            return Err(Miss::NoRoom);
        }
        if let Some(mut plan) = self.evicting(scene, &nobody) {
            if let Some(now) = self.place(scene, Gone::Nobody) {
                (plan.placement, plan.is_ready) = (now, !scene.has_own_grant);
            }
            return Ok(plan);
        }

        let orders = orders(candidates);
        let ceilings = BTreeSet::from_iter(candidates.iter().map(|c| c.pod.profile.priority));
        for ceiling in ceilings {
            let may_go =
                |c: &Candidate<'_>| c.pod.profile.priority <= ceiling && !c.cover.is_total();
            let most: Vec<_> = candidates.iter().map(may_go).collect();
            if !self.fits(scene, &most) {
                continue;
            }
            let mut plans = Vec::<Plan>::new();
            for order in &orders {
                let mut evicted = most.clone();
                let order: Vec<_> = order.iter().copied().filter(|at| most[*at]).collect();
                self.spare(scene, &order, &mut evicted);
                plans.extend(self.evicting(scene, &evicted));
                if plans.last().is_some_and(|plan| plan.victims.len() == 1) {
                    break;
                }
            }
            if let Some(best) = plans.into_iter().min_by_key(|plan| plan.harm) {
                return Ok(best);
            }
        }
        Err(Miss::Protected)
    }

    /// Spares each of `group` in turn if the pod still fits, and whole halves at once where it can.
    fn spare(&mut self, scene: &Scene<'_>, group: &[usize], evicted: &mut [bool]) {
        group.iter().for_each(|at| evicted[*at] = false);
        if self.fits(scene, evicted) {
            return;
        }
        group.iter().for_each(|at| evicted[*at] = true);
        if group.len() > 1 {
            let (first, second) = group.split_at(group.len() / 2);
            self.spare(scene, first, evicted);
            self.spare(scene, second, evicted);
        }
    }

    /// `None` if that makes no room, or takes more pods than some budget allows.
    fn evicting(&mut self, scene: &Scene<'_>, evicted: &[bool]) -> Option<Plan> {
        let victims = scene.candidates.iter().zip(evicted);
        let victims = victims.filter_map(|(candidate, goes)| goes.then_some(candidate));
        for victim in victims.clone() {
            if let Cover::Budget(_, allowed) = victim.cover
                && victims.clone().filter(|v| v.cover == victim.cover).count() > allowed
            {
                return None;
            }
        }
        let priorities = victims.clone().map(|victim| victim.pod.profile.priority);
        let has_slow_victim = victims.clone().any(|v| has_long_grace(&v.pod.profile));
        let victims = victims.map(|victim| PodRef {
            key: victim.key.clone(),
            uid: victim.pod.uid.to_string(),
        });
        Some(Plan {
            placement: self.place(scene, Gone::LeaversAnd(evicted))?,
            victims: victims.collect(),
            is_ready: false,
            has_slow_victim,
            is_doubtful: scene.has_overdue && evicted.contains(&true),
            harm: (
                priorities.clone().max(),
                priorities.clone().count(),
                priorities.map(i64::from).sum(),
            ),
        })
    }

    fn fits(&mut self, scene: &Scene<'_>, evicted: &[bool]) -> bool {
        self.place(scene, Gone::LeaversAnd(evicted)).is_some()
    }

    fn place(&mut self, scene: &Scene<'_>, gone: Gone<'_>) -> Option<Placement> {
        if !scene.has_the_rest(gone) {
            self.work += 1;
            return None;
        }
        let before = self.cluster.steps();
        let supposed = scene.suppose(self.cluster.gpus(scene.id), gone);
        let placement = self.cluster.place_if(self.ask, scene.id, supposed);
        self.work += 1 + (self.cluster.steps() - before) / STEPS_PER_UNIT;
        placement
    }
}

/// Orders in which to spare the candidates. Those who come last are the likeliest victims.
fn orders(candidates: &[Candidate<'_>]) -> Vec<Vec<usize>> {
    let memory = |at: usize| candidates[at].gpus.iter().map(|(_, mib)| mib).sum::<u64>();
    let first_gpu = |at: usize| candidates[at].gpus.first().map(|(gpu, _)| *gpu);
    let seniority = |at: usize| {
        let pod = candidates[at].pod;
        (Reverse(pod.profile.priority), pod.created)
    };

    // One large pod frees as much as several small ones.
    let mut by_size = Vec::from_iter(0..candidates.len());
    by_size.sort_by_key(|at| {
        let profile = &candidates[*at].pod.profile;
        (profile.cpu_millis, profile.memory_bytes, seniority(*at))
    });

    // The GPUs with the fewest pods are the cheapest to empty. Pods without any make up the rest.
    let mut crowds = BTreeMap::<_, Vec<usize>>::new();
    for at in &by_size {
        crowds.entry(first_gpu(*at)).or_default().push(*at);
    }
    let without_gpus = crowds.remove(&None).unwrap_or_default();
    let mut crowds: Vec<_> = crowds.into_values().collect();
    for crowd in &mut crowds {
        crowd.sort_by_key(|at| memory(*at));
    }
    crowds.sort_by_key(|crowd| {
        let all = crowd.iter().copied();
        let booked: u64 = all.clone().map(memory).sum();
        (Reverse(crowd.len()), booked, all.map(seniority).min())
    });
    let by_crowd = [crowds.concat(), without_gpus].concat();

    let putting_last = |order: &[usize], is_last: &dyn Fn(&Candidate<'_>) -> bool| {
        let mut order = order.to_vec();
        order.sort_by_key(|at| is_last(&candidates[*at]));
        order
    };
    let mut orders = vec![by_crowd.clone(), by_size];
    // A share needs only part of one GPU, and that may be any.
    for gpu in BTreeSet::from_iter(candidates.iter().flat_map(|c| &c.gpus).map(|(gpu, _)| gpu)) {
        let is_there = |c: &Candidate<'_>| c.gpus.iter().any(|(other, _)| other == gpu);
        orders.push(putting_last(&by_crowd, &is_there));
    }
    if candidates.iter().any(|c| c.cover != Cover::None) {
        let within_budgets = |order: &Vec<usize>| putting_last(order, &|c| c.cover == Cover::None);
        let more: Vec<_> = orders.iter().map(within_budgets).collect();
        orders.extend(more);
    }
    orders
}

//! The phase of each pod that is not yet running with its GPUs, and what else is remembered of it.

use std::collections::{HashMap, HashSet};
use std::mem::{replace, take};

use super::backoff::Backoff;
use super::nomination::Nomination;
use super::phase::{Binding, Phase, Waiting};
use super::preempt::LastSearch;
use super::search::Pending;
use crate::cache::Cache;
use crate::cluster::Cluster;
use crate::model::{ClaimState, Key, Pod};
use crate::telemetry::WaitingPods;

#[derive(Default)]
pub struct Queue {
    /// The pods that wait for room. They are kept apart because most decisions look at each.
    waiting: HashMap<Key, Box<QueuedPod>>,
    others: HashMap<Key, Box<QueuedPod>>,
    /// The lowest priority of any pod that has asked for GPUs. Such a pod need hold none.
    lowest_priority: Option<i32>,
    /// This is kept until one of the pods that it counts moves.
    summary: Option<WaitingPods>,
}

#[derive(Default)]
pub struct QueuedPod {
    phase: Phase,
    pub backoff: Backoff,
    pub nomination: Nomination,
    pub last_search: LastSearch,
    /// The allocator has counted the pod into the mix of requests that it keeps room for.
    pub is_learned: bool,
}

impl QueuedPod {
    pub fn phase(&self) -> &Phase {
        &self.phase
    }

    pub fn binding_mut(&mut self) -> Option<(&mut Binding, &Backoff)> {
        match &mut self.phase {
            Phase::Binding(binding) => Some((binding, &self.backoff)),
            _ => None,
        }
    }
}

impl Queue {
    /// Takes the pod out, for a scheduling cycle or for good.
    pub fn pop(&mut self, pod: &Key) -> (Phase, Box<QueuedPod>) {
        let queued = self.waiting.remove(pod).or_else(|| self.others.remove(pod));
        let mut queued = queued.unwrap_or_default();
        self.summary.take_if(|_| queued.phase.reason().is_some());
        (take(&mut queued.phase), queued)
    }

    /// Puts the pod back in its next phase. A bound pod with nothing left to do is forgotten.
    pub fn push(&mut self, pod: &Pod, phase: Phase, mut queued: Box<QueuedPod>) {
        self.summary.take_if(|_| phase.reason().is_some());
        let pods = match phase {
            Phase::Bound | Phase::Inactive if pod.node.is_some() && queued.backoff.is_empty() => {
                return;
            }
            Phase::Unschedulable(_) | Phase::Preempting(_) => &mut self.waiting,
            _ => &mut self.others,
        };
        queued.phase = phase;
        pods.insert(pod.key.clone(), queued);
    }

    pub fn get(&self, pod: &Key) -> Option<&QueuedPod> {
        Some(self.waiting.get(pod).or_else(|| self.others.get(pod))?)
    }

    /// A pod that is not in the queue is added as inactive.
    pub fn entry(&mut self, pod: &Key) -> &mut QueuedPod {
        match self.waiting.get_mut(pod) {
            Some(queued) => queued,
            None => self.others.entry(pod.clone()).or_default(),
        }
    }

    /// What is needed to try a pod again that waits for room.
    pub fn pending<'a>(
        &'a mut self,
        pod: &Key,
        cluster: &'a Cluster,
    ) -> Option<(Pending<'a>, &'a mut LastSearch)> {
        let (pod, queued) = (cluster.cache.pod(pod)?, self.waiting.get_mut(pod)?);
        let requests = &queued.phase.waiting()?.requests;
        let pending = Pending::new(pod, requests, &queued.backoff, cluster);
        Some((pending, &mut queued.last_search))
    }

    pub fn has_seen_below(&self, priority: i32) -> bool {
        self.lowest_priority.is_some_and(|lowest| lowest < priority)
    }

    /// Notes a pod's priority. Returns the waiting pods that had nobody to hold GPUs from until now.
    pub fn note_priority(&mut self, priority: i32) -> Vec<Key> {
        let lowest = self.lowest_priority.get_or_insert(priority);
        if *lowest <= priority {
            return Vec::new();
        }
        let before = replace(lowest, priority);
        let outranking = (self.waiting()).filter(|(_, it)| it.requests.pod.priority == before);
        outranking.map(|(pod, _)| pod.clone()).collect()
    }

    pub fn waiting(&self) -> impl Iterator<Item = (&Key, &Waiting)> + Clone {
        (self.waiting.iter()).filter_map(|(pod, queued)| Some((pod, queued.phase.waiting()?)))
    }

    /// The pods whose phase passes `test`.
    pub fn in_phase(&self, test: impl Fn(&Phase) -> bool) -> impl Iterator<Item = &Key> {
        let all = self.waiting.iter().chain(&self.others);
        all.filter_map(move |(pod, queued)| test(&queued.phase).then_some(pod))
    }

    /// The pods that do not wait for room.
    pub fn others_mut(&mut self) -> impl Iterator<Item = (&Key, &mut Box<QueuedPod>)> {
        self.others.iter_mut()
    }

    pub fn summary(&mut self, cache: &Cache) -> WaitingPods {
        let summary = self.summary.get_or_insert_with(|| {
            let (mut summary, mut counted) = (WaitingPods::default(), HashSet::new());
            for (key, queued) in self.waiting.iter().chain(&self.others) {
                let Some((reason, pod)) = queued.phase.reason().zip(cache.pod(key)) else {
                    continue;
                };
                summary.oldest = summary.oldest.into_iter().chain([pod.created]).min();
                for (key, claim) in cache.claims_of(pod) {
                    if matches!(claim.state, ClaimState::Pending(_)) && counted.insert(key) {
                        *summary.claims.entry(reason).or_default() += 1;
                    }
                }
            }
            summary
        });
        summary.clone()
    }
}

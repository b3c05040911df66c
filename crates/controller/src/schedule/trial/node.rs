//! One node as a trial has it.

use aliquot_allocator::{NodeOverride, Resources};
use aliquot_api::{GpuUuid, Grant, GrantedRequest};

use crate::cluster::Cluster;
use crate::ledger::daemons;
use crate::model::{Key, Node, Pod, PodInfo, PodOnNode};
use crate::snapshot::Holds;

pub struct TrialNode<'a> {
    pub node: &'a Node,
    /// In the order of their keys.
    pub pods: Vec<TrialPod<'a>>,
    /// The trial counts on the release of the grants that have lost their pods.
    pub awaits_releases: bool,
    /// One of those grants should have been released by now, so no trial counts on it.
    pub has_overdue_grant: bool,
    /// Each grant with the pods that keep it, or `None` if it stays whatever they do.
    grants: Vec<(&'a Grant, Option<Vec<Keeper>>)>,
    /// What other preemptors are to get, and what the trial has placed here.
    planned: Vec<Vec<GrantedRequest>>,
    assumed: Vec<&'a Pod>,
    /// The holds of the pods that have not preempted.
    holds: Vec<(GpuUuid, i32)>,
}

#[derive(derive_new::new)]
pub struct TrialPod<'a> {
    pub key: &'a Key,
    pub pod: &'a PodOnNode,
    pub is_bound: bool,
    pub fate: Fate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Stays,
    /// The pod is ending anyway, and the trial counts on its room.
    Leaves,
    Evicted,
}

pub struct Keeper {
    /// The pod's index in [`TrialNode::pods`].
    pub at: usize,
    /// If the pod were evicted, its replacement would join the claim before the pod had left it.
    hands_on: bool,
}

impl<'a> TrialNode<'a> {
    /// Preemptors below `priority` are left out, since they would have to give way.
    pub(super) fn new(node: &'a Node, priority: i32, holds: &Holds, cluster: &'a Cluster) -> Self {
        let (name, cache, ledgers) = (&node.name, &cluster.cache, &cluster.ledgers);
        let pods = cache.pods_by_node.on(name).filter_map(|(key, pod)| {
            let is_bound = cache.pod(key).is_none_or(|pod| pod.node.is_some());
            let gives_way = !is_bound && holds.is_preemptor(key) && pod.info.priority < priority;
            (!gives_way).then_some(TrialPod::new(key, pod, is_bound, Fate::Stays))
        });
        let (pods, mut has_overdue_grant) = (Vec::from_iter(pods), false);
        let mut keepers_of = |grant: &Grant| {
            let keepers = ledgers.pods_keeping(grant, name, cache)?;
            if keepers.is_empty() && ledgers.is_overdue(grant, name, cache) {
                has_overdue_grant = true;
                return None;
            }
            let claim = || cache.claim(&Key::from(&grant.claim));
            let keepers = keepers.into_iter().map(|pod| {
                let at = pods.binary_search_by_key(&&pod.key, |it| it.key).ok()?;
                let hands_on = pod.owner.is_some() && claim().is_some_and(|it| !it.generated);
                Some(Keeper { at, hands_on })
            });
            keepers.collect()
        };
        let grants = Vec::from_iter(ledgers.of(name).grants().map(|it| (it, keepers_of(it))));
        let holds = || holds.on(name).map(|(_, hold)| hold);
        let planned = holds().filter(|hold| hold.priority >= priority);
        let plain = holds().filter(|hold| hold.planned.is_none());
        Self {
            node,
            pods,
            awaits_releases: false,
            has_overdue_grant,
            grants,
            planned: planned.filter_map(|hold| hold.planned.clone()).collect(),
            assumed: Vec::new(),
            holds: plain.flat_map(|hold| hold.thresholds()).collect(),
        }
    }

    pub(super) fn assume(&mut self, pod: &'a Pod, requests: Vec<GrantedRequest>) {
        self.planned.push(requests);
        (self.assumed).extend((pod.node.as_ref() != Some(&self.node.name)).then_some(pod));
    }

    /// The pods that are still here.
    pub fn remaining(&self) -> impl Iterator<Item = (&'a Key, &'a PodInfo)> + Clone {
        let staying = self.pods.iter().filter(|it| it.fate == Fate::Stays);
        let assumed = self.assumed.iter().map(|pod| (&pod.key, &*pod.info));
        staying.map(|it| (it.key, &*it.pod.info)).chain(assumed)
    }

    /// The grants that have lost all their pods, with those pods.
    pub fn released(&self) -> impl Iterator<Item = (&'a Grant, &[Keeper])> {
        self.grants.iter().filter_map(|(grant, keepers)| {
            Some((*grant, keepers.as_deref().filter(|it| self.have_gone(it))?))
        })
    }

    fn have_gone(&self, keepers: &[Keeper]) -> bool {
        let has_gone = |keeper: &Keeper| match self.pods[keeper.at].fate {
            Fate::Stays => false,
            Fate::Leaves => true,
            Fate::Evicted => !keeper.hands_on,
        };
        (self.awaits_releases || !keepers.is_empty()) && keepers.iter().all(has_gone)
    }

    /// The node as the allocator is to see it. Only the hardware is taken from `gpus`.
    pub(super) fn as_override(&self, gpus: &aliquot_allocator::Node) -> NodeOverride {
        let kept = (self.grants.iter())
            .filter(|(_, it)| !it.as_ref().is_some_and(|it| self.have_gone(it)));
        let kept = kept.flat_map(|(grant, _)| &grant.requests);
        let (mut gpus, mut holds) = (gpus.with_only(kept.clone()), self.holds.clone());
        for requests in &self.planned {
            // Where a preemptor's room is not free yet, no one else may take the part that is.
            if gpus.book(requests).is_err() {
                let planned = requests.iter().flat_map(|request| request.gpus.keys());
                holds.extend(planned.map(|gpu| (gpu.clone(), i32::MAX)));
            }
        }
        let taken = self.remaining().map(|(_, info)| info.resources());
        let mut free = taken.fold(self.node.allocatable, Resources::saturating_sub);
        let daemons = daemons(kept.chain(self.planned.iter().flatten()));
        free.pods = free.pods.saturating_sub(daemons);
        NodeOverride { gpus, free, holds }
    }
}

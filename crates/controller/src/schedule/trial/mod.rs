//! A what-if transaction: evictions and placements on any number of nodes, under any budgets.
//!
//! Nothing outside a [`Trial`] changes while it lasts, and dropping it forgets all that it supposed.
//! It counts GPUs, CPU, memory and budgets; the caller's filter checks affinity and ports.

mod node;

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;

use aliquot_allocator::{NodeId, Placement};

pub use self::node::{Fate, TrialNode};
use crate::cluster::Cluster;
use crate::model::{EvictionCause, Key, Node, Pod, PodRef};
use crate::quota::{Barred, Limit};
use crate::request::Requests;
use crate::snapshot::{Hold, Snapshot};

#[derive(derive_new::new)]
pub struct Trial<'a> {
    /// What other preemptors are to get counts as taken, if their priority is at least this.
    priority: i32,
    pub cluster: &'a Cluster,
    snapshot: &'a mut Snapshot,
    /// This has only the nodes that the trial has touched.
    #[new(default)]
    nodes: BTreeMap<NodeId, TrialNode<'a>>,
    /// The nodes that may have changed since the allocator last saw them.
    #[new(default)]
    changed: BTreeSet<NodeId>,
    #[new(default)]
    placements: Vec<(Key, Placement)>,
}

pub struct Plan {
    pub victims: Vec<PodRef>,
    pub placements: Vec<(Key, Placement)>,
}

impl<'a> Trial<'a> {
    /// The caller may change the fates of the node's pods.
    pub fn node(&mut self, id: NodeId) -> &mut TrialNode<'a> {
        self.changed.insert(id);
        self.nodes.entry(id).or_insert_with(|| {
            let node = &self.cluster.cache.nodes[self.snapshot.nodes.name(id)];
            TrialNode::new(node, self.priority, &self.snapshot.holds, self.cluster)
        })
    }

    pub fn evict(&mut self, pod: &Pod) {
        let cached = &self.cluster.cache.nodes;
        let node = pod.node.as_ref().filter(|node| cached.contains_key(*node));
        if let Some(id) = node.and_then(|node| self.snapshot.nodes.id(node)) {
            let pods = self.node(id).pods.iter_mut();
            let same = pods.filter(|it| *it.key == pod.key);
            same.for_each(|it| it.fate = Fate::Evicted);
        }
    }

    /// Every limit on the pod's requests, with its usage as the trial has it.
    pub fn limits(&self, pod: &Pod, requests: &Requests) -> Result<Vec<Limit>, Barred> {
        let Cluster { cache, quotas, .. } = self.cluster;
        let mut limits = quotas.limits(pod, requests, cache)?;
        for limit in limits.iter_mut().filter(|limit| limit.is_shared()) {
            if !self.cluster.ledgers.fence.is_closed() {
                return Err(Barred::ForNow);
            }
            for (other, hold) in self.snapshot.holds.of_preemptors() {
                let counts = hold.priority >= self.priority;
                if let Some(planned) = hold.planned.as_ref().filter(|_| counts) {
                    quotas.charge(limit, &other.namespace, planned);
                }
            }
            for (other, placement) in &self.placements {
                quotas.charge(limit, &other.namespace, &placement.claims.concat());
            }
            for node in self.nodes.values() {
                // A node releases nothing until its plugin is back.
                let releases = self.cluster.nodes.outage(&node.node.name).is_none();
                (node.released())
                    .for_each(|(grant, _)| quotas.refund(limit, grant, releases, cache));
            }
        }
        Ok(limits)
    }

    /// The best place for `wanted` on any node that passes `is_feasible`.
    pub fn fit(
        &mut self,
        wanted: &aliquot_allocator::Pod,
        is_feasible: impl Fn(&Node) -> bool,
    ) -> Option<Placement> {
        self.show_changes();
        let (nodes, index) = (&self.cluster.cache.nodes, &self.snapshot.nodes);
        let is_feasible = |id| nodes.get(index.name(id)).is_some_and(&is_feasible);
        self.snapshot.allocator.place(wanted, is_feasible)
    }

    /// The best place for `requests` on one node, and how many steps the allocator took to find out.
    pub fn fit_on(&mut self, requests: &Requests, id: NodeId) -> (Option<Placement>, usize) {
        self.show_changes();
        let allocator = &mut self.snapshot.allocator;
        let before = allocator.steps();
        let placement = allocator.place_among(&requests.pod, &[id], |_| true);
        (placement, allocator.steps() - before)
    }

    /// Counts the pod against its node and its budgets, for the rest of the trial.
    pub fn assume(&mut self, pod: &'a Pod, placement: Placement) {
        let requests = placement.claims.concat();
        self.node(placement.node).assume(pod, requests);
        self.placements.push((pod.key.clone(), placement));
    }

    pub fn into_plan(mut self) -> Plan {
        let pods = self.nodes.values().flat_map(|node| &node.pods);
        let victims = pods.filter(|it| it.fate == Fate::Evicted);
        Plan {
            victims: victims.map(|it| PodRef::new(it.key, &it.pod.uid)).collect(),
            placements: take(&mut self.placements),
        }
    }

    fn show_changes(&mut self) {
        let allocator = &mut self.snapshot.allocator;
        for id in take(&mut self.changed) {
            allocator.override_node(id, self.nodes[&id].as_override(allocator.gpus(id)));
        }
    }
}

impl Drop for Trial<'_> {
    fn drop(&mut self) {
        self.snapshot.allocator.clear_overrides();
    }
}

impl Plan {
    /// Evicts the victims, and holds their room for the pods that were placed in it.
    pub fn commit(
        self,
        mut cause: impl FnMut(&PodRef, &Cluster) -> EvictionCause,
        cluster: &mut Cluster,
        snapshot: &mut Snapshot,
    ) {
        for victim in self.victims {
            let cause = cause(&victim, cluster);
            cluster.evict(victim, cause);
        }
        for (key, placement) in self.placements {
            let pod = cluster.cache.pod(&key).expect("it was just placed").clone();
            let (node, priority) = (snapshot.nodes.name(placement.node).to_owned(), pod.priority);
            cluster.cache.assume(&pod, &node, &mut cluster.work);
            let outranked = (snapshot.holds.on(&node))
                .filter(|(_, it)| it.planned.is_some() && it.priority < priority);
            cluster.work.requeue(outranked.map(|(pod, _)| pod));

            let requests = placement.claims.concat();
            let booked = requests.iter().filter(|request| !request.admin);
            let gpus = BTreeSet::from_iter(booked.flat_map(|it| it.gpus.keys().cloned()));
            let mut hold = Hold::new(&node, gpus, priority);
            hold.planned = Some(requests);
            snapshot.hold(&key, hold);
        }
        snapshot.sync_pods(cluster);
    }
}

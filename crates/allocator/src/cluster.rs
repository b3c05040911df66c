//! The cluster's nodes, and the queries that place pods on them.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;

use aliquot_api::{ClaimRef, ClaimUid, GpuUuid, GrantedRequest};

use crate::decision::{Caches, decide};
use crate::explain::Explanations;
use crate::gpu_set::GpuSet;
use crate::interned::Interned;
use crate::mig::Geometry;
use crate::node_info::NodeInfo;
use crate::query::{Query, When};
use crate::topology::Topology;
use crate::{Claim, Effort, NoFit, Node, Pod, Resources, Subrequest, Units};

/// A node of a [`Cluster`]. A removed node's ID is given to a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(usize);

impl NodeId {
    /// An index for tables. It is less than the most nodes that the cluster has ever had at once.
    pub fn index(self) -> usize {
        self.0
    }
}

/// Where a pod goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub node: NodeId,
    /// The granted requests of each claim, in the order of the pod's claims and their requests.
    pub claims: Vec<Vec<GrantedRequest>>,
}

/// A hypothetical state of a node, for what-if placement.
#[derive(Clone, Debug)]
pub struct NodeOverride {
    /// It must come from [`Node::with_only`], since the hardware must be the node's own.
    pub gpus: Node,
    pub free: Resources,
    pub holds: Vec<(GpuUuid, i32)>,
}

/// The nodes that pods can be placed on, and what has been learned of the pods that arrive.
///
/// A query changes nothing but caches. The caller books an answer with [`Self::set_gpus`] and
/// [`Self::set_resources`]. Each query takes a filter, `is_feasible`, which may be costly.
#[derive(Debug, Default)]
pub struct Cluster {
    infos: Vec<NodeInfo>,
    /// The real state of each node that is overridden.
    real_infos: BTreeMap<NodeId, NodeInfo>,
    removed: BTreeSet<NodeId>,
    topologies: Interned<Topology>,
    geometries: Interned<Geometry>,
    caches: Caches,
    explanations: Explanations,
}

impl Cluster {
    /// Adds a node with no GPUs, and no limit on its other resources.
    pub fn add_node(&mut self) -> NodeId {
        self.removed.pop_first().unwrap_or_else(|| {
            self.infos.push(NodeInfo::default());
            NodeId(self.infos.len() - 1)
        })
    }

    pub fn remove_node(&mut self, id: NodeId) {
        self.set_gpus(id, Node::default());
        self.infos[id.0] = NodeInfo::default();
        self.removed.insert(id);
    }

    pub fn set_gpus(&mut self, id: NodeId, mut node: Node) {
        for geometry in node.states.iter_mut().flat_map(|state| &mut state.geometry) {
            *geometry = self.geometries.share(geometry);
        }
        let info = &mut self.infos[id.0];
        if !info.has_hardware_of(&node) {
            info.set_hardware(&node, &mut self.topologies);
            self.caches.selections.forget(id);
        } else if info.node.is_booked_like(&node) {
            return;
        }
        let supplies = &mut self.caches.forecast.supplies;
        supplies.remove(info);
        info.set_node(node);
        supplies.add(info);
        self.explanations.clear();
    }

    pub fn gpus(&self, id: NodeId) -> &Node {
        &self.infos[id.0].node
    }

    /// `total` is what would be free once every pod with GPUs had left. `free` must already leave
    /// out the pod slots of the MPS daemons that the node's grants need.
    pub fn set_resources(&mut self, id: NodeId, total: Resources, free: Resources) {
        let info = &mut self.infos[id.0];
        if (info.total, info.free) != (total, free) {
            (info.total, info.free) = (total, free);
            self.explanations.clear();
        }
    }

    /// A GPU that is held at some priority takes no pod of a lower one.
    pub fn set_holds(&mut self, id: NodeId, holds: Vec<(GpuUuid, i32)>) {
        let info = &mut self.infos[id.0];
        if info.holds != holds {
            info.holds = holds;
            self.explanations.clear();
        }
    }

    /// Adds a pod to the mix that `LeastFragmented` keeps room for. Call it once as each arrives.
    pub fn learn(&mut self, pod: &Pod) {
        self.caches.forecast.learn(pod);
    }

    /// The best place for `pod`. `is_feasible` is called for the best node first, and for no more
    /// nodes than needed.
    pub fn place(
        &mut self,
        pod: &Pod,
        is_feasible: impl FnMut(NodeId) -> bool,
    ) -> Option<Placement> {
        self.place_on(pod, self.ids(), is_feasible)
    }

    /// [`Self::place`] among a few nodes, in time proportional to their number.
    pub fn place_among(
        &mut self,
        pod: &Pod,
        nodes: &[NodeId],
        is_feasible: impl FnMut(NodeId) -> bool,
    ) -> Option<Placement> {
        self.place_on(pod, nodes.iter().copied(), is_feasible)
    }

    /// Makes [`Self::place`] and [`Self::place_among`] see the node in the state `with`. No other
    /// method may be called until [`Self::clear_overrides`].
    pub fn override_node(&mut self, id: NodeId, with: NodeOverride) {
        let info = &mut self.infos[id.0];
        let real = self.real_infos.entry(id).or_insert_with(|| take(info));
        (info.topology, info.signature) = (real.topology.clone(), real.signature);
        info.uuids = real.uuids.clone();
        (info.total, info.free, info.holds) = (real.total, with.free, with.holds);
        info.set_node(with.gpus);
    }

    pub fn clear_overrides(&mut self) {
        for (id, real) in take(&mut self.real_infos) {
            self.infos[id.0] = real;
        }
    }

    /// Why [`Self::place`] finds nothing, and what would fit. `is_feasible` is called for every node
    /// with GPUs.
    pub fn explain(&mut self, pod: &Pod, mut is_feasible: impl FnMut(NodeId) -> bool) -> NoFit {
        let with_gpus = self.ids().filter(|id| !self.gpus(*id).gpus.is_empty());
        let nodes = with_gpus.filter(|id| is_feasible(*id)).collect();
        self.caches.selections.meter.refill();
        (self.explanations).explain(pod, &mut self.infos, nodes, &mut self.caches)
    }

    /// How many more pods of `namespace` could each have `subrequest`. Admin access has no units.
    pub fn free_units(
        &mut self,
        namespace: &str,
        subrequest: &Subrequest,
        mut is_feasible: impl FnMut(NodeId) -> bool,
    ) -> Units {
        let nodes = self.ids().filter(|id| !self.gpus(*id).gpus.is_empty());
        let nodes = Vec::from_iter(nodes.filter(|id| is_feasible(*id)));
        self.free_units_on(namespace, subrequest, &nodes)
    }

    /// [`Self::free_units`] on `nodes` alone, in a time that does not depend on the cluster's size.
    pub fn free_units_on(
        &mut self,
        namespace: &str,
        subrequest: &Subrequest,
        nodes: &[NodeId],
    ) -> Units {
        let claim = Claim {
            claim: ClaimRef {
                namespace: namespace.into(),
                name: String::new(),
                uid: ClaimUid::new(""),
            },
            requests: vec![vec![subrequest.clone()]],
            constraints: Vec::new(),
        };
        let pod = Pod {
            claims: vec![claim],
            ..Pod::default()
        };
        let infos = nodes.iter().map(|id| (*id, &self.infos[id.0]));
        let infos = infos.filter(|_| !subrequest.admin);
        self.caches.selections.meter.refill();
        Units::count(&pod, infos, &mut self.caches.selections)
    }

    /// The GPUs that `pod` would fit on once they were vacated, choosing those with the least to
    /// vacate.
    ///
    /// They are on one node, whose total CPU and memory must suffice, and none is held at the pod's
    /// priority or above. If the node's free resources are too few now, the pods on any of its GPUs
    /// may have to leave, so all its GPUs are returned. `None` if there are no such GPUs.
    pub fn nearest(
        &mut self,
        pod: &Pod,
        is_feasible: impl FnMut(NodeId) -> bool,
    ) -> Option<(NodeId, Vec<GpuUuid>)> {
        self.caches.selections.meter.refill();
        let query = Query::new(pod, When::Vacated, &mut self.caches.selections);
        let (id, assignments) = decide(
            &query,
            &self.infos,
            self.ids(),
            &mut self.caches,
            is_feasible,
        )
        .ok()?;
        let booked = assignments
            .iter()
            .filter(|assignment| !query.all[assignment.request].spec.admin);
        let info = &self.infos[id.0];
        let gpus: GpuSet = if info.free.covers(pod.resources) {
            booked.map(|assignment| assignment.gpus).collect()
        } else {
            info.node.all()
        };
        let uuids = gpus.iter().map(|at| self.gpus(id).gpus[at].uuid.clone());
        Some((id, uuids.collect()))
    }

    /// The work done by the queries since the last call. Each query is bounded, but their number is
    /// not.
    pub fn take_effort(&mut self) -> Effort {
        take(&mut self.caches.selections.meter.effort)
    }

    /// The steps that [`Self::take_effort`] would report.
    pub fn steps(&self) -> usize {
        self.caches.selections.meter.effort.steps
    }

    fn place_on(
        &mut self,
        pod: &Pod,
        nodes: impl ExactSizeIterator<Item = NodeId>,
        mut is_feasible: impl FnMut(NodeId) -> bool,
    ) -> Option<Placement> {
        self.caches.selections.meter.refill();
        let query = Query::new(pod, When::Now, &mut self.caches.selections);
        let is_feasible = |id| !self.removed.contains(&id) && is_feasible(id);
        let (node, assignments) =
            decide(&query, &self.infos, nodes, &mut self.caches, is_feasible).ok()?;
        let mut claims = vec![Vec::new(); pod.claims.len()];
        for assignment in assignments {
            let request = &query.all[assignment.request];
            let granted = assignment.grant(&request.filter, self.gpus(node), pod.owner.as_deref());
            claims[request.claim].push(granted?);
        }
        Some(Placement { node, claims })
    }

    /// Every ID, including those of removed nodes, which have no GPUs.
    fn ids(&self) -> impl ExactSizeIterator<Item = NodeId> + use<> {
        (0..self.infos.len()).map(NodeId)
    }
}

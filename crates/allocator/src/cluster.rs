//! The nodes, and the questions that can be asked of them.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;

use aliquot_api::{ClaimRef, ClaimUid, GpuUuid, GrantedRequest};

use crate::ask::{Asks, When};
use crate::decision::{Knowledge, decide};
use crate::explain::Explanations;
use crate::gpu_set::GpuSet;
use crate::interned::Interned;
use crate::mig::Geometry;
use crate::site::Site;
use crate::topology::Topology;
use crate::{Claim, Effort, NoFit, Node, Pod, Resources, Units, Want};

/// A node of a [`Cluster`]. A removed node's ID is given to a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(usize);

impl NodeId {
    /// Below the most nodes that the cluster has ever had.
    pub fn index(self) -> usize {
        self.0
    }
}

/// Where a pod goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub node: NodeId,
    /// In step with the pod's claims and their requests.
    pub claims: Vec<Vec<GrantedRequest>>,
}

/// A state that a node is not in.
#[derive(Clone, Debug)]
pub struct Supposed {
    /// From [`Node::with_only`], since its hardware must be the node's own.
    pub gpus: Node,
    pub free: Resources,
    pub holds: Vec<(GpuUuid, i32)>,
}

/// The nodes that pods can be placed on, and what has been learned of the pods that arrive.
///
/// A question changes nothing but caches. The caller books an answer with [`Self::set_gpus`] and
/// [`Self::set_resources`]. Each question takes a filter, `suits`, which may be costly.
#[derive(Debug, Default)]
pub struct Cluster {
    sites: Vec<Site>,
    /// The nodes as they really are, while they are supposed to be otherwise.
    real_sites: BTreeMap<NodeId, Site>,
    removed: BTreeSet<NodeId>,
    topologies: Interned<Topology>,
    geometries: Interned<Geometry>,
    knowledge: Knowledge,
    explanations: Explanations,
}

impl Cluster {
    /// Adds a node with no GPUs, and no limit on its other resources.
    pub fn add_node(&mut self) -> NodeId {
        self.removed.pop_first().unwrap_or_else(|| {
            self.sites.push(Site::default());
            NodeId(self.sites.len() - 1)
        })
    }

    pub fn remove_node(&mut self, id: NodeId) {
        self.set_gpus(id, Node::default());
        self.sites[id.0] = Site::default();
        self.removed.insert(id);
    }

    pub fn set_gpus(&mut self, id: NodeId, mut node: Node) {
        for geometry in node.slots.iter_mut().flat_map(|slot| &mut slot.geometry) {
            *geometry = self.geometries.share(geometry);
        }
        let site = &mut self.sites[id.0];
        if !site.has_hardware_of(&node) {
            site.set_hardware(&node, &mut self.topologies);
            self.knowledge.selections.forget(id);
        } else if site.node.is_booked_like(&node) {
            return;
        }
        let supplies = &mut self.knowledge.outlook.supplies;
        supplies.remove(site);
        site.set_node(node);
        supplies.add(site);
        self.explanations.clear();
    }

    pub fn gpus(&self, id: NodeId) -> &Node {
        &self.sites[id.0].node
    }

    /// `total` is what would be free once every pod with GPUs had left. `free` must already leave
    /// out the pod slots of the MPS daemons that the node's grants need.
    pub fn set_resources(&mut self, id: NodeId, total: Resources, free: Resources) {
        let site = &mut self.sites[id.0];
        if (site.total, site.free) != (total, free) {
            (site.total, site.free) = (total, free);
            self.explanations.clear();
        }
    }

    /// A GPU that is held at some priority takes no pod of a lower one.
    pub fn set_holds(&mut self, id: NodeId, holds: Vec<(GpuUuid, i32)>) {
        let site = &mut self.sites[id.0];
        if site.holds != holds {
            site.holds = holds;
            self.explanations.clear();
        }
    }

    /// Adds a pod to the mix that `LeastFragmented` keeps room for. Call it once as each arrives.
    pub fn learn(&mut self, pod: &Pod) {
        self.knowledge.outlook.learn(pod);
    }

    /// The best place for `pod`. `suits` is asked of the best node first, and of no more than needed.
    pub fn place(&mut self, pod: &Pod, suits: impl FnMut(NodeId) -> bool) -> Option<Placement> {
        self.place_on(pod, self.ids(), suits)
    }

    /// [`Self::place`] among a few nodes, in time proportional to their number.
    pub fn place_among(
        &mut self,
        pod: &Pod,
        nodes: &[NodeId],
        suits: impl FnMut(NodeId) -> bool,
    ) -> Option<Placement> {
        self.place_on(pod, nodes.iter().copied(), suits)
    }

    /// Has [`Self::place`] and [`Self::place_among`] take the node to be as `supposed`. Nothing else
    /// may be asked or changed until [`Self::stop_supposing`].
    pub fn suppose(&mut self, id: NodeId, supposed: Supposed) {
        let site = &mut self.sites[id.0];
        let real = self.real_sites.entry(id).or_insert_with(|| take(site));
        (site.topology, site.make) = (real.topology.clone(), real.make);
        site.uuids = real.uuids.clone();
        (site.total, site.free, site.holds) = (real.total, supposed.free, supposed.holds);
        site.set_node(supposed.gpus);
    }

    pub fn stop_supposing(&mut self) {
        for (id, real) in take(&mut self.real_sites) {
            self.sites[id.0] = real;
        }
    }

    /// Why [`Self::place`] finds nothing, and what would fit. `suits` is asked of every node with GPUs.
    pub fn explain(&mut self, pod: &Pod, mut suits: impl FnMut(NodeId) -> bool) -> NoFit {
        let with_gpus = self.ids().filter(|id| !self.gpus(*id).gpus.is_empty());
        let nodes = with_gpus.filter(|id| suits(*id)).collect();
        self.knowledge.selections.meter.refill();
        (self.explanations).explain(pod, &mut self.sites, nodes, &mut self.knowledge)
    }

    /// How many more pods of `namespace` could each have `want`. Admin access has no units.
    pub fn free_units(
        &mut self,
        namespace: &str,
        want: &Want,
        mut suits: impl FnMut(NodeId) -> bool,
    ) -> Units {
        let nodes = self.ids().filter(|id| !self.gpus(*id).gpus.is_empty());
        let nodes = Vec::from_iter(nodes.filter(|id| suits(*id)));
        self.free_units_on(namespace, want, &nodes)
    }

    /// The same, in a time that does not depend on how many other nodes there are.
    pub fn free_units_on(&mut self, namespace: &str, want: &Want, nodes: &[NodeId]) -> Units {
        let claim = Claim {
            claim: ClaimRef {
                namespace: namespace.into(),
                name: String::new(),
                uid: ClaimUid::new(""),
            },
            requests: vec![vec![want.clone()]],
            constraints: Vec::new(),
        };
        let pod = Pod {
            claims: vec![claim],
            ..Pod::default()
        };
        let sites = nodes.iter().map(|id| (*id, &self.sites[id.0]));
        let sites = sites.filter(|_| !want.admin);
        self.knowledge.selections.meter.refill();
        Units::count(&pod, sites, &mut self.knowledge.selections)
    }

    /// The GPUs that `pod` would fit on once they were vacated, with the least to vacate.
    ///
    /// They are on one node, whose other resources are judged by their total, and none is held at
    /// the pod's priority or above. If those resources are short now, the pods on any of the node's
    /// GPUs are in the way, so all count. `None` if there are no such GPUs.
    pub fn nearest(
        &mut self,
        pod: &Pod,
        suits: impl FnMut(NodeId) -> bool,
    ) -> Option<(NodeId, Vec<GpuUuid>)> {
        self.knowledge.selections.meter.refill();
        let asks = Asks::new(pod, When::Vacated, &mut self.knowledge.selections);
        let (id, picks) =
            decide(&asks, &self.sites, self.ids(), &mut self.knowledge, suits).ok()?;
        let booked = picks.iter().filter(|pick| !asks.all[pick.ask].want.admin);
        let site = &self.sites[id.0];
        let gpus: GpuSet = if site.free.covers(pod.resources) {
            booked.map(|pick| pick.gpus).collect()
        } else {
            site.node.all()
        };
        let uuids = gpus.iter().map(|at| self.gpus(id).gpus[at].uuid.clone());
        Some((id, uuids.collect()))
    }

    /// What the questions since the last call have taken. Each is bounded, but their number is not.
    pub fn take_effort(&mut self) -> Effort {
        take(&mut self.knowledge.selections.meter.effort)
    }

    /// The steps that [`Self::take_effort`] would report.
    pub fn steps(&self) -> usize {
        self.knowledge.selections.meter.effort.steps
    }

    fn place_on(
        &mut self,
        pod: &Pod,
        nodes: impl ExactSizeIterator<Item = NodeId>,
        mut suits: impl FnMut(NodeId) -> bool,
    ) -> Option<Placement> {
        self.knowledge.selections.meter.refill();
        let asks = Asks::new(pod, When::Now, &mut self.knowledge.selections);
        let suits = |id| !self.removed.contains(&id) && suits(id);
        let (node, picks) = decide(&asks, &self.sites, nodes, &mut self.knowledge, suits).ok()?;
        let mut claims = vec![Vec::new(); pod.claims.len()];
        for pick in picks {
            let ask = &asks.all[pick.ask];
            let request = pick.grant(&ask.fitting, self.gpus(node), pod.owner.as_deref());
            claims[ask.claim].push(request?);
        }
        Some(Placement { node, claims })
    }

    /// With those of removed nodes, which have no GPUs.
    fn ids(&self) -> impl ExactSizeIterator<Item = NodeId> + use<> {
        (0..self.sites.len()).map(NodeId)
    }
}

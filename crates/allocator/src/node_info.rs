//! Everything that is known of one node, laid out so that thousands can be ranked quickly.

use std::sync::Arc;

use aliquot_api::{Attribute, GpuUuid};

use crate::fingerprint::fingerprint;
use crate::gpu_set::GpuSet;
use crate::gpu_state::GpuState;
use crate::interned::Interned;
use crate::topology::Topology;
use crate::{Node, Resources};

/// A node's resources until [`crate::Cluster::set_resources`] is called.
const UNLIMITED: Resources = Resources {
    cpu_millis: u64::MAX,
    memory_bytes: u64::MAX,
    pods: u64::MAX,
};

#[derive(Debug)]
pub(crate) struct NodeInfo {
    pub node: Node,
    pub total: Resources,
    pub free: Resources,
    pub holds: Vec<(GpuUuid, i32)>,
    pub topology: Arc<Topology>,
    /// A hash that is equal for nodes in which selectors can find no difference but UUIDs.
    pub signature: u64,
    /// The [`fingerprint`] of each GPU's UUID.
    pub uuids: Arc<[u64]>,
    /// The GPUs that are not full, grouped by state. Most nodes have one or two entries.
    pub open: Vec<(GpuState, GpuSet)>,
    /// The capacity that is left on the GPUs in `open`.
    pub spare: i64,
    /// How many of the GPUs in `open` are idle.
    pub idle: usize,
}

impl Default for NodeInfo {
    fn default() -> Self {
        Self {
            node: Node::default(),
            total: UNLIMITED,
            free: UNLIMITED,
            holds: Vec::new(),
            topology: Arc::default(),
            signature: signature(&Node::default()),
            uuids: Arc::default(),
            open: Vec::new(),
            spare: 0,
            idle: 0,
        }
    }
}

impl NodeInfo {
    pub fn has_hardware_of(&self, node: &Node) -> bool {
        self.node.driver == node.driver
            && (Arc::ptr_eq(&self.node.gpus, &node.gpus) || self.node.gpus == node.gpus)
    }

    pub fn set_hardware(&mut self, node: &Node, topologies: &mut Interned<Topology>) {
        self.topology = topologies.share(&Arc::new(Topology::new(node)));
        self.signature = signature(node);
        self.uuids = node
            .gpus
            .iter()
            .map(|gpu| fingerprint(gpu.uuid.as_str()))
            .collect();
    }

    pub fn set_node(&mut self, node: Node) {
        self.open.clear();
        (self.spare, self.idle) = (0, 0);
        let states = node.states.iter().enumerate();
        for (at, state) in states.filter(|(_, state)| !state.is_full()) {
            self.spare += state.spare();
            self.idle += usize::from(state.is_idle());
            match self.open.iter_mut().find(|(other, _)| other == state) {
                Some((_, gpus)) => *gpus = *gpus | GpuSet::of(at),
                None => self.open.push((state.clone(), GpuSet::of(at))),
            }
        }
        self.node = node;
    }

    /// The GPUs that are not full, and in a state that passes `test`.
    #[inline]
    pub fn open_where(&self, test: impl Fn(&GpuState) -> bool) -> GpuSet {
        let passing = self.open.iter().filter(|(state, _)| test(state));
        passing.map(|(_, gpus)| *gpus).collect()
    }

    /// The GPUs that are held for waiting pods, at a priority that `counts` accepts.
    pub fn held(&self, counts: impl Fn(i32) -> bool) -> GpuSet {
        let holds = self.holds.iter().filter(|(_, priority)| counts(*priority));
        self.node.set_of(holds.map(|(uuid, _)| uuid))
    }
}

fn signature(node: &Node) -> u64 {
    let gpus = node.gpus.iter().map(|gpu| {
        let value = |attribute: Attribute| match attribute {
            Attribute::Uuid => None,
            _ => attribute.of(node.driver.as_ref()?, gpu),
        };
        (Attribute::ALL.map(value), gpu.memory)
    });
    fingerprint(gpus.collect::<Vec<_>>())
}

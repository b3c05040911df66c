//! A pod's `nominatedNodeName`. The scheduler tries that node first, and keeps the pod's CPU and
//! memory there from pods of no higher priority.

use crate::model::{Pod, PodPatch};
use crate::work::Work;

/// The scheduler filters every node for a pod whose claim is tied to one. From about this many nodes,
/// that costs the control plane more than the write that nominates the node.
pub const NOMINATE_FROM_NODES: usize = 300;

#[derive(Default)]
pub struct Nomination {
    /// Aliquot has set the field, and may clear it, until it is seen to be gone.
    is_ours: bool,
}

impl Nomination {
    pub fn observe(&mut self, old: &Pod, new: &Pod) {
        self.is_ours &= old.nominated.is_none() || new.nominated.is_some();
    }

    /// Returns whether the pod is free to be nominated along with its allocation.
    pub fn claim(&mut self, pod: &Pod) -> bool {
        let is_free = pod.node.is_none() && pod.nominated.is_none();
        self.is_ours |= is_free;
        is_free
    }

    pub fn set(&mut self, pod: &Pod, node: &str, work: &mut Work) {
        self.is_ours |= pod.node.is_none();
        if pod.node.is_none() && pod.nominated.as_deref() != Some(node) {
            work.patch_pod(pod.reference(), PodPatch::Nominate(Some(node.into())));
        }
    }

    /// If the pod is nominated to the node where its GPUs are, an earlier leader may have done that.
    pub fn adopt(&mut self, pod: &Pod, node: &Option<String>) {
        self.is_ours |= node.is_some() && pod.nominated == *node;
    }

    pub fn clear(&self, pod: &Pod, work: &mut Work) {
        if self.is_ours && pod.node.is_none() && pod.nominated.is_some() {
            work.patch_pod(pod.reference(), PodPatch::Nominate(None));
        }
    }
}

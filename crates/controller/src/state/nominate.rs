//! A pod's `nominatedNodeName`. The scheduler tries that node first, and keeps the pod's CPU and
//! memory there from pods of no higher priority.

use super::State;
use crate::objects::Key;
use crate::writes::Write;

/// The scheduler filters every node for a pod whose claim is tied to one. From about this many, that
/// costs the control plane more than the write that names the node.
pub const STEER_FROM_NODES: usize = 300;

impl State {
    /// Whether to name the pod's node to the scheduler, along with its allocation.
    pub(super) fn steer(&mut self, key: &Key) -> bool {
        // A nomination would pass for the answer of a scheduler that may not exist.
        let is_worthwhile =
            self.around.nodes.len() >= STEER_FROM_NODES && !self.schedulers.is_in_doubt(key);
        self.pods.get_mut(key).is_some_and(|entry| {
            let is_open = entry.pod.node.is_none() && entry.pod.nominated.is_none();
            let steers = is_worthwhile && is_open && entry.refusals.is_empty();
            entry.has_our_nomination |= steers;
            steers
        })
    }

    pub(super) fn nominate(&mut self, key: &Key, node: &str) {
        if let Some(entry) = self.pods.get_mut(key).filter(|e| e.pod.node.is_none()) {
            entry.has_our_nomination = true;
            if entry.pod.nominated.as_deref() != Some(node) {
                let pod = entry.pod.reference(key);
                self.writes.push(Write::Nominate(pod, Some(node.into())));
            }
        }
    }

    /// A nomination of the node that a pod has its GPUs on may be an earlier leader's.
    pub(super) fn adopt_nomination(&mut self, key: &Key, node: Option<&str>) {
        if let Some(entry) = self.pods.get_mut(key).filter(|_| node.is_some()) {
            entry.has_our_nomination |= entry.pod.nominated.as_deref() == node;
        }
    }

    /// For a pod that has neither GPUs nor a promise of them, so that its CPU is kept from nobody.
    pub(super) fn withdraw_nomination(&mut self, key: &Key) {
        if let Some(entry) = self.pods.get(key).filter(|e| e.pod.node.is_none())
            && entry.pod.nominated.is_some()
            && entry.has_our_nomination
        {
            let pod = entry.pod.reference(key);
            self.writes.push(Write::Nominate(pod, None));
        }
    }
}

//! Which pods are on which node: those bound to it, and those whose GPUs are there.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use aliquot_allocator::Resources;

use super::groups::edit_group;
use crate::model::{Key, PodInfo, PodOnNode};

/// For each group of equal pods, how many of them each node has.
type Groups = HashMap<Arc<PodInfo>, CountByNode>;
type CountByNode = HashMap<String, u64>;

#[derive(Debug, Default)]
pub struct PodsByNode {
    nodes: HashMap<Key, String>,
    by_node: HashMap<String, BTreeMap<Key, PodOnNode>>,
    /// How many pods that could be preempted have each priority.
    priorities: BTreeMap<i32, u64>,
    /// These are kept apart from the others, because every placement has to look at them.
    with_anti_affinity: Groups,
    others: Groups,
    /// By node: what its pods without claims request, and what those with claims do.
    used: HashMap<String, [Resources; 2]>,
}

impl PodsByNode {
    /// The copy of `info` that equal pods share, if there are any.
    pub fn intern(&mut self, info: Arc<PodInfo>) -> Arc<PodInfo> {
        let known = self.groups_like(&info).get_key_value(&info);
        known.map(|(known, _)| known.clone()).unwrap_or(info)
    }

    pub fn get(&self, pod: &Key) -> Option<(&str, &PodOnNode)> {
        let node = self.nodes.get(pod)?;
        Some((node, self.by_node.get(node)?.get(pod)?))
    }

    /// The node's pods, in the order of their keys.
    pub fn on<'a>(
        &'a self,
        node: &str,
    ) -> impl Iterator<Item = (&'a Key, &'a PodOnNode)> + Clone + use<'a> {
        self.by_node.get(node).into_iter().flatten()
    }

    /// Whether a pod of this priority could preempt any pod.
    pub fn has_any_below(&self, priority: i32) -> bool {
        self.priorities.range(..priority).next().is_some()
    }

    /// The pod must not be on any node yet.
    pub fn add(&mut self, pod: Key, node: &str, on_node: PodOnNode) {
        self.count(&on_node.info, node, u64::wrapping_add);
        self.nodes.insert(pod.clone(), node.into());
        (self.by_node.entry(node.into()).or_default()).insert(pod, on_node);
    }

    /// Returns the node that the pod was on.
    pub fn remove(&mut self, pod: &Key) -> Option<String> {
        let node = self.nodes.remove(pod)?;
        let on_node = edit_group(&mut self.by_node, node.clone(), |pods| pods.remove(pod))?;
        self.count(&on_node.info, &node, u64::wrapping_sub);
        Some(node)
    }

    /// Adds one pod to every total, or takes one away. Sums wrap, so a removal undoes any overflow.
    fn count(&mut self, info: &Arc<PodInfo>, node: &str, with: fn(u64, u64) -> u64) {
        let step = |count: &mut u64| *count = with(*count, 1);
        if !info.is_immovable {
            step(self.priorities.entry(info.priority).or_default());
            self.priorities.retain(|_, count| *count > 0);
        }
        edit_group(self.groups_like(info), info.clone(), |nodes| {
            edit_group(nodes, node.into(), step)
        });
        edit_group(&mut self.used, node.into(), |both| {
            let used = &mut both[usize::from(info.has_claims)];
            *used = combine(*used, info.resources(), with);
        });
    }

    pub fn pods(&self) -> impl Iterator<Item = &Key> {
        self.nodes.keys()
    }

    /// What would be left of a node's `allocatable` if its pods with claims left, and what is left now.
    pub fn room(&self, node: &str, allocatable: Resources) -> (Resources, Resources) {
        let [plain, with_claims] = self.used.get(node).copied().unwrap_or_default();
        let vacated = allocatable.saturating_sub(plain);
        (vacated, vacated.saturating_sub(with_claims))
    }

    pub fn all(&self) -> impl Iterator<Item = (&Arc<PodInfo>, &CountByNode)> {
        self.with_anti_affinity.iter().chain(&self.others)
    }

    pub fn with_anti_affinity(&self) -> impl Iterator<Item = (&Arc<PodInfo>, &CountByNode)> {
        self.with_anti_affinity.iter()
    }

    fn groups_like(&mut self, info: &PodInfo) -> &mut Groups {
        match info.anti_affinity.is_empty() {
            true => &mut self.others,
            false => &mut self.with_anti_affinity,
        }
    }
}

fn combine(a: Resources, b: Resources, with: fn(u64, u64) -> u64) -> Resources {
    Resources {
        cpu_millis: with(a.cpu_millis, b.cpu_millis),
        memory_bytes: with(a.memory_bytes, b.memory_bytes),
        pods: with(a.pods, b.pods),
    }
}

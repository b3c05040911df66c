//! The GPUs that are held for waiting pods, so that they come free instead of being refilled.

use std::collections::{BTreeSet, HashMap};

use aliquot_api::{GpuUuid, GrantedRequest};

use crate::cache::edit_group;
use crate::model::Key;

#[derive(Clone, Debug)]
pub struct Hold {
    pub node: String,
    pub gpus: Vec<GpuUuid>,
    /// The waiting pod's priority. Pods below it are kept off the GPUs.
    pub priority: i32,
    /// What the pod is to get there, if it has preempted for that.
    pub planned: Option<Vec<GrantedRequest>>,
}

#[derive(Default)]
pub struct Holds {
    by_pod: HashMap<Key, Hold>,
    by_node: HashMap<String, BTreeSet<Key>>,
    preemptors: BTreeSet<Key>,
}

impl Hold {
    pub fn new(node: &str, gpus: impl IntoIterator<Item = GpuUuid>, priority: i32) -> Self {
        Self {
            node: node.into(),
            gpus: Vec::from_iter(gpus),
            priority,
            planned: None,
        }
    }

    pub fn keeps_the_same(&self, other: &Self) -> bool {
        (&self.node, &self.gpus, self.planned.is_some())
            == (&other.node, &other.gpus, other.planned.is_some())
    }

    /// Each GPU, with the lowest priority that may use it. Room that was made for one pod is not for
    /// its equals either.
    pub fn thresholds(&self) -> impl Iterator<Item = (GpuUuid, i32)> {
        let lowest = self.priority.saturating_add(self.planned.is_some().into());
        self.gpus.iter().map(move |gpu| (gpu.clone(), lowest))
    }
}

impl Holds {
    pub fn of(&self, pod: &Key) -> Option<&Hold> {
        self.by_pod.get(pod)
    }

    pub fn on<'a>(&'a self, node: &str) -> impl Iterator<Item = (&'a Key, &'a Hold)> + use<'a> {
        let pods = self.by_node.get(node).into_iter().flatten();
        pods.map(|pod| (pod, &self.by_pod[pod]))
    }

    pub fn is_preemptor(&self, pod: &Key) -> bool {
        self.preemptors.contains(pod)
    }

    pub fn of_preemptors(&self) -> impl Iterator<Item = (&Key, &Hold)> {
        self.preemptors.iter().map(|pod| (pod, &self.by_pod[pod]))
    }

    pub(super) fn insert(&mut self, pod: &Key, hold: Hold) {
        (self.by_node.entry(hold.node.clone()).or_default()).insert(pod.clone());
        (self.preemptors).extend(hold.planned.as_ref().map(|_| pod.clone()));
        self.by_pod.insert(pod.clone(), hold);
    }

    pub(super) fn remove(&mut self, pod: &Key) -> Option<Hold> {
        let hold = self.by_pod.remove(pod)?;
        self.preemptors.remove(pod);
        edit_group(&mut self.by_node, hold.node.clone(), |it| it.remove(pod));
        Some(hold)
    }
}

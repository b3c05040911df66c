//! What is left to do after a change. Each part adds to it, and the engine's next decision empties it.

use std::collections::{BTreeSet, HashSet};

use crate::model::{Event, Key, PodPatch, PodRef, Write};

#[derive(Default)]
pub struct Work {
    /// The pods to schedule again.
    pub pods: HashSet<Key>,
    /// The nodes whose ledgers are to be reconciled and written.
    pub ledgers: BTreeSet<String>,
    /// The nodes that have changed, or that have gained or lost a pod.
    pub nodes: BTreeSet<String>,
    /// The nodes that may now take a pod that they would not take before.
    pub opened: BTreeSet<String>,
    pub writes: Vec<Write>,
}

impl Work {
    pub fn requeue<'a>(&mut self, pods: impl IntoIterator<Item = &'a Key>) {
        self.pods.extend(pods.into_iter().cloned());
    }

    pub fn reconcile(&mut self, node: &str) {
        self.ledgers.insert(node.into());
    }

    pub fn open(&mut self, node: &str) {
        self.opened.insert(node.into());
    }

    pub fn patch_pod(&mut self, pod: PodRef, patch: PodPatch) {
        self.writes.push(Write::PatchPod(pod, patch));
    }

    pub fn record(&mut self, event: Event) {
        self.writes.push(Write::Event(Box::new(event)));
    }
}

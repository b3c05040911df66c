//! Gives each node to one test at a time.

use std::collections::BTreeSet;
use std::sync::{Condvar, LazyLock, Mutex};

use aliquot_api::ENABLED_LABEL;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, ResourceExt};

use crate::client;
use crate::cluster::list;

static NODES: LazyLock<BTreeSet<String>> = LazyLock::new(|| {
    // Only a node with a kubelet has the second label.
    let real = format!("{ENABLED_LABEL}=true,kubernetes.io/os");
    let nodes = list::<Node>(&Api::all(client()), &real);
    assert!(!nodes.is_empty(), "no node has the label {ENABLED_LABEL}");
    nodes.iter().map(ResourceExt::name_any).collect()
});

static LEASED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
static RETURNED: Condvar = Condvar::new();

/// Held while waiting, so that a test that needs every node is not overtaken for ever.
static TURN: Mutex<()> = Mutex::new(());

/// Nodes that a test has left changed. Later tests fail at once, instead of each at its deadline.
static SPOILED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

const UNPOISONED: &str = "nothing panics under this lock";

pub(crate) struct Lease {
    pub node: String,
}

impl Lease {
    pub fn one() -> Self {
        Self::take(1).remove(0)
    }

    pub fn all() -> Vec<Self> {
        Self::take(NODES.len())
    }

    pub fn is_spoiled(&self) -> bool {
        SPOILED.lock().expect(UNPOISONED).contains(&self.node)
    }

    pub fn spoil(&self) {
        SPOILED.lock().expect(UNPOISONED).insert(self.node.clone());
    }

    fn take(count: usize) -> Vec<Self> {
        let nodes = &*NODES;
        let _turn = TURN.lock().expect(UNPOISONED);
        let leased = LEASED.lock().expect(UNPOISONED);
        let mut leased = RETURNED
            .wait_while(leased, |leased| nodes.len() - leased.len() < count)
            .expect(UNPOISONED);
        let free: Vec<_> = nodes.difference(&leased).take(count).cloned().collect();
        leased.extend(free.clone());
        free.into_iter().map(|node| Self { node }).collect()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        LEASED.lock().expect(UNPOISONED).remove(&self.node);
        RETURNED.notify_all();
    }
}

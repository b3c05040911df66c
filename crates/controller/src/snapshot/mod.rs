//! The allocator's view of the nodes that Aliquot serves. It follows the cache and the ledgers.

mod holds;

use std::collections::{BTreeSet, HashMap};
use std::mem::replace;

pub use aliquot_allocator::Cluster as Allocator;
use aliquot_allocator::{NodeId, Resources};

pub use self::holds::{Hold, Holds};
use crate::cache::Cache;
use crate::cluster::Cluster;
use crate::ledger::daemons;
use crate::model::Key;

#[derive(Default)]
pub struct Snapshot {
    pub allocator: Allocator,
    pub nodes: Nodes,
    pub holds: Holds,
    /// The nodes that may take a pod that they would not take at the last decision.
    pub opened: BTreeSet<NodeId>,
    /// Counts the changes to the snapshot.
    version: u64,
}

/// The allocator's IDs for the nodes' names.
#[derive(Default)]
pub struct Nodes {
    by_name: HashMap<String, Entry>,
    /// By [`NodeId::index`].
    names: Vec<String>,
}

struct Entry {
    id: NodeId,
    free: Resources,
    /// How many MPS daemons the node's grants need.
    daemons: u64,
}

impl Nodes {
    pub fn id(&self, name: &str) -> Option<NodeId> {
        Some(self.by_name.get(name)?.id)
    }

    pub fn name(&self, id: NodeId) -> &str {
        &self.names[id.index()]
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, NodeId)> {
        self.by_name.iter().map(|(name, it)| (&**name, it.id))
    }
}

impl Snapshot {
    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn open(&mut self, node: &str) {
        self.opened.extend(self.nodes.id(node));
        self.version += 1;
    }

    /// Shows the allocator the node's ledger, or takes the node away from it.
    pub fn sync_gpus(&mut self, name: &str, cluster: &Cluster) {
        let ledger = cluster.ledgers.of(name);
        // A ledger that belongs to an earlier node of this name is about to be collected. One
        // that was orphaned never will be, and so serves the next node too.
        let node = cluster.cache.served_node(name).filter(|node| {
            (ledger.stored()).is_some_and(|it| it.owner.as_ref().is_none_or(|uid| *uid == node.uid))
        });
        let Some(node) = node else {
            if let Some(Entry { id, .. }) = self.nodes.by_name.remove(name) {
                self.opened.remove(&id);
                self.version += 1;
                self.allocator.remove_node(id);
            }
            return;
        };
        let id = (self.nodes.id(name)).unwrap_or_else(|| self.add(name, &cluster.cache));
        let gpus = ledger.gpus().restricted(&node.restrictions);
        let gpus = gpus.tainted(cluster.cache.taint_rules.reaching(name));
        if *self.allocator.gpus(id) != gpus {
            self.allocator.set_gpus(id, gpus);
            self.version += 1;
            let entry = self.nodes.by_name.entry(name.into());
            entry.and_modify(|it| it.daemons = daemons(ledger.requests()));
            self.sync_resources(name, &cluster.cache);
        }
    }

    fn add(&mut self, name: &str, cache: &Cache) -> NodeId {
        let id = self.allocator.add_node();
        let Nodes { by_name, names } = &mut self.nodes;
        names.resize(names.len().max(id.index() + 1), String::new());
        names[id.index()] = name.into();
        let (free, daemons) = Default::default();
        by_name.insert(name.into(), Entry { id, free, daemons });
        self.sync_resources(name, cache);
        self.sync_holds(name);
        self.open(name);
        id
    }

    /// Shows the allocator the pods that have joined or left any node.
    pub fn sync_pods(&mut self, cluster: &mut Cluster) {
        for node in cluster.take_changed_nodes() {
            self.sync_resources(&node, &cluster.cache);
        }
    }

    fn sync_resources(&mut self, name: &str, cache: &Cache) {
        let Some((entry, node)) = self.nodes.by_name.get_mut(name).zip(cache.nodes.get(name))
        else {
            return;
        };
        let (vacated, mut free) = cache.pods_by_node.room(name, node.allocatable);
        free.pods = free.pods.saturating_sub(entry.daemons);
        let before = replace(&mut entry.free, free);
        self.allocator.set_resources(entry.id, vacated, free);
        self.version += u64::from(free != before);
        if !before.covers(free) {
            self.open(name);
        }
    }

    pub fn hold(&mut self, pod: &Key, hold: Hold) {
        let node = hold.node.clone();
        self.holds.insert(pod, hold);
        self.sync_holds(&node);
    }

    /// The caller opens the node, unless the pod holds the same GPUs again.
    pub fn release(&mut self, pod: &Key) -> Option<Hold> {
        let hold = self.holds.remove(pod)?;
        self.sync_holds(&hold.node);
        Some(hold)
    }

    fn sync_holds(&mut self, node: &str) {
        if let Some(id) = self.nodes.id(node) {
            let holds = self.holds.on(node).flat_map(|(_, hold)| hold.thresholds());
            self.allocator.set_holds(id, holds.collect());
        }
    }
}

//! The nodes' ledgers, and the allocator's picture of them.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use aliquot_allocator::{Cluster, Interned, NodeId, Resources};
use aliquot_api::GpuUuid;

use super::book::Book;
use super::taints::TaintRules;
use crate::objects::{Allocation, Key, Ledger, MigProfiles};
use crate::suit::Surroundings;

#[derive(Default)]
pub struct Fleet {
    pub sites: HashMap<String, Site>,
    /// Has the nodes that take claims, and no others.
    pub cluster: Cluster,
    /// By [`NodeId::index`].
    pub names: Vec<String>,
    /// Nodes that may take a pod that they would not take before.
    pub opened: BTreeSet<NodeId>,
    /// Counts the changes to `cluster`.
    pub version: u64,
    pub taint_rules: TaintRules,
    mig_profiles: Interned<MigProfiles>,
}

/// A node that has a ledger, should have one, or has claims allocated on it.
#[derive(Default)]
pub struct Site {
    pub book: Book,
    /// The claims that are allocated here.
    pub claims: BTreeSet<Key>,
    /// The GPUs that waiting pods keep from pods of lower priority.
    pub holds: BTreeMap<Key, Vec<(GpuUuid, i32)>>,
    id: Option<NodeId>,
    free: Resources,
    /// How many MPS daemons its grants need.
    daemons: u64,
}

impl Fleet {
    pub fn site(&mut self, node: &str) -> &mut Site {
        self.sites.entry(node.into()).or_default()
    }

    pub fn id(&self, node: &str) -> Option<NodeId> {
        self.sites.get(node)?.id
    }

    pub fn open(&mut self, node: &str) {
        self.opened.extend(self.id(node));
        self.version += 1;
    }

    /// `ledger`, without a copy of its own of what other nodes have too.
    pub fn deduplicated(&mut self, mut ledger: Ledger) -> Ledger {
        ledger.mig_profiles = self.mig_profiles.share(&ledger.mig_profiles);
        ledger
    }

    /// Whether `held` books a GPU that is unhealthy.
    pub fn is_ailing(&self, held: &Allocation) -> bool {
        let ledger = self
            .sites
            .get(&held.node)
            .and_then(|site| site.book.stored());
        let gpus = ledger
            .iter()
            .flat_map(|ledger| &ledger.status.inventory.gpus);
        gpus.filter(|gpu| gpu.unhealthy.is_some()).any(|gpu| {
            let mut requests = held.grant().requests.into_iter();
            requests.any(|request| !request.admin && request.gpus.contains_key(&gpu.uuid))
        })
    }

    /// Whether its node cannot prepare `held`, because a GPU refuses a MIG change.
    pub fn is_refused(&self, held: &Allocation) -> bool {
        let ledger = self
            .sites
            .get(&held.node)
            .and_then(|site| site.book.stored());
        ledger.is_some_and(|ledger| ledger.status.refused.contains(&held.id))
    }

    /// Shows the allocator the node's ledger, or takes the node away from it.
    pub fn sync_gpus(&mut self, name: &str, around: &Surroundings) {
        let Some(site) = self.sites.get_mut(name) else {
            return;
        };
        // A ledger that belongs to an earlier node of this name is about to be collected. One
        // that was orphaned never will be, and so serves the next node too.
        let takes_claims =
            (around.nodes.get(name).zip(site.book.stored())).is_some_and(|(node, ledger)| {
                node.is_served() && ledger.owner.as_ref().is_none_or(|uid| *uid == node.uid)
            });
        let id = match (site.id, takes_claims) {
            (None, false) => return,
            (Some(id), false) => {
                site.id = None;
                self.opened.remove(&id);
                self.version += 1;
                return self.cluster.remove_node(id);
            }
            (Some(id), true) => id,
            (None, true) => {
                let id = *site.id.insert(self.cluster.add_node());
                self.names
                    .resize(self.names.len().max(id.index() + 1), String::new());
                self.names[id.index()] = name.into();
                self.sync_resources(name, around);
                self.sync_holds(name);
                self.open(name);
                id
            }
        };
        let gpus = (self.sites[name].book.gpus())
            .restricted(&around.nodes[name].restrictions)
            .tainted(self.taint_rules.reaching(name));
        if *self.cluster.gpus(id) != gpus {
            self.cluster.set_gpus(id, gpus);
            self.version += 1;
            let site = self.site(name);
            site.daemons = site.book.daemons();
            self.sync_resources(name, around);
        }
    }

    /// Shows the allocator what the node's pods leave of its CPU, memory and pod slots.
    pub fn sync_resources(&mut self, name: &str, around: &Surroundings) {
        let (Some(id), Some(node)) = (self.id(name), around.nodes.get(name)) else {
            return;
        };
        let (vacated, mut free) = around.residents.room(name, node.allocatable);
        free.pods = free.pods.saturating_sub(self.site(name).daemons);
        let before = std::mem::replace(&mut self.site(name).free, free);
        self.cluster.set_resources(id, vacated, free);
        self.version += u64::from(free != before);
        if free.cpu_millis > before.cpu_millis
            || free.memory_bytes > before.memory_bytes
            || free.pods > before.pods
        {
            self.open(name);
        }
    }

    pub fn hold(&mut self, node: &str, pod: Key, gpus: &[GpuUuid], priority: i32) {
        self.site(node).holds.insert(
            pod,
            gpus.iter().map(|gpu| (gpu.clone(), priority)).collect(),
        );
        self.sync_holds(node);
    }

    /// The caller opens the node, unless the pod holds the same GPUs again.
    pub fn let_go(&mut self, node: &str, pod: &Key) {
        if let Some(site) = self.sites.get_mut(node) {
            site.holds.remove(pod);
            self.sync_holds(node);
        }
    }

    fn sync_holds(&mut self, node: &str) {
        if let Some(Site {
            id: Some(id),
            holds,
            ..
        }) = self.sites.get(node)
        {
            self.cluster
                .set_holds(*id, holds.values().flatten().cloned().collect());
        }
    }
}

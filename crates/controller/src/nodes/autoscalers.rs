//! Keeps node autoscalers working, and away from nodes whose GPUs are in use.
//!
//! Cluster Autoscaler stops altogether when it copies a node that has a claim from a pool without a
//! ResourceSlice. So each served node has a slice, with no devices for the scheduler to allocate.
//! The slice has two side effects there, which this module makes up for:
//!
//! - The other nodes of that node group count as unready until they have one too.
//! - The node counts as unused, whatever its pods request.
//!
//! All this happens at ticks, and so never on a pod's way to its node.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use aliquot_api::{DRIVER, GpuLabel};

use crate::cache::Cache;
use crate::ledger::{Ledgers, NodeLedger};
use crate::model::{
    Interval, KeptFrom, Key, Node, NodeUpdate, ScaleDownAnnotations, Write, node_of_slice,
    slice_name,
};
use crate::work::Work;

/// Cluster Autoscaler looks every 10 s, and Karpenter waits 15 s before it acts on what it saw.
const INTERVAL: Duration = Duration::from_secs(1);

/// An annotation outlasts its cause by this much, so that pods which follow each other cost no write.
const REMOVE_AFTER: Duration = Duration::from_secs(10);

/// How long a node's requests are high before it is annotated for that. Cluster Autoscaler waits
/// 10 minutes. The delay also lets Helm remove the controller once its hook has cleared the nodes.
const HIGH_REQUESTS_AFTER: Duration = Duration::from_secs(60);

/// The labels that name a node's group, in the order in which they are tried.
const GROUP_LABELS: [&str; 5] = [
    "cloud.google.com/gke-nodepool",
    "kubernetes.azure.com/agentpool",
    "eks.amazonaws.com/nodegroup",
    "alpha.eksctl.io/nodegroup-name",
    "kops.k8s.io/instancegroup",
];

#[derive(Default)]
pub struct Autoscalers {
    annotations: HashMap<String, ScaleDownAnnotations>,
    /// The nodes that have our slice.
    sliced: HashSet<String>,
    /// Since when each node has been waiting for a change of its annotations that is not urgent.
    delayed: HashMap<String, Instant>,
    writing: HashSet<String>,
    interval: Interval,
}

impl Autoscalers {
    pub fn put_node(&mut self, name: &str, annotations: Option<ScaleDownAnnotations>) {
        self.annotations.remove(name);
        self.annotations
            .extend(annotations.map(|it| (name.into(), it)));
    }

    /// For a slice that is gone or is another driver's, `is_ours` is false.
    pub fn put_slice(&mut self, name: &str, is_ours: bool) {
        let Some(node) = node_of_slice(name) else {
            return;
        };
        if is_ours {
            self.sliced.insert(node.into());
        } else if self.sliced.remove(node) {
            // A kubelet deletes it once when it starts, and once 30 s after it has lost the plugin.
            self.interval = Interval::default();
        }
    }

    pub fn slices(&self) -> impl Iterator<Item = Key> {
        (self.sliced.iter()).map(|node| Key::new("", &slice_name(node)))
    }

    pub fn written(&mut self, node: &str) {
        self.writing.remove(node);
    }

    pub fn tick(&mut self, now: Instant, cache: &Cache, ledgers: &Ledgers, work: &mut Work) {
        if !cache.has_synced || !self.interval.restart(INTERVAL, now) {
            return;
        }

        // No slice is made without the default DeviceClass, which is to own it.
        let has_class = cache.classes.by_name.contains_key(DRIVER);
        let served = cache.nodes.values().filter(|node| node.is_served());
        let served_groups: HashSet<_> = served.filter_map(group).collect();
        let delayed = std::mem::take(&mut self.delayed);
        let mut updates = Vec::new();
        for (name, node) in &cache.nodes {
            let ledger = ledgers.of(name);
            let needs_slice = node.is_served()
                || cache.allocations_on(name).next().is_some()
                || ledger.grants().next().is_some()
                || group(node).is_some_and(|group| served_groups.contains(&group));
            let has_slice = match (self.sliced.contains(name), needs_slice) {
                (false, true) if has_class => Some(true),
                (true, false) => Some(false),
                _ => None,
            };
            let is_busy = is_busy(node, ledger, cache);
            let is_loaded = needs_slice && !is_busy && has_high_requests(node, cache);
            let since = delayed.get(name).copied().unwrap_or(now);
            let annotations = self.annotate(name, is_busy, is_loaded, since, now);
            if has_slice.is_some() || annotations.is_some() {
                updates.push(NodeUpdate::new(name.clone(), has_slice, annotations));
            }
        }
        let gone = (self.sliced.iter()).filter(|node| !cache.nodes.contains_key(*node));
        updates.extend(gone.map(|node| NodeUpdate::new(node.clone(), Some(false), None)));
        updates.retain(|update| self.writing.insert(update.node.clone()));
        (work.writes).extend(updates.into_iter().map(Write::UpdateNode));
    }

    /// The patch that is due. A change that may wait has been wanted `since`.
    fn annotate(
        &mut self,
        node: &str,
        is_busy: bool,
        is_loaded: bool,
        since: Instant,
        now: Instant,
    ) -> Option<serde_json::Value> {
        let annotations = self.annotations.get(node)?;
        let ours = annotations.ours();
        let urgent = annotations.patch(KeptFrom {
            cluster_autoscaler: is_busy || ours.cluster_autoscaler,
            karpenter: is_busy || ours.karpenter,
        });
        if urgent.is_some() {
            return urgent;
        }
        let patch = annotations.patch(KeptFrom {
            cluster_autoscaler: is_busy || is_loaded,
            karpenter: is_busy,
        })?;
        self.delayed.insert(node.into(), since);
        let delay = match is_loaded && ours == KeptFrom::default() {
            true => HIGH_REQUESTS_AFTER,
            false => REMOVE_AFTER,
        };
        (now >= since + delay).then_some(patch)
    }
}

fn group(node: &Node) -> Option<&String> {
    GROUP_LABELS.iter().find_map(|key| node.labels.get(*key))
}

/// Admin access does not count, or a monitor's DaemonSet would keep every node. Nor do the grants of
/// a dead node whose pods have been deleted, since only its removal ends those. A DaemonSet's pod
/// is never deleted from a dead node.
fn is_busy(node: &Node, ledger: &NodeLedger, cache: &Cache) -> bool {
    let has_live_pod = || {
        let mut pods = cache.pods_by_node.on(&node.name).map(|(_, pod)| &pod.info);
        pods.any(|pod| pod.has_claims && !pod.is_terminating() && !pod.outlasts_drain)
    };
    ledger.requests().any(|request| !request.admin) && (node.is_ready || has_live_pod())
}

/// Whether Cluster Autoscaler would keep the node if it had no slice, at its default threshold.
fn has_high_requests(node: &Node, cache: &Cache) -> bool {
    let all = node.allocatable;
    let (_, free) = cache.pods_by_node.room(&node.name, all);
    let is_high = |free: u64, all: u64| free < all.div_ceil(2);
    (is_high(free.cpu_millis, all.cpu_millis) || is_high(free.memory_bytes, all.memory_bytes))
        && node.is_ready
        && GpuLabel::of(&node.labels).is_none()
}

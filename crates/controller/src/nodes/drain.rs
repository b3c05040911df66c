//! Lets a drain evict the MPS daemons that would otherwise hold it up for ever.
//!
//! A daemon's disruption budget keeps it until its last client has gone, but a drain leaves
//! DaemonSets' pods and static ones where they are. Once only those have claims on a node that is
//! cordoned or being removed, its daemons' pods get a label that takes them out of the budget.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use aliquot_api::{MPS_DAEMON_LABEL, removing_autoscaler};

use crate::cache::Cache;
use crate::model::{CORDON, DRAINABLE_LABEL, Interval, PodPatch, PodRef};
use crate::work::Work;

/// This is long enough for the watch to show a write, and shorter than a drain's pause between tries.
const INTERVAL: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Drains {
    /// The nodes that have changed, until their daemons' labels are seen to be right.
    changed: BTreeSet<String>,
    interval: Interval,
}

impl Drains {
    pub fn observe(&mut self, changed_nodes: &BTreeSet<String>) {
        self.changed.extend(changed_nodes.iter().cloned());
    }

    pub fn tick(&mut self, now: Instant, cache: &Cache, work: &mut Work) {
        if !self.interval.restart(INTERVAL, now) {
            return;
        }
        self.changed.retain(|name| {
            let pods = cache.pods_by_node.on(name);
            let is_drained = cache.nodes.get(name).is_some_and(|node| {
                node.taints.iter().any(|taint| taint.key == CORDON)
                    || removing_autoscaler(&node.taints).is_some()
            });
            let is_drainable = is_drained
                && (pods.clone()).all(|(_, pod)| !pod.info.has_claims || pod.info.outlasts_drain);
            let mislabelled = pods.filter(|(_, pod)| {
                pod.info.labels.contains_key(MPS_DAEMON_LABEL)
                    && !pod.info.is_terminating()
                    && pod.info.labels.contains_key(DRAINABLE_LABEL) != is_drainable
            });
            let before = work.writes.len();
            for (key, pod) in mislabelled {
                let patch = PodPatch::Drainable(is_drainable);
                work.patch_pod(PodRef::new(key, &pod.uid), patch);
            }
            work.writes.len() > before
        });
    }
}

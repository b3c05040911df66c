//! Lets a drain evict the MPS daemons that would otherwise hold it up for ever.
//!
//! A daemon's disruption budget keeps it until its last client has gone, but a drain leaves
//! DaemonSets' pods and static ones where they are. Once only those have claims on a node that is
//! cordoned or that an autoscaler is removing, its daemons' pods get a label that takes them out
//! of the budget.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use aliquot_api::{MPS_DAEMON_LABEL, removing_autoscaler};

use super::State;
use crate::objects::PodRef;
use crate::writes::{DRAINABLE_LABEL, Write};

/// Long enough for the watch to show a write, and shorter than a drain's pause between tries.
const INTERVAL: Duration = Duration::from_secs(2);

const CORDON: &str = "node.kubernetes.io/unschedulable";

#[derive(Default)]
pub struct Drains {
    /// The nodes that have changed, or whose pods have, until their daemons' labels are seen to be right.
    pub stale: BTreeSet<String>,
    looked: Option<Instant>,
}

impl State {
    pub(super) fn label_drainable(&mut self, now: Instant) {
        if self
            .drains
            .looked
            .is_some_and(|looked| now < looked + INTERVAL)
        {
            return;
        }
        self.drains.looked = Some(now);
        self.drains.stale.retain(|name| {
            let pods =
                || (self.around.residents.on(name)).map(|(key, pod)| (key, pod, &pod.profile));
            let is_drained = self.around.nodes.get(name).is_some_and(|node| {
                node.taints.iter().any(|taint| taint.key == CORDON)
                    || removing_autoscaler(&node.taints).is_some()
            });
            let is_drainable =
                is_drained && pods().all(|(.., it)| !it.has_claims || it.outlasts_drain);
            let mislabelled = pods().filter(|(.., it)| {
                it.labels.contains_key(MPS_DAEMON_LABEL)
                    && !it.terminating
                    && it.labels.contains_key(DRAINABLE_LABEL) != is_drainable
            });
            let before = self.writes.len();
            self.writes.extend(mislabelled.map(|(key, pod, _)| {
                let (key, uid) = (key.clone(), pod.uid.to_string());
                Write::LabelDrainable(PodRef { key, uid }, is_drainable)
            }));
            self.writes.len() > before
        });
    }
}

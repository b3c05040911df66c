//! Keeps the MPS daemons' disruption budget for just as long as there is a daemon, so that a cluster
//! without one has no budget of Aliquot's to hold up its upgrades.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use aliquot_api::MPS_DAEMON_LABEL;

use crate::model::{DAEMON_BUDGET, DisruptionBudget, Key, Pod, Write};

/// A write that the watch has not shown by then is made again.
const RETRY_AFTER: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct DaemonBudget {
    key: Key,
    daemons: HashSet<Key>,
    exists: bool,
    /// A rollback makes an earlier chart's budget before it stops this controller.
    is_managed_by_helm: bool,
    /// When a write was asked for that the watch has yet to show.
    asked: Option<Instant>,
}

impl DaemonBudget {
    pub fn new(namespace: &str) -> Self {
        Self {
            key: Key::new(namespace, DAEMON_BUDGET),
            ..Self::default()
        }
    }

    pub fn observe_pod(&mut self, key: &Key, pod: Option<&Pod>) {
        if key.namespace == self.key.namespace {
            let pod = pod.filter(|pod| pod.node.is_some() && !pod.finished);
            match pod.is_some_and(|pod| pod.info.labels.contains_key(MPS_DAEMON_LABEL)) {
                true => self.daemons.insert(key.clone()),
                false => self.daemons.remove(key),
            };
        }
    }

    pub fn observe_budget(&mut self, key: &Key, budget: Option<&DisruptionBudget>) {
        if *key == self.key {
            (self.exists, self.asked) = (budget.is_some(), None);
            self.is_managed_by_helm = budget.is_some_and(|it| it.is_managed_by_helm);
        }
    }

    /// The caller must have seen all pods and all budgets.
    pub fn write(&mut self, now: Instant) -> Option<Write> {
        let is_wanted = !self.daemons.is_empty() || self.is_managed_by_helm;
        let is_awaited = self.asked.is_some_and(|at| now < at + RETRY_AFTER);
        (is_wanted != self.exists && !is_awaited).then(|| {
            self.asked = Some(now);
            Write::DaemonBudget(is_wanted)
        })
    }
}

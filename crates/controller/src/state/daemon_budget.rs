//! Keeps the MPS daemons' disruption budget in being for just as long as there is a daemon, so that
//! a cluster without one has no budget of Aliquot's to hold up its upgrades.

use std::time::{Duration, Instant};

use aliquot_api::MPS_DAEMON_LABEL;

use crate::suit::Resident;
use crate::writes::Write;

/// A write that the watch has not shown by then is made again.
const RETRY_AFTER: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct DaemonBudget {
    daemons: usize,
    exists: bool,
    /// When a write was asked for that the watch has yet to show.
    asked: Option<Instant>,
}

impl DaemonBudget {
    /// Takes a change to one of the pods in Aliquot's namespace.
    pub fn count(&mut self, before: Option<&Resident>, after: Option<&Resident>) {
        let [before, after] = [before, after]
            .map(|pod| pod.is_some_and(|pod| pod.profile.labels.contains_key(MPS_DAEMON_LABEL)));
        self.daemons = self.daemons + usize::from(after) - usize::from(before);
    }

    pub fn observe(&mut self, exists: bool) {
        (self.exists, self.asked) = (exists, None);
    }

    /// Only for a caller that has seen all pods and all budgets.
    pub fn write(&mut self, now: Instant) -> Option<Write> {
        let is_wanted = self.daemons > 0;
        let is_awaited = self.asked.is_some_and(|at| now < at + RETRY_AFTER);
        (is_wanted != self.exists && !is_awaited).then(|| {
            self.asked = Some(now);
            Write::DaemonBudget(is_wanted)
        })
    }
}

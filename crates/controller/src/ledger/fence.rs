//! Makes sure that the grants which budgets count are all that there will be.
//!
//! A ledger's generation guards one node, but a budget spans them all. So while any budget or quota exists,
//! a leader writes its mark into every ledger that lacks it, which fails whatever an earlier leader
//! decided before. Pods under a budget wait for that; other pods do not. A leader that sees another's
//! new mark decides nothing until it has read the Lease again, in case it has been replaced.
//!
//! A write whose fate is unknown may also land late, and is fenced out in the same way.
//!
//! Nobody waits for a ledger that is unwritable. A grant may still appear in it, but a grant gives
//! no GPU until it is in its claim, and a leader puts it there only if its own write has succeeded
//! within its term. Such a grant is counted once it is seen, and freed like any that no claim has.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use tracing::{error, info};
use uuid::Uuid;

use super::node::{Failures, NodeLedger};
use crate::model::{Ledger, Write};
use crate::work::Work;

/// Half of the writer's slots, so that pods without a budget do not queue behind thousands of these.
const MAX_IN_FLIGHT: usize = 16;

/// The ledgers whose writes fail get fewer slots, since each may hold one until it times out.
const MAX_RETRIES_IN_FLIGHT: usize = 8;

/// How long a ledger is left alone after a repeated failure.
const RETRY_AFTER: Duration = Duration::from_secs(2);

/// A pod that waits for less than this is not worth a write.
const REPORT_AFTER: Duration = Duration::from_secs(10);

pub struct Fence {
    /// Each of this process's marks starts with it.
    pub(super) mark: String,
    /// The nodes in whose ledgers a grant that is not counted may yet appear.
    open: BTreeSet<String>,
    /// The nodes whose ledger's last write failed. They are fenced even without budgets, which shows
    /// when they can be written again.
    failing: BTreeSet<String>,
    /// The nodes whose ledgers have failed for so long that nobody waits for them.
    unwritable: BTreeSet<String>,
    /// Since when an open ledger has kept budgets from being counted.
    since: Option<Instant>,
    /// Another leader's mark has appeared since the Lease was last read, or that read failed.
    in_doubt: bool,
    is_reading_lease: bool,
}

impl Default for Fence {
    fn default() -> Self {
        Self {
            mark: Uuid::new_v4().simple().to_string(),
            open: BTreeSet::new(),
            failing: BTreeSet::new(),
            unwritable: BTreeSet::new(),
            since: None,
            in_doubt: false,
            is_reading_lease: false,
        }
    }
}

impl Fence {
    pub fn is_closed(&self) -> bool {
        self.open.is_empty()
    }

    pub fn is_unwritable(&self, node: &str) -> bool {
        self.unwritable.contains(node)
    }

    /// Whether pods have waited for the fence long enough to be told so.
    pub fn is_slow(&self, now: Instant) -> bool {
        self.since.is_some_and(|since| since + REPORT_AFTER <= now)
    }

    /// Looks at a change that the watch has brought.
    pub(super) fn observe(&mut self, old: Option<&Ledger>, new: Option<&Ledger>) {
        let [old, new] = [old, new].map(|ledger| ledger?.fence.as_ref());
        self.in_doubt |= new != old && new.is_some_and(|new| !new.starts_with(&self.mark));
    }

    /// While this replica may have lost the Lease, returns the only writes that it may make.
    pub fn doubt(&mut self) -> Option<Vec<Write>> {
        if self.is_reading_lease {
            return Some(Vec::new());
        }
        self.is_reading_lease = std::mem::take(&mut self.in_doubt);
        self.is_reading_lease.then(|| vec![Write::ConfirmLead])
    }

    pub fn lease_read(&mut self, leads: bool) {
        self.is_reading_lease = false;
        self.in_doubt |= !leads;
    }

    /// Notes how far one ledger has come.
    pub(super) fn review(&mut self, node: &str, ledger: &NodeLedger, work: &mut Work) {
        let is_unwritable = ledger.is_unwritable();
        let is_open = !ledger.is_fenced(&self.mark) && !is_unwritable;
        include(&mut self.open, node, is_open);
        include(&mut self.failing, node, ledger.failures().is_some());
        if include(&mut self.unwritable, node, is_unwritable) {
            match is_unwritable {
                true => error!(
                    node,
                    "the ledger cannot be written, so the node takes no new claims"
                ),
                false => info!(node, "the ledger can be written again"),
            }
            work.open(node);
        }
    }

    /// Notes whether budgets wait for the fence. Returns whether they have just stopped waiting.
    pub(super) fn set_needed(&mut self, is_needed: bool, now: Instant) -> bool {
        let before = self.since;
        self.since = (is_needed && !self.is_closed()).then(|| before.unwrap_or(now));
        before.is_some() && self.since.is_none()
    }

    /// The nodes whose ledgers are to be marked next. Those that fail take turns, so that a few which
    /// never recover do not hold up the others.
    pub(super) fn due(&self, ledgers: &HashMap<String, NodeLedger>, now: Instant) -> Vec<String> {
        let mut retries = Vec::from_iter(self.failing.iter().filter_map(|node| {
            let Failures { count, last, .. } = ledgers.get(node)?.failures()?;
            (count == 1 || last + RETRY_AFTER <= now).then_some((last, node))
        }));
        retries.sort_unstable();
        let retries = retries.into_iter().take(MAX_RETRIES_IN_FLIGHT);
        let first_tries = self.open.difference(&self.failing);
        let first_tries = first_tries.take(self.since.map_or(0, |_| MAX_IN_FLIGHT));
        (retries.map(|(_, node)| node).chain(first_tries).cloned()).collect()
    }
}

/// Returns whether that changed the set.
fn include(set: &mut BTreeSet<String>, node: &str, is_in: bool) -> bool {
    match is_in {
        true => set.insert(node.into()),
        false => set.remove(node),
    }
}

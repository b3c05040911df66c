//! Makes sure that the grants which budgets count are all that there will be.
//!
//! A ledger's generation guards one node, but a budget spans them all. So while any budget or quota exists,
//! a leader writes its mark into every ledger that lacks it, which fails whatever an earlier leader
//! decided before. Pods under a budget wait for that; other pods do not. A leader that sees a new
//! mark of another's decides nothing until it has read the Lease again, so it cannot build on it.
//!
//! A write whose fate is unknown may also land late, and is fenced out in the same way.
//!
//! Nobody waits for a ledger that is unwritable. A grant may still appear in it, but a grant gives
//! no GPU until it is in its claim, and a leader puts it there only if its own write has succeeded
//! within its term. Such a grant is counted once it is seen, and freed like any that no claim has.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use tracing::{error, info};
use uuid::Uuid;

use super::State;
use super::book::Failures;
use crate::objects::{Claim, Key, Ledger};
use crate::writes::{Edit, Write};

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
    pub mark: String,
    /// The nodes in whose ledgers a grant that is not counted may yet appear.
    open: BTreeSet<String>,
    /// The nodes whose ledger's last write failed. They are fenced even without budgets, which shows
    /// when they can be written again.
    failing: BTreeSet<String>,
    /// Since when an open ledger has kept budgets from being counted.
    since: Option<Instant>,
    /// Another's mark has appeared since the last reading of the Lease began, or that one failed.
    in_doubt: bool,
    is_reading_lease: bool,
}

impl Default for Fence {
    fn default() -> Self {
        Self {
            mark: Uuid::new_v4().simple().to_string(),
            open: BTreeSet::new(),
            failing: BTreeSet::new(),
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

    /// Looks at a change that the watch has brought.
    pub fn observe(&mut self, old: Option<&Ledger>, new: Option<&Ledger>) {
        let [old, new] = [old, new].map(|ledger| ledger?.fence.as_ref());
        self.in_doubt |= new != old && new.is_some_and(|new| !new.starts_with(&self.mark));
    }

    /// `Some` while nothing may be decided, with what to do about that.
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
}

impl State {
    pub(super) fn check_fence(&mut self, node: &str) {
        let book = &self.fleet.sites[node].book;
        let is_open = !book.is_fenced(&self.fence.mark) && !book.is_unwritable();
        include(&mut self.fence.open, node, is_open);
        include(&mut self.fence.failing, node, book.failures().is_some());
        if include(&mut self.around.unwritable, node, book.is_unwritable()) {
            if book.is_unwritable() {
                error!(
                    node,
                    "the ledger cannot be written, so the node takes no new claims"
                );
            } else {
                info!(node, "the ledger can be written again");
            }
            self.fleet.open(node);
        }
        self.take_back_late_grants(node);
    }

    /// An old leader whose clock has stood still can put a late grant in its claim after all.
    fn take_back_late_grants(&mut self, node: &str) {
        let late = self.fleet.sites[node].book.late_grants();
        let overdrawing = late.filter_map(|(id, grant)| {
            let claim = Key::new(&grant.claim.namespace, &grant.claim.name);
            let held = self.claims.get(&claim).and_then(Claim::allocation)?;
            (held.id == *id && self.accounts.is_overdrawn_by(grant)).then_some(claim)
        });
        for claim in Vec::from_iter(overdrawing) {
            self.deallocate(&claim);
        }
    }

    /// Fences the next few ledgers, or wakes the pods that waited for the last.
    pub(super) fn close_fence(&mut self, now: Instant) {
        let mut next = self.failing_ledgers_due(now);
        if self.fence.is_closed() || !self.accounts.has_limits() {
            if self.fence.since.take().is_some() {
                self.stale_pods.extend(self.deferred.iter().cloned());
            }
        } else {
            self.fence.since.get_or_insert(now);
            let sound = self.fence.open.difference(&self.fence.failing);
            next.extend(sound.take(MAX_IN_FLIGHT).cloned());
        }
        for node in next {
            let book = &mut self.fleet.site(&node).book;
            if let Some(ledger) = book.stored().filter(|_| !book.is_fencing()) {
                // It has to differ from the last, or the generation would stay.
                let mark = format!("{}/{}", self.fence.mark, ledger.generation);
                book.queue(Edit::Fence(mark));
                self.stale_nodes.insert(node);
            }
        }
    }

    /// They take turns, so that a few that never recover do not keep the others from it.
    fn failing_ledgers_due(&self, now: Instant) -> Vec<String> {
        let mut due = Vec::from_iter(self.fence.failing.iter().filter_map(|node| {
            let Failures { count, last, .. } = self.fleet.sites.get(node)?.book.failures()?;
            (count == 1 || last + RETRY_AFTER <= now).then_some((last, node))
        }));
        due.sort_unstable();
        let first = due.into_iter().take(MAX_RETRIES_IN_FLIGHT);
        first.map(|(_, node)| node.clone()).collect()
    }

    pub(super) fn report_slow_fence(&mut self, now: Instant) {
        if (self.fence.since).is_none_or(|since| now < since + REPORT_AFTER) {
            return;
        }
        let untold = self.deferred.iter().filter(|pod| {
            !self.told_to_wait.contains_key(pod) && self.accounts.tenants.is_active(&pod.namespace)
        });
        for pod in Vec::from_iter(untold.cloned()) {
            let message = "the controller must write to every node's ledger before it counts \
                           budgets; if this lasts, its log says which write fails";
            self.report_waiting(&pod, "CountingBudgets", message.into());
        }
    }
}

/// Returns whether that changed the set.
fn include(set: &mut BTreeSet<String>, node: &str, is_in: bool) -> bool {
    if is_in {
        set.insert(node.into())
    } else {
        set.remove(node)
    }
}

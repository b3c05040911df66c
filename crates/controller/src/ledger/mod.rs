//! The grants on every node, from the moment one is assumed until its node has released it.
//!
//! A grant is written to its node's ledger first, and only then to its claim. [`edits`] has every
//! change that the controller makes to a ledger.

mod claims;
mod deadlines;
mod edits;
mod fence;
mod node;

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use aliquot_allocator::Interned;
use aliquot_api::{Closure, Grant, GrantId};
use kube::runtime::events::EventType;
use tracing::info;

use self::claims::ClaimWrites;
use self::fence::Fence;
pub use self::node::{NodeLedger, daemons};
use crate::cache::Cache;
use crate::model::{Allocate, Edit, Event, Failure, Key, Ledger, MigProfiles, Subject, Write};
use crate::quota::Quotas;
use crate::work::Work;

#[derive(Default)]
pub struct Ledgers {
    pub claims: ClaimWrites,
    pub fence: Fence,
    /// This has each node that has a ledger, should have one, or has claims allocated on it.
    nodes: HashMap<String, NodeLedger>,
    empty: NodeLedger,
    /// The grants that this leader made, and none of whose pods has been seen on the node.
    never_bound: HashMap<Key, GrantId>,
    /// The nodes on which a terminating pod or an abandoned grant may have a deadline to come.
    with_deadlines: BTreeSet<String>,
    mig_profiles: Interned<MigProfiles>,
}

impl Ledgers {
    pub fn of(&self, node: &str) -> &NodeLedger {
        self.nodes.get(node).unwrap_or(&self.empty)
    }

    fn of_mut(&mut self, node: &str) -> &mut NodeLedger {
        self.nodes.entry(node.into()).or_default()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &NodeLedger)> {
        self.nodes.iter()
    }

    /// Takes in a change that the watch has brought.
    pub fn put(&mut self, node: &str, mut ledger: Option<Ledger>, work: &mut Work) {
        if let Some(ledger) = &mut ledger {
            ledger.mig_profiles = self.mig_profiles.share(&ledger.mig_profiles);
        }
        let old = self.nodes.get(node).and_then(NodeLedger::stored);
        self.fence.observe(old, ledger.as_ref());
        if self.of_mut(node).store(ledger) {
            work.open(node);
        }
        work.reconcile(node);
    }

    /// The write that stores the node's queued edits, unless one is under way.
    pub fn flush(&mut self, node: &str) -> Option<Write> {
        self.nodes.get_mut(node)?.flush(node)
    }

    /// Ends a ledger's write, and starts the writes of the claims whose grants it has stored.
    /// Returns the allocations that have failed with it.
    pub fn written(
        &mut self,
        node: &str,
        result: Result<&Ledger, &Failure>,
        now: Instant,
        cache: &Cache,
        work: &mut Work,
    ) -> Vec<Allocate> {
        let (edits, has_opened) = match result {
            Ok(ledger) => {
                // A copy made here reuses this thread's heap, where the one that it replaces lies.
                // Without that, fencing every ledger would double their memory.
                let mig_profiles = self.mig_profiles.share(&ledger.mig_profiles);
                self.of_mut(node).written(Ledger {
                    mig_profiles,
                    ..ledger.clone()
                })
            }
            Err(failure) => (self.of_mut(node).failed(failure, now), true),
        };
        if has_opened {
            work.open(node);
        }
        work.reconcile(node);
        let mut failed = Vec::new();
        for edit in edits {
            match edit {
                Edit::Close(closure) if result.is_ok() => announce(node, closure, work),
                Edit::Add(id, grant) => {
                    let claim = Key::from(&grant.claim);
                    let assumed = self.claims.allocating(&claim);
                    match assumed.filter(|it| it.allocation.id == id) {
                        // A grant that was put back into a ledger is in its claim already.
                        None => {}
                        Some(it) if result.is_ok() => {
                            work.writes.push(Write::Allocate(Box::new(it.clone())))
                        }
                        Some(_) => {
                            self.never_bound.remove(&claim);
                            failed.extend(self.claims.end(&claim, cache, work));
                        }
                    }
                }
                _ => {}
            }
        }
        failed
    }

    /// Counts the node's grants against their quotas, including any that its ledger has lost.
    pub fn count(&self, node: &str, cache: &Cache, quotas: &mut Quotas) {
        if quotas.is_counting() {
            let lost = self.lost_grants(node, cache);
            let lost = lost.iter().map(|(_, grant)| grant);
            quotas.count(node, self.of(node).grants().chain(lost), cache);
        }
    }

    /// The grants that claims have on `node`, if it exists, but that its ledger lacks.
    fn lost_grants(&self, node: &str, cache: &Cache) -> Vec<(GrantId, Grant)> {
        let (ledger, exists) = (self.of(node), cache.nodes.contains_key(node));
        let lost = (cache.allocations_on(node)).filter(|(_, it)| exists && !ledger.knows(&it.id));
        let lost = lost.filter_map(|(key, it)| Some((it.id.clone(), cache.claim(key)?.grant()?)));
        lost.collect()
    }
}

/// The event follows the ledger's write, so that a new leader does not record it again.
fn announce(node: &str, closure: Option<Closure>, work: &mut Work) {
    let (type_, reason, message) = match closure {
        Some(Closure { reason, cause, fix }) => (
            EventType::Warning,
            format!("{reason:?}"),
            format!("the node takes no new claims, because {cause}. Fix: {fix}"),
        ),
        None => (
            EventType::Normal,
            "Reopened".into(),
            "the node takes claims again".into(),
        ),
    };
    info!(node, reason, detail = message, "node opened or closed");
    let about = Subject::Node(node.into());
    work.record(Event::new(about, type_, reason, message));
}

//! Keeps the ledger's status true, and writes it only when it is not.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::cluster::ledger::LedgerClient;
use crate::driver::InventoryCache;
use crate::host::HostMachine;
use crate::monitor::IdleGrants;
use crate::node::Node;

/// Nothing urgent waits on grants being listed as prepared or idle, so a burst of them costs one write.
const PREPARED_DELAY: Duration = Duration::from_secs(1);

/// Never returns.
pub async fn report(
    client: &LedgerClient,
    node: &Node<HostMachine>,
    cache: &InventoryCache,
    mut idle: watch::Receiver<IdleGrants>,
) {
    cache.until_complete().await;
    let mut inventory = cache.inventory();
    let (mut seen, mut changes) = (client.subscribe(), node.changes());
    let mut due = None;
    loop {
        let ledger = seen.borrow_and_update().clone();
        let mut status = node.status(inventory.borrow_and_update().clone());
        status.idle.clone_from(&idle.borrow_and_update());
        status.idle.retain(|id, _| status.prepared.contains(id));
        match ledger.filter(|ledger| ledger.status.as_ref() != Some(&status)) {
            None => due = None,
            Some(ledger) => {
                let deadline = *due.get_or_insert(Instant::now() + PREPARED_DELAY);
                let can_wait = ledger.status.as_ref().is_some_and(|old| {
                    old.inventory == status.inventory
                        && old.refused.is_superset(&status.refused)
                        && old.released.is_superset(&status.released)
                        && (status.resized.is_empty() || old.resized == status.resized)
                        && (old.idle.keys()).all(|id| status.idle.contains_key(id))
                });
                if !can_wait || deadline <= Instant::now() {
                    due = None;
                    client.write_status(&ledger, &status).await;
                    continue;
                }
            }
        }
        tokio::select! {
            _ = seen.changed() => {}
            _ = inventory.changed() => {}
            _ = idle.changed() => {}
            _ = changes.changed() => {}
            () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
        }
    }
}

//! Keeps the ledger's status true, and writes it only when it is not.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::cluster::ledger::LedgerClient;
use crate::driver::InventoryCache;
use crate::host::HostMachine;
use crate::node::Node;

/// Nothing waits on the list of prepared grants, so it is delayed, and a burst of pods costs one write.
const PREPARED_DELAY: Duration = Duration::from_secs(1);

/// Never returns.
pub async fn report(client: &LedgerClient, node: &Node<HostMachine>, cache: &InventoryCache) {
    cache.until_complete().await;
    let mut inventory = cache.inventory();
    let (mut seen, mut changes) = (client.subscribe(), node.changes());
    let mut due = None;
    loop {
        let ledger = seen.borrow_and_update().clone();
        let status = node.status(inventory.borrow_and_update().clone());
        match ledger.filter(|ledger| ledger.status.as_ref() != Some(&status)) {
            None => due = None,
            Some(ledger) => {
                let deadline = *due.get_or_insert(Instant::now() + PREPARED_DELAY);
                let can_wait = ledger.status.as_ref().is_some_and(|old| {
                    old.inventory == status.inventory
                        && old.refused.is_superset(&status.refused)
                        && old.released.is_superset(&status.released)
                        && (status.resized.is_empty() || old.resized == status.resized)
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
            _ = changes.changed() => {}
            () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
        }
    }
}

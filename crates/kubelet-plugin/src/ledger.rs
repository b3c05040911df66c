//! The node's side of its ledger: reading the grants, and writing the status.

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use aliquot_api::{ClaimUid, Grant, GrantId, LedgerStatus, NodeAllocationState};
use futures::StreamExt;
use kube::api::{Patch, PatchParams};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::watch_object;
use kube::{Api, Client};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::warn;

use crate::calls::{call_api, watch_backoff};
use crate::error::{Error, chain};
use crate::findings::Findings;
use crate::host::Host;
use crate::node::Node;

/// Nothing waits on the list of prepared grants, so a burst of pods costs one write, after it.
const PREPARED_DELAY: Duration = Duration::from_secs(1);

const RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Ledger {
    api: Api<NodeAllocationState>,
    name: String,
    /// `None` until the controller has created it.
    seen: watch::Sender<Option<NodeAllocationState>>,
    /// The last read, or the watch since then, has failed.
    in_doubt: watch::Sender<bool>,
}

impl Ledger {
    pub fn new(client: Client, name: String) -> Self {
        Self {
            api: Api::all(client),
            name,
            seen: watch::Sender::default(),
            in_doubt: watch::Sender::default(),
        }
    }

    /// Read afresh: the watch may still show a grant that has been freed.
    async fn read(&self) -> Result<NodeAllocationState, Error> {
        let read = call_api("read the NodeAllocationState", self.api.get(&self.name)).await;
        self.in_doubt.send_replace(read.is_err());
        read
    }

    /// Fails while the plugin cannot read grants. It asks the API server only after a failure.
    pub async fn check(&self) -> Result<(), Error> {
        if *self.in_doubt.borrow() {
            // A ledger that the controller has yet to make is no fault of the node's.
            call_api("read the NodeAllocationState", self.api.get_opt(&self.name)).await?;
            self.in_doubt.send_replace(false);
        }
        Ok(())
    }

    /// Returns the grants. The controller fills a new ledger only once it shows the GPUs.
    pub async fn introduce(&self, findings: &Findings) -> Result<BTreeMap<GrantId, Grant>, Error> {
        let ledger = self.read().await?;
        if (ledger.status.as_ref()).is_none_or(|status| status.inventory.gpus.is_empty()) {
            findings.until_driver_is_known().await;
            let inventory = findings.inventory().borrow().clone();
            self.write(
                &ledger,
                &LedgerStatus {
                    inventory,
                    ..LedgerStatus::default()
                },
            )
            .await;
        }
        Ok(ledger.spec.grants)
    }

    pub async fn live_grant(&self, claim: &ClaimUid) -> Result<(GrantId, Grant), Error> {
        let mut grants = self.read().await?.spec.grants.into_iter();
        grants
            .find(|(_, grant)| grant.claim.uid == *claim && !grant.releasing)
            .ok_or(Error::NoGrant)
    }

    /// Passes each change of the grants on to `node`. Never returns.
    pub async fn follow(&self, node: &Node<Host>) {
        let mut changes = pin!(watch_object(self.api.clone(), &self.name).backoff(watch_backoff()));
        while let Some(change) = changes.next().await {
            match change {
                Ok(ledger) => {
                    node.set_grants(
                        ledger
                            .as_ref()
                            .map(|l| l.spec.grants.clone())
                            .unwrap_or_default(),
                    );
                    self.seen.send_replace(ledger);
                }
                Err(error) => {
                    warn!(%error, "cannot watch the NodeAllocationState");
                    self.in_doubt.send_replace(true);
                }
            }
        }
    }

    /// Keeps the status true, writing only when it is not. Never returns.
    pub async fn report(&self, node: &Node<Host>, findings: &Findings) {
        findings.until_complete().await;
        let mut inventory = findings.inventory();
        let (mut seen, mut changes) = (self.seen.subscribe(), node.changes());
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
                    });
                    if !can_wait || deadline <= Instant::now() {
                        due = None;
                        self.write(&ledger, &status).await;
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

    async fn write(&self, ledger: &NodeAllocationState, status: &LedgerStatus) {
        let patch = json!([
            {"op": "test", "path": "/metadata/uid", "value": ledger.metadata.uid},
            {"op": "add", "path": "/status", "value": status},
        ]);
        let patch = Patch::Json::<()>(serde_json::from_value(patch).expect("a valid JSON patch"));
        let params = PatchParams::default();
        let write = self.api.patch_status(&self.name, &params, &patch);
        match call_api("write the NodeAllocationState's status", write).await {
            // What was sent, not what came back: a field that the server drops must not loop.
            Ok(_) => self.seen.send_modify(|seen| {
                if let Some(seen) = seen
                    .as_mut()
                    .filter(|s| s.metadata.uid == ledger.metadata.uid)
                {
                    seen.status = Some(status.clone());
                }
            }),
            Err(error) => {
                warn!(error = chain(&error), "will retry");
                sleep(RETRY_DELAY).await;
            }
        }
    }
}

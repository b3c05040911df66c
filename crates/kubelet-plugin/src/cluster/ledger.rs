//! The client for the node's ledger in the API server: it reads the grants and writes the status.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use aliquot_api::{ClaimUid, Grant, GrantId, LedgerStatus, NodeAllocationState};
use futures::StreamExt;
use kube::api::{Patch, PatchParams};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::watch_object;
use kube::{Api, Client};
use serde_json::json;
use tokio::sync::{OnceCell, watch};
use tokio::time::sleep;
use tracing::warn;

use crate::error::{Error, chain};
use crate::system::calls::{call_api, watch_backoff};

const RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct LedgerClient {
    api: Api<NodeAllocationState>,
    name: String,
    /// The ledger as last seen, or `None` until the controller has created it.
    seen: watch::Sender<Option<NodeAllocationState>>,
    /// Whether the last read, or the watch since then, has failed.
    in_doubt: watch::Sender<bool>,
    /// This is set once the status no longer has an earlier plugin's list of idle grants.
    is_idle_list_own: Arc<OnceCell<()>>,
}

impl LedgerClient {
    pub fn new(client: Client, name: String) -> Self {
        Self {
            api: Api::all(client),
            name,
            seen: watch::Sender::default(),
            in_doubt: watch::Sender::default(),
            is_idle_list_own: Arc::default(),
        }
    }

    /// Asks the API server, because the watch may still show a grant that has been freed.
    pub async fn read(&self) -> Result<NodeAllocationState, Error> {
        let read = call_api("read the NodeAllocationState", self.api.get(&self.name)).await;
        self.in_doubt.send_replace(read.is_err());
        read
    }

    /// Fails while the plugin cannot read grants. It asks the API server only at first, and after a
    /// failure.
    pub async fn check(&self) -> Result<(), Error> {
        (self
            .is_idle_list_own
            .get_or_try_init(|| self.retract_idle()))
        .await?;
        if *self.in_doubt.borrow() {
            // A ledger that the controller has yet to make is no fault of the node's.
            call_api("read the NodeAllocationState", self.api.get_opt(&self.name)).await?;
            self.in_doubt.send_replace(false);
        }
        Ok(())
    }

    /// The controller believes the list as soon as this plugin is ready, but the pods on it may have
    /// gone back to work while no plugin ran.
    async fn retract_idle(&self) -> Result<(), Error> {
        let ledger = call_api("read the NodeAllocationState", self.api.get_opt(&self.name)).await?;
        if (ledger.and_then(|it| it.status)).is_some_and(|status| !status.idle.is_empty()) {
            let (params, patch) = (PatchParams::default(), json!({"status": {"idle": null}}));
            let patch = Patch::Merge(patch);
            let write = self.api.patch_status(&self.name, &params, &patch);
            call_api("write the NodeAllocationState's status", write).await?;
        }
        Ok(())
    }

    pub async fn live_grant(&self, claim: &ClaimUid) -> Result<(GrantId, Grant), Error> {
        let mut grants = self.read().await?.spec.grants.into_iter();
        grants
            .find(|(_, grant)| grant.claim.uid == *claim && !grant.releasing)
            .ok_or(Error::NoGrant)
    }

    /// Passes each change of the grants to `on_change`. Never returns.
    pub async fn watch(&self, on_change: impl Fn(BTreeMap<GrantId, Grant>)) {
        let mut changes = pin!(watch_object(self.api.clone(), &self.name).backoff(watch_backoff()));
        while let Some(change) = changes.next().await {
            match change {
                Ok(ledger) => {
                    let grants = ledger.as_ref().map(|ledger| ledger.spec.grants.clone());
                    on_change(grants.unwrap_or_default());
                    self.seen.send_replace(ledger);
                }
                Err(error) => {
                    warn!(%error, "cannot watch the NodeAllocationState");
                    self.in_doubt.send_replace(true);
                }
            }
        }
    }

    pub fn subscribe(&self) -> watch::Receiver<Option<NodeAllocationState>> {
        self.seen.subscribe()
    }

    pub async fn write_status(&self, ledger: &NodeAllocationState, status: &LedgerStatus) {
        let patch = json!([
            {"op": "test", "path": "/metadata/uid", "value": ledger.metadata.uid},
            {"op": "add", "path": "/status", "value": status},
        ]);
        let patch = Patch::Json::<()>(serde_json::from_value(patch).expect("a valid JSON patch"));
        let params = PatchParams::default();
        let write = self.api.patch_status(&self.name, &params, &patch);
        match call_api("write the NodeAllocationState's status", write).await {
            // This keeps what was sent, or a field that the server drops would be written for ever.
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

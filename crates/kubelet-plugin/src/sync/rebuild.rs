//! Rebuilds a checkpoint that is corrupt or gone, and leaves running pods alone.
//!
//! A claim is held if the node has its CDI spec, and the ledger says what it was granted. After a
//! reboot there are no specs, and the kubelet prepares each claim again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use aliquot_api::{ClaimUid, Grant, GrantId, LedgerStatus};
use tracing::warn;

use crate::checkpoint::{CheckpointStore, Claim, Loss, Phase};
use crate::cluster::events::Event;
use crate::container::cdi;
use crate::error::{Error, chain};
use crate::host::HostMachine;

const RETRY_DELAY: Duration = Duration::from_secs(1);

/// These tries last long enough for a new leader to put the grants back.
const REFILL_TRIES: u32 = 30;

pub async fn rebuild(
    store: &CheckpointStore,
    loss: Loss,
    host: &HostMachine,
    node: &str,
) -> Result<(), Error> {
    let published = cdi::claims_in(&host.cdi_dir).map_err(Error::io("list", &host.cdi_dir))?;
    let mut claims = BTreeMap::new();
    if !published.is_empty() {
        for (grant_id, grant) in grants(host, &published).await {
            if published.contains(&grant.claim.uid) {
                let claim = Claim {
                    grant_id,
                    grant,
                    phase: Phase::Prepared,
                    resized: None,
                };
                claims.insert(claim.grant.claim.uid.clone(), claim);
            }
        }
    }

    // The daemons' Deployments outlive a reboot, though the record of them does not.
    let is_recorded = |id: &str| store.read(|checkpoint| checkpoint.setups.contains_key(id));
    if let Err(error) = host.daemons.stop_all(node, |id| !is_recorded(id)).await {
        let error = chain(&error);
        warn!(error, "cannot look for forgotten MPS daemons");
    }

    let count = claims.len();
    store.restore(claims)?;
    let cause = match loss {
        Loss::Missing if count == 0 => return Ok(()),
        Loss::Missing => "was missing".into(),
        Loss::Corrupt { problem, set_aside } => format!(
            "was corrupt ({problem}), and is now {}",
            set_aside.display()
        ),
    };
    host.events.record_on_node(&Event::CheckpointRebuilt {
        cause,
        claims: count,
    });
    Ok(())
}

/// Waits for the API server, and for a ledger that was deleted to be filled again. Without the
/// grants, every setup would look unused.
async fn grants(host: &HostMachine, published: &BTreeSet<ClaimUid>) -> BTreeMap<GrantId, Grant> {
    let mut tries = 0..REFILL_TRIES;
    loop {
        match read_grants(host).await {
            Ok(grants) => {
                let granted = grants.values().map(|grant| grant.claim.uid.clone());
                if published.is_subset(&granted.collect()) || tries.next().is_none() {
                    return grants;
                }
            }
            Err(error) => warn!(error = chain(&error), "cannot rebuild the checkpoint yet"),
        }
        tokio::time::sleep(RETRY_DELAY).await;
    }
}

/// Also reports the GPUs to a new ledger, because the controller fills one only once it shows them.
async fn read_grants(host: &HostMachine) -> Result<BTreeMap<GrantId, Grant>, Error> {
    let ledger = host.ledger.read().await?;
    if (ledger.status.as_ref()).is_none_or(|status| status.inventory.gpus.is_empty()) {
        host.driver.cache().until_driver_is_known().await;
        let status = LedgerStatus {
            inventory: host.driver.inventory().borrow().clone(),
            ..LedgerStatus::default()
        };
        host.ledger.write_status(&ledger, &status).await;
    }
    Ok(ledger.spec.grants)
}

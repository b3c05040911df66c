//! Prepare and unprepare.

use std::time::Duration;

use aliquot_allocator::Conflict;
use aliquot_api::{ClaimUid, Grant, Inventory};
use futures::future::join_all;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::{Machine, Node, PATIENCE};
use crate::checkpoint::{Checkpoint, Claim, Phase, SetupSpec};
use crate::error::{Error, chain};

const RETRY_DELAY: Duration = Duration::from_millis(250);

/// A ledger that was deleted comes back empty, and gets its grants a moment later. This is short,
/// because a release is not acknowledged meanwhile.
const GRANT_PATIENCE: Duration = Duration::from_secs(3);

/// One GPU of one request.
#[derive(Debug, PartialEq, Eq)]
pub struct Device {
    pub request: String,
    pub name: String,
}

impl<M: Machine> Node<M> {
    /// Makes the claim usable by containers, or leaves nothing of it behind.
    ///
    /// A claim that is prepared already is set up again, since a reboot may have undone it. It is
    /// never rolled back, since containers may be using it.
    pub async fn prepare(&self, uid: &ClaimUid) -> Result<Vec<Device>, Error> {
        let deadline = Instant::now() + PATIENCE;
        let granted = (self.grants.borrow().values())
            .find(|grant| grant.claim.uid == *uid)
            .cloned();
        if let Some(grant) = granted
            && let Err(error) = self.make_way_for(&grant).await
        {
            // The same fault fails the steps below, which retry.
            warn!(claim = %uid, error = chain(&error), "cannot look for lost MIG instances");
        }
        self.with_claim(uid, self.prepare_by(uid, deadline)).await
    }

    /// Retries passing faults until the deadline.
    async fn prepare_by(&self, uid: &ClaimUid, deadline: Instant) -> Result<Vec<Device>, Error> {
        let mut ungranted = None;
        let mut may_pass = |error: &Error| match error {
            Error::NoGrant => ungranted.get_or_insert_with(Instant::now).elapsed() < GRANT_PATIENCE,
            _ => error.is_transient(),
        };
        let result = loop {
            match self.try_prepare(uid, deadline).await {
                Err(error) if self.give_up_grant(uid, &error) => break Err(error),
                Err(error) if may_pass(&error) && Instant::now() + RETRY_DELAY < deadline => {
                    sleep(RETRY_DELAY).await;
                }
                result => break result,
            }
        };
        if result.is_err()
            && let Err(error) = self.roll_back(uid).await
        {
            warn!(claim = %uid, error = chain(&error), "cannot roll back yet");
        }
        result
    }

    /// Lets go of the claim. This needs neither the driver nor the API server: the GPUs are put
    /// back afterwards, so that no failure there keeps a pod from terminating.
    pub async fn unprepare(&self, uid: &ClaimUid) -> Result<(), Error> {
        self.with_claim(uid, self.forget(uid)).await
    }

    pub(super) async fn try_prepare(
        &self,
        uid: &ClaimUid,
        deadline: Instant,
    ) -> Result<Vec<Device>, Error> {
        let inventory = self.machine.inventory()?;
        let grant = match self.recorded(uid) {
            Some(claim) => claim.grant,
            None => self.record(uid, inventory.clone()).await?,
        };
        let devices = devices(&grant, &inventory)?;

        // Every request runs to its end, so that none is cut off in the middle of a step.
        let daemons = join_all(grant.requests.iter().map(|r| self.set_up(r, deadline))).await;
        let daemons = daemons.into_iter().collect::<Result<Vec<_>, _>>()?;
        self.machine.publish(&grant, &daemons).await?;

        let key = uid.clone();
        let finish = self.store.update(move |checkpoint| {
            checkpoint
                .claims
                .entry(key)
                .and_modify(|claim| claim.phase = Phase::Prepared);
            Ok(())
        });
        finish.await?;
        self.forget_refused_grant(uid);
        info!(claim = %grant.claim, %uid, "prepared claim");
        Ok(devices)
    }

    /// Records the claim's live grant, if it fits beside what the node holds.
    async fn record(&self, uid: &ClaimUid, inventory: Inventory) -> Result<Grant, Error> {
        let (grant_id, grant) = self.machine.live_grant(uid).await?;
        self.check_not_given_up(&grant_id)?;
        for request in grant.requests.iter().filter(|request| request.whole) {
            self.machine
                .check_vacant(request.gpus.keys().cloned().collect())
                .await?;
        }
        let record = self.store.update(move |checkpoint| {
            admit(checkpoint, &inventory.without_reservations(), &grant)?;
            let claim = Claim {
                grant_id,
                grant: grant.clone(),
                phase: Phase::Preparing,
            };
            checkpoint.claims.insert(grant.claim.uid.clone(), claim);
            Ok(grant)
        });
        record.await
    }

    async fn roll_back(&self, uid: &ClaimUid) -> Result<(), Error> {
        let Some(claim) = self
            .recorded(uid)
            .filter(|claim| claim.phase == Phase::Preparing)
        else {
            return Ok(());
        };
        self.forget(uid).await?;
        for spec in claim.grant.requests.iter().flat_map(SetupSpec::of).rev() {
            self.abandon(&spec).await?;
        }
        Ok(())
    }

    async fn forget(&self, uid: &ClaimUid) -> Result<(), Error> {
        self.machine.unpublish(uid).await?;
        let Some(claim) = self.recorded(uid) else {
            return Ok(());
        };
        let key = uid.clone();
        self.store
            .update(move |checkpoint| {
                checkpoint.remove_claim(&key);
                Ok(())
            })
            .await?;
        info!(claim = %claim.grant.claim, %uid, "unprepared claim");
        Ok(())
    }

    /// What the claim holds, if it is recorded.
    pub fn grant(&self, uid: &ClaimUid) -> Option<Grant> {
        self.recorded(uid).map(|claim| claim.grant)
    }

    pub(super) fn recorded(&self, uid: &ClaimUid) -> Option<Claim> {
        self.store
            .read(|checkpoint| checkpoint.claims.get(uid).cloned())
    }
}

/// Checks the grant against the node's own record, which is the last guard against overbooking.
fn admit(checkpoint: &Checkpoint, inventory: &Inventory, grant: &Grant) -> Result<(), Conflict> {
    aliquot_allocator::Node::new(inventory, checkpoint.requests()).book(&grant.requests)
}

fn devices(grant: &Grant, inventory: &Inventory) -> Result<Vec<Device>, Conflict> {
    let mut devices = Vec::new();
    for request in &grant.requests {
        for uuid in request.gpus.keys() {
            let gpu = inventory.gpus.iter().find(|gpu| gpu.uuid == *uuid);
            let name = gpu
                .ok_or_else(|| Conflict::NoSuchGpu(uuid.clone()))?
                .device_name();
            devices.push(Device {
                request: request.request_name().into(),
                name,
            });
        }
    }
    Ok(devices)
}

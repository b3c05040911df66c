//! Prepares and unprepares claims, each under a lock of its own.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aliquot_allocator::Conflict;
use aliquot_api::{ClaimUid, GpuUuid, Grant, GrantId, Inventory, LedgerStatus, ResizeAnswer};
use futures::future::join_all;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::desired::{Desired, Grants};
use super::locks::Locks;
use super::machine::Machine;
use super::refusals::refusal_of;
use super::setups::{SETUP_TIMEOUT, Setups};
use crate::checkpoint::{Checkpoint, CheckpointStore, Claim, Phase, SetupSpec, instances};
use crate::error::{Error, chain};

const RETRY_DELAY: Duration = Duration::from_millis(250);

/// How long a prepare waits for its grant. A ledger that was deleted comes back empty, and is
/// filled a moment later. The wait is short because no release is acknowledged meanwhile.
const GRANT_TIMEOUT: Duration = Duration::from_secs(3);

/// One GPU of one request.
#[derive(Debug, PartialEq, Eq)]
pub struct Device {
    pub request: String,
    pub name: String,
}

pub struct Claims<M> {
    machine: Arc<M>,
    store: CheckpointStore,
    desired: Desired,
    setups: Arc<Setups<M>>,
    changes: watch::Sender<()>,
    locks: Locks<ClaimUid>,
    /// The grants that the controller is to take back, each with its GPU's reason.
    refused: watch::Sender<BTreeMap<GrantId, String>>,
}

impl<M: Machine> Claims<M> {
    pub fn new(
        machine: &Arc<M>,
        store: &CheckpointStore,
        desired: &Desired,
        setups: &Arc<Setups<M>>,
        changes: &watch::Sender<()>,
    ) -> Self {
        Self {
            machine: machine.clone(),
            store: store.clone(),
            desired: desired.clone(),
            setups: setups.clone(),
            changes: changes.clone(),
            locks: Locks::new(),
            refused: watch::Sender::default(),
        }
    }

    /// Makes the claim usable by containers, or leaves nothing of it behind.
    ///
    /// A claim that is prepared already is set up again, since a reboot may have undone it. It is
    /// never rolled back, since containers may be using it.
    pub async fn prepare(&self, uid: &ClaimUid) -> Result<Vec<Device>, Error> {
        let deadline = Instant::now() + SETUP_TIMEOUT;
        let granted = (self.desired.grants().values())
            .find(|grant| grant.claim.uid == *uid)
            .cloned();
        if let Some(grant) = granted
            && let Err(error) = self.unpublish_lost_beside(&grant).await
        {
            // A warning is enough, because the same fault fails the steps below, which retry.
            warn!(claim = %uid, error = chain(&error), "cannot look for lost MIG instances");
        }
        self.with_claim(uid, self.prepare_by(uid, deadline)).await
    }

    /// Retries transient errors until the deadline, and rolls back if it fails.
    async fn prepare_by(&self, uid: &ClaimUid, deadline: Instant) -> Result<Vec<Device>, Error> {
        let mut ungranted = None;
        let mut may_pass = |error: &Error| match error {
            Error::NoGrant => ungranted.get_or_insert_with(Instant::now).elapsed() < GRANT_TIMEOUT,
            _ => error.is_transient(),
        };
        let result = loop {
            match self.try_prepare(uid, deadline).await {
                Err(error) if self.refuse_grant(uid, &error) => break Err(error),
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

    async fn try_prepare(&self, uid: &ClaimUid, deadline: Instant) -> Result<Vec<Device>, Error> {
        let inventory = self.machine.inventory()?;
        let grant = match self.recorded(uid) {
            Some(claim) => claim.grant.before_resize(),
            None => self.record(uid, inventory.clone()).await?,
        };
        let devices = devices(&grant, &inventory)?;

        // Every request runs to its end, so that none is cut off in the middle of a step.
        let daemons = (grant.requests.iter()).map(|request| self.setups.set_up(request, deadline));
        let daemons: Result<Vec<_>, _> = join_all(daemons).await.into_iter().collect();
        self.machine.publish(&grant, &daemons?).await?;

        let key = uid.clone();
        let finish = self.store.update(move |checkpoint| {
            let claim = checkpoint.claims.get_mut(&key);
            Ok(claim.map(|claim| {
                claim.phase = Phase::Prepared;
                claim.grant_id.clone()
            }))
        });
        // A claim that the node held all along is no longer refused once it is set up again.
        if let Some(id) = finish.await? {
            (self.refused).send_if_modified(|refused| refused.remove(&id).is_some());
        }
        info!(claim = %grant.claim, %uid, "prepared claim");
        Ok(devices)
    }

    /// Records the claim's live grant, if it fits beside what the node holds.
    async fn record(&self, uid: &ClaimUid, inventory: Inventory) -> Result<Grant, Error> {
        let (grant_id, grant) = self.machine.live_grant(uid).await?;
        // No container has started, so a resize that is under way needs no more than this.
        let resized = grant.resize_attempt().map(|attempt| ResizeAnswer {
            attempt,
            refusal: None,
        });
        let grant = grant.after_resize();
        // The controller may be taking a refused grant back, so no container may start with it.
        if let Some(why) = self.refused.borrow().get(&grant_id) {
            return Err(Error::GrantRefused(why.clone()));
        }
        for request in grant.requests.iter().filter(|request| request.whole) {
            let gpus = request.gpus.keys().cloned().collect();
            self.machine.check_vacant(gpus).await?;
        }
        let record = self.store.update(move |checkpoint| {
            // The node's own record is the last guard against overbooking.
            aliquot_allocator::Node::new(&inventory.without_reservations(), checkpoint.requests())
                .book(&grant.requests)?;
            let claim = Claim {
                grant_id,
                grant: grant.clone(),
                phase: Phase::Preparing,
                resized,
            };
            checkpoint.claims.insert(grant.claim.uid.clone(), claim);
            Ok(grant)
        });
        record.await
    }

    async fn roll_back(&self, uid: &ClaimUid) -> Result<(), Error> {
        let Some(claim) = self.recorded(uid).filter(|it| it.phase == Phase::Preparing) else {
            return Ok(());
        };
        self.forget(uid).await?;
        for spec in claim.grant.requests.iter().flat_map(SetupSpec::of).rev() {
            self.setups.undo_spec(&spec).await?;
        }
        Ok(())
    }

    async fn forget(&self, uid: &ClaimUid) -> Result<(), Error> {
        self.machine.unpublish(uid).await?;
        let Some(claim) = self.recorded(uid) else {
            return Ok(());
        };
        let key = uid.clone();
        let remove = self.store.update(move |checkpoint| {
            checkpoint.remove_claim(&key);
            Ok(())
        });
        remove.await?;
        info!(claim = %claim.grant.claim, %uid, "unprepared claim");
        Ok(())
    }

    /// What the claim holds, if it is recorded.
    pub fn grant(&self, uid: &ClaimUid) -> Option<Grant> {
        self.recorded(uid).map(|claim| claim.grant)
    }

    fn recorded(&self, uid: &ClaimUid) -> Option<Claim> {
        self.store.read(|c| c.claims.get(uid).cloned())
    }

    /// Runs `work` under the claim's lock. A release may be acknowledged once that is free.
    pub async fn with_claim<T>(&self, uid: &ClaimUid, work: impl Future<Output = T>) -> T {
        let lock = self.locks.lock([uid]).await;
        let result = work.await;
        drop(lock);
        self.changes.send_replace(());
        result
    }

    /// Prepares a claim again, unless it has been unprepared.
    pub async fn repair(&self, uid: &ClaimUid) -> Result<(), Error> {
        let repair = async {
            if self.grant(uid).is_some() {
                let deadline = Instant::now() + SETUP_TIMEOUT;
                self.try_prepare(uid, deadline).await?;
            }
            Ok(())
        };
        self.with_claim(uid, repair).await
    }

    /// Call this before the grant's MIG instances are made, and with no claim locked.
    pub async fn unpublish_lost_beside(&self, grant: &Grant) -> Result<(), Error> {
        for (gpu, _) in instances(grant) {
            self.unpublish_lost(gpu).await?;
        }
        Ok(())
    }

    /// Unpublishes and returns the claims whose instance of `gpu` is gone. Their CDI specs name it by
    /// an ID that the driver will reuse, so this comes before any instance is made on that GPU.
    pub async fn unpublish_lost(&self, gpu: &GpuUuid) -> Result<Vec<ClaimUid>, Error> {
        let mut held = self.store.read(Checkpoint::prepared_instances);
        held.retain(|(_, on, _)| on == gpu);
        let mut lost = Vec::new();
        if held.is_empty() {
            return Ok(lost);
        }
        let present = self.machine.instances(gpu).await?;
        for (uid, _, at) in held.into_iter().filter(|(.., at)| !present.contains(at)) {
            let unpublish = async {
                // The claim may have been repaired while this waited for its lock.
                if !self.machine.instances(gpu).await?.contains(&at) {
                    self.machine.unpublish(&uid).await?;
                    lost.push(uid.clone());
                }
                Ok::<_, Error>(())
            };
            self.with_claim(&uid, unpublish).await?;
        }
        Ok(lost)
    }

    /// Asks the controller to take the claim's grant back, if a GPU refuses a change that the grant
    /// depends on. Returns whether the grant is refused.
    fn refuse_grant(&self, uid: &ClaimUid, error: &Error) -> bool {
        let is_mig = matches!(error, Error::MigRefused { .. });
        let granted = match self.recorded(uid) {
            // A prepared claim may still have its instance, and containers that run there.
            Some(claim) if claim.phase == Phase::Prepared && !is_mig => None,
            Some(claim) => Some((claim.grant_id, claim.grant)),
            None => (self.desired.grants().iter())
                .find(|(_, grant)| grant.claim.uid == *uid && !grant.releasing)
                .map(|(id, grant)| (id.clone(), grant.clone())),
        };
        let Some((id, grant)) = granted else {
            return false;
        };
        let inventory = self.machine.inventory().unwrap_or_default();
        self.refused.send_if_modified(|refused| {
            refused.extend(refusal_of(&grant, &inventory).map(|why| (id.clone(), why)));
            refused.contains_key(&id)
        })
    }

    /// Forgets the refused grants that the controller has taken back.
    pub fn retain_refused(&self, grants: &Grants) {
        (self.refused).send_modify(|refused| refused.retain(|id, _| grants.contains_key(id)));
    }

    /// The grants that are prepared, resized, refused and released.
    pub fn status(&self) -> LedgerStatus {
        // A prepare that holds the lock may have read the grant while it was live. One that takes the
        // lock later reads the ledger again.
        let is_held = |id: &GrantId, uid| {
            self.locks.is_locked(uid)
                || (self.store).read(|c| c.claims.get(uid).is_some_and(|c| c.grant_id == *id))
        };
        let grants = self.desired.grants();
        let released =
            (grants.iter()).filter(|(id, it)| it.releasing && !is_held(id, &it.claim.uid));
        let resized = grants.iter().filter_map(|(id, grant)| {
            let (attempt, uid) = (grant.resize_attempt()?, &grant.claim.uid);
            // A claim that the node does not hold will be prepared at its new size.
            let answer = match is_held(id, uid) {
                true => self.recorded(uid)?.resized?,
                false => ResizeAnswer {
                    attempt,
                    refusal: None,
                },
            };
            (answer.attempt == attempt).then(|| (id.clone(), answer))
        });
        LedgerStatus {
            resized: resized.collect(),
            released: released.map(|(id, _)| id.clone()).collect(),
            refused: self.refused.borrow().keys().cloned().collect(),
            prepared: (self.store).read(|c| c.prepared().map(|it| it.grant_id.clone()).collect()),
            ..LedgerStatus::default()
        }
    }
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

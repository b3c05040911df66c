//! What the node holds, and the order in which that changes.
//!
//! A claim is recorded before its GPUs are touched, and a setup before it is made. A setup lives
//! while some claim needs it: [`claims`] adds and removes claims, [`setups`] makes and undoes one
//! setup, [`tend`] starts daemons early and undoes what is left unused, and [`guard`] and
//! [`instances`] bring back what fails under running pods. [`refusals`] keeps track of the GPUs
//! that refuse MIG changes.

mod claims;
mod guard;
mod instances;
mod locks;
mod machine;
mod outages;
mod refusals;
mod setups;
mod tend;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use aliquot_api::{ClaimUid, GpuUuid, Grant, GrantId, Inventory, LedgerStatus};
use tokio::sync::watch;
use tracing::info;

use self::locks::Locks;
pub use self::machine::Machine;
use self::outages::Outage;
use self::refusals::Refusals;
use crate::checkpoint::{CheckpointStore, Phase};
use crate::error::Error;

/// The kubelet gives up on a call after 45 s. This leaves time to roll back and say why.
const PATIENCE: Duration = Duration::from_secs(38);

/// How far the node is on its way out of service.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Availability {
    #[default]
    Open,
    /// Nothing is kept set up, or set up early, for pods that may come.
    Closed,
    /// Also, the pods that hold GPUs are to be evicted.
    Vacating,
}

pub struct Node<M> {
    machine: M,
    store: CheckpointStore,
    /// The ledger's grants, as last seen.
    grants: watch::Sender<BTreeMap<GrantId, Grant>>,
    availability: watch::Sender<Availability>,
    /// Sent when the grants or the duty change, and after each call from the kubelet.
    changes: watch::Sender<()>,
    outages: watch::Sender<Vec<Outage>>,
    claims: Locks<ClaimUid>,
    gpus: Locks<GpuUuid>,
    refusals: watch::Sender<Refusals>,
    linger: Duration,
}

impl<M: Machine> Node<M> {
    /// Takes over from the last run. A claim that it left half prepared is rolled back.
    pub async fn recover(
        machine: M,
        store: CheckpointStore,
        linger: Duration,
    ) -> Result<Self, Error> {
        let node = Self {
            machine,
            store,
            grants: watch::Sender::default(),
            availability: watch::Sender::default(),
            changes: watch::Sender::default(),
            outages: watch::Sender::default(),
            claims: Locks::new(),
            gpus: Locks::new(),
            refusals: watch::Sender::default(),
            linger,
        };
        for (uid, claim) in node.store.read(|checkpoint| checkpoint.claims.clone()) {
            if claim.phase == Phase::Preparing {
                node.unprepare(&uid).await?;
            }
        }
        Ok(node)
    }

    pub fn set_grants(&self, grants: BTreeMap<GrantId, Grant>) {
        (self.refusals).send_modify(|all| all.grants.retain(|id, _| grants.contains_key(id)));
        self.grants.send_replace(grants);
        self.changes.send_replace(());
    }

    pub fn set_availability(&self, availability: Availability) {
        if self.availability.send_replace(availability) != availability {
            info!(?availability, "the node's duty has changed");
            self.changes.send_replace(());
        }
    }

    /// Whether nothing is set up, and no pod that is allowed to start is on its way.
    pub fn is_empty(&self) -> bool {
        let awaits_pods = *self.availability.borrow() != Availability::Vacating
            && self.grants.borrow().values().any(|grant| !grant.releasing);
        !awaits_pods && (self.store).read(|c| c.claims.is_empty() && c.setups.is_empty())
    }

    /// Runs `work` under the claim's lock. A release may be acknowledged once that is free.
    async fn with_claim<T>(&self, uid: &ClaimUid, work: impl Future<Output = T>) -> T {
        let lock = self.claims.lock([uid]).await;
        let result = work.await;
        drop(lock);
        self.changes.send_replace(());
        result
    }

    fn is_open(&self) -> bool {
        *self.availability.borrow() == Availability::Open
    }

    /// Signals that [`status`](Self::status) may have changed.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub fn status(&self, inventory: Inventory) -> LedgerStatus {
        let mut status = LedgerStatus {
            inventory,
            vacating: *self.availability.borrow() == Availability::Vacating,
            refused: self.refusals.borrow().grants.keys().cloned().collect(),
            ..LedgerStatus::default()
        };
        self.mark_outages(&mut status.inventory);
        for (id, grant) in self
            .grants
            .borrow()
            .iter()
            .filter(|(_, grant)| grant.releasing)
        {
            // A prepare that holds the lock may have read the grant while it was live. One that
            // takes the lock later reads the ledger afresh.
            let uid = &grant.claim.uid;
            let held = || {
                self.store
                    .read(|c| c.claims.get(uid).is_some_and(|c| c.grant_id == *id))
            };
            if !self.claims.is_locked(uid) && !held() {
                status.released.insert(id.clone());
            }
        }
        status.prepared =
            (self.store).read(|c| c.prepared().map(|claim| claim.grant_id.clone()).collect());
        status
    }
}

//! What the node holds, and the order in which that changes.
//!
//! A claim is recorded before its GPUs are touched, and a setup before it is made. A setup lives
//! while some claim uses it. [`claims`] reads [`desired`] and calls [`setups`], which changes the
//! [`machine`] and notes what fails in [`outages`] and [`refusals`]. Five loops do the work that
//! the kubelet does not ask for: [`prestart`], [`cleanup`], [`repair`], [`resize`] and [`retry`].

mod claims;
mod cleanup;
mod desired;
mod locks;
mod machine;
mod outages;
mod prestart;
mod refusals;
mod repair;
mod resize;
mod retry;
mod setups;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use aliquot_api::{Inventory, LedgerStatus};
use tokio::sync::watch;
use tracing::info;

use self::claims::Claims;
use self::cleanup::Cleanup;
pub use self::desired::Availability;
use self::desired::{Desired, Grants};
pub use self::machine::Machine;
use self::repair::Repair;
use self::resize::Resizes;
use self::setups::Setups;
use crate::checkpoint::{CheckpointStore, Phase};
use crate::error::Error;

pub struct Node<M> {
    machine: Arc<M>,
    store: CheckpointStore,
    desired: Desired,
    setups: Arc<Setups<M>>,
    claims: Claims<M>,
    changes: watch::Sender<()>,
}

impl<M: Machine> Node<M> {
    /// Takes over from the last run. A claim that it left half prepared is rolled back.
    pub async fn recover(machine: M, store: CheckpointStore) -> Result<Self, Error> {
        let (machine, desired) = (Arc::new(machine), Desired::default());
        let changes = watch::Sender::default();
        let setups = Arc::new(Setups::new(&machine, &store, &changes));
        let claims = Claims::new(&machine, &store, &desired, &setups, &changes);
        for (uid, claim) in store.read(|checkpoint| checkpoint.claims.clone()) {
            if claim.phase == Phase::Preparing {
                claims.unprepare(&uid).await?;
            }
        }
        Ok(Self {
            machine,
            store,
            desired,
            setups,
            claims,
            changes,
        })
    }

    /// Never returns. A setup that a later claim could use outlives its last claim by `linger`.
    pub async fn run(&self, linger: Duration) {
        let repair = Repair {
            machine: &*self.machine,
            store: &self.store,
            setups: &self.setups,
            claims: &self.claims,
        };
        let resizes = Resizes {
            machine: &*self.machine,
            store: &self.store,
            desired: &self.desired,
            claims: &self.claims,
        };
        let cleanup = self.cleanup();
        tokio::join!(
            prestart::start_daemons(&self.store, &self.desired, &self.setups),
            cleanup.undo_unused(self.changes(), linger),
            cleanup.reset_idle_daemons(),
            repair.restart_daemons(),
            resizes.follow_grants(),
            repair.end_outages(&self.desired),
            retry::refused_changes(&*self.machine, &self.desired, &self.setups),
            repair.recreate_instances()
        );
    }

    pub fn claims(&self) -> &Claims<M> {
        &self.claims
    }

    pub fn cleanup(&self) -> Cleanup<'_, M> {
        Cleanup {
            store: &self.store,
            desired: &self.desired,
            setups: &self.setups,
        }
    }

    pub fn set_grants(&self, grants: Grants) {
        self.claims.retain_refused(&grants);
        self.desired.set_grants(grants);
        self.changes.send_replace(());
    }

    pub fn set_availability(&self, availability: Availability) {
        if self.desired.set_availability(availability) {
            info!(?availability, "the node's availability has changed");
            self.changes.send_replace(());
        }
    }

    /// Whether nothing is set up, and no pod that is allowed to start is on its way.
    pub fn is_empty(&self) -> bool {
        let awaits_pods = !self.desired.is(Availability::Vacating)
            && self.desired.grants().values().any(|grant| !grant.releasing);
        !awaits_pods && (self.store).read(|c| c.claims.is_empty() && c.setups.is_empty())
    }

    /// Signals that [`status`](Self::status) may have changed, as after each call from the kubelet.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub fn status(&self, mut inventory: Inventory) -> LedgerStatus {
        self.setups.outages().mark(&mut inventory, &self.desired);
        LedgerStatus {
            inventory,
            vacating: self.desired.is(Availability::Vacating),
            ..self.claims.status()
        }
    }
}

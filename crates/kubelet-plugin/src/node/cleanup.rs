//! Takes back what claims have left: it undoes unused setups, resets idle daemons, and shrinks each
//! daemon's `/dev/shm`.

use std::collections::BTreeMap;
use std::time::Duration;

use aliquot_api::{Bytes, GrantedRequest, Sharing};
use futures::future::join_all;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use tracing::warn;

use super::desired::{Availability, Desired};
use super::machine::Machine;
use super::setups::{RETRY_DELAY, Setups};
use crate::checkpoint::{CheckpointStore, Setup};
use crate::error::{Error, chain};

pub struct Cleanup<'a, M> {
    pub store: &'a CheckpointStore,
    pub desired: &'a Desired,
    pub setups: &'a Setups<M>,
}

impl<M: Machine> Cleanup<'_, M> {
    /// Undoes what no claim uses or is about to, without lingering.
    pub async fn undo_unused_now(&self) -> Result<(), Error> {
        // Undoing an instance leaves its GPU's MIG mode unused in turn.
        while let setups = self.store.read(|checkpoint| checkpoint.setups.clone())
            && let Some((id, _)) = setups.iter().find(|(_, setup)| !self.is_wanted(setup))
            && self.setups.undo(id).await?
        {}
        Ok(())
    }

    /// Resets each daemon when its last claim leaves, so that the next need not wait. Never returns.
    pub async fn reset_idle_daemons(&self) {
        let mut checkpoint = self.store.subscribe();
        loop {
            let setups = checkpoint.borrow_and_update().setups.clone();
            let idle = setups.values().filter(|setup| setup.needs_reset);
            // If a reset fails, the next claim tries again and reports the error.
            join_all(idle.map(|setup| self.setups.reset_daemon(&setup.spec))).await;
            let _ = checkpoint.changed().await;
        }
    }

    /// Never returns.
    pub async fn undo_unused(&self, mut changes: watch::Receiver<()>, linger: Duration) {
        let mut checkpoint = self.store.subscribe();
        // This holds the time at which each unused setup is to be undone.
        let mut due = BTreeMap::<String, Instant>::new();
        let mut shm_sizes = BTreeMap::<String, Bytes>::new();
        loop {
            let setups = checkpoint.borrow_and_update().setups.clone();
            shm_sizes.retain(|id, _| setups.contains_key(id));
            for (id, Setup { spec, .. }) in &setups {
                let size = self.store.read(|checkpoint| checkpoint.shm_size(spec));
                if (shm_sizes.insert(id.clone(), size)).is_some_and(|last| size < last) {
                    self.setups.shrink_shm(id, spec).await;
                }
            }

            let (now, is_open) = (Instant::now(), self.desired.is(Availability::Open));
            let unused = setups.iter().filter(|(_, setup)| !self.is_wanted(setup));
            due = BTreeMap::from_iter(unused.map(|(id, setup)| {
                let lingers = setup.spec.is_worth_keeping() && !setup.undoing && is_open;
                let fresh = if lingers { now + linger } else { now };
                // A cordon cuts short a linger that has begun.
                let earlier = due.get(id).map(|due| (fresh + RETRY_DELAY).min(*due));
                (id.clone(), earlier.unwrap_or(fresh))
            }));

            let overdue = due.iter_mut().filter(|(_, due)| **due <= now);
            join_all(overdue.map(async |(id, due)| {
                if let Err(error) = self.setups.undo(id).await {
                    let error = chain(&error);
                    warn!(setup = id, error, "cannot put the GPUs back yet");
                }
                *due = Instant::now() + RETRY_DELAY;
            }))
            .await;

            let next = due.values().min().copied();
            tokio::select! {
                _ = changes.changed() => {}
                _ = checkpoint.changed() => {}
                () = sleep_until(next.unwrap_or(now)), if next.is_some() => {}
            }
        }
    }

    /// Whether a claim uses the setup, or a live MPS grant is about to.
    fn is_wanted(&self, Setup { spec, undoing, .. }: &Setup) -> bool {
        let awaits = |it: &GrantedRequest| matches!(it.sharing, Sharing::Mps(_)) && spec.serves(it);
        !undoing
            && (self.store.read(|checkpoint| checkpoint.is_used(spec))
                || (self.desired.is(Availability::Open) && self.desired.any_live(awaits)))
    }
}

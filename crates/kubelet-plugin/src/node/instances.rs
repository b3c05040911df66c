//! Makes MIG instances again that a reset has destroyed under prepared claims.
//!
//! The kubelet does not prepare such a claim again, and its CDI spec names an instance by an ID that
//! the driver will reuse. So the spec is withdrawn before any instance is made on that GPU.

use std::collections::BTreeSet;
use std::time::Duration;

use aliquot_api::{ClaimUid, GpuUuid, Grant, MigPlacement};
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::{Machine, Node, PATIENCE};
use crate::checkpoint::Claim;
use crate::error::{Error, chain};

const CHECK_INTERVAL: Duration = Duration::from_secs(5);

impl<M: Machine> Node<M> {
    /// Never returns.
    pub(super) async fn guard_instances(&self) {
        // The last plugin may have died between making an instance again and publishing it.
        let held = self.held_instances().into_iter();
        let mut lost: BTreeSet<_> = held.map(|(uid, ..)| uid).collect();
        loop {
            sleep(CHECK_INTERVAL).await;
            let gpus: BTreeSet<_> = self
                .held_instances()
                .into_iter()
                .map(|(_, gpu, _)| gpu)
                .collect();
            for gpu in &gpus {
                // The driver's probe reports a GPU that does not answer.
                lost.extend(self.withdraw_lost(gpu).await.unwrap_or_default());
            }
            for uid in lost.clone() {
                match self.mend(&uid).await {
                    Ok(()) => drop(lost.remove(&uid)),
                    Err(error) => {
                        warn!(claim = %uid, error = chain(&error), "cannot remake a MIG instance yet")
                    }
                }
            }
        }
    }

    /// To be called before the grant's instances are made, and with no claim locked.
    pub(super) async fn make_way_for(&self, grant: &Grant) -> Result<(), Error> {
        for (gpu, _) in instances(grant) {
            self.withdraw_lost(gpu).await?;
        }
        Ok(())
    }

    /// Prepares a claim again, unless it has been unprepared.
    pub(super) async fn mend(&self, uid: &ClaimUid) -> Result<(), Error> {
        let mend = async {
            if self.grant(uid).is_some() {
                self.try_prepare(uid, Instant::now() + PATIENCE).await?;
            }
            Ok(())
        };
        self.with_claim(uid, mend).await
    }

    /// Returns the claims whose instance of `gpu` is gone.
    async fn withdraw_lost(&self, gpu: &GpuUuid) -> Result<Vec<ClaimUid>, Error> {
        let mut held = self.held_instances();
        held.retain(|(_, on, _)| on == gpu);
        let mut lost = Vec::new();
        if held.is_empty() {
            return Ok(lost);
        }
        let present = self.machine.instances(gpu).await?;
        for (uid, _, at) in held.into_iter().filter(|(.., at)| !present.contains(at)) {
            let withdraw = async {
                // It may have been mended meanwhile.
                if !self.machine.instances(gpu).await?.contains(&at) {
                    self.machine.unpublish(&uid).await?;
                    lost.push(uid.clone());
                }
                Ok::<_, Error>(())
            };
            self.with_claim(&uid, withdraw).await?;
        }
        Ok(lost)
    }

    fn held_instances(&self) -> Vec<(ClaimUid, GpuUuid, MigPlacement)> {
        self.store.read(|checkpoint| {
            let held = checkpoint.prepared().flat_map(|Claim { grant, .. }| {
                instances(grant).map(|(gpu, at)| (grant.claim.uid.clone(), gpu.clone(), at.clone()))
            });
            held.collect()
        })
    }
}

fn instances(grant: &Grant) -> impl Iterator<Item = (&GpuUuid, &MigPlacement)> {
    let bookings = grant.requests.iter().flat_map(|request| &request.gpus);
    bookings.filter_map(|(gpu, booking)| Some((gpu, booking.mig.as_ref()?)))
}

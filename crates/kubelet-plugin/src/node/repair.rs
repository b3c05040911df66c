//! Brings back what fails under running pods, because the kubelet does not prepare a claim twice.
//!
//! A daemon's supervisor restarts it, and Kubernetes restarts the supervisor. That leaves a Deployment
//! that was deleted, settings that a reboot cleared, and MIG instances that a GPU's reset destroyed.

use std::collections::BTreeSet;
use std::time::Duration;

use aliquot_api::{ClaimRef, GrantedRequest};
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::claims::Claims;
use super::desired::Desired;
use super::machine::Machine;
use super::setups::{RETRY_DELAY, SETUP_TIMEOUT, Setups};
use crate::checkpoint::{Checkpoint, CheckpointStore, Claim, SetupSpec};
use crate::cluster::events::Event;
use crate::error::{Error, chain};

const INSTANCE_CHECK_INTERVAL: Duration = Duration::from_secs(5);

pub struct Repair<'a, M> {
    pub machine: &'a M,
    pub store: &'a CheckpointStore,
    pub setups: &'a Setups<M>,
    pub claims: &'a Claims<M>,
}

impl<M: Machine> Repair<'_, M> {
    /// Never returns.
    pub async fn restart_daemons(&self) {
        let mut checkpoint = self.store.subscribe();
        let mut watched = BTreeSet::<String>::new();
        let mut watches = FuturesUnordered::new();
        loop {
            {
                let checkpoint = checkpoint.borrow_and_update();
                for id in checkpoint.setups.keys() {
                    if !clients(&checkpoint, id).0.is_empty() && watched.insert(id.clone()) {
                        watches.push(self.watch_daemon(id.clone()));
                    }
                }
            }
            tokio::select! {
                _ = checkpoint.changed() => {}
                Some(id) = watches.next() => drop(watched.remove(&id)),
            }
        }
    }

    /// Waits for the daemon's next failure, and restarts it. Returns `id` once it is back or unused.
    async fn watch_daemon(&self, id: String) -> String {
        let mut reason = Some(self.machine.failure(&id).await);
        while let (claims, requests) = self.store.read(|checkpoint| clients(checkpoint, &id))
            && let Some(request) = requests.first()
        {
            if let Some(reason) = reason.take() {
                let specs = SetupSpec::of(request);
                for spec in specs.iter().filter(|spec| spec.daemon().is_some()) {
                    self.setups.outages().begin(spec, reason.clone());
                }
                self.machine.record_event(&claims, Event::MpsFailed(reason));
            }
            let Err(error) = self.restart(&claims[0], request).await else {
                self.machine.record_event(&claims, Event::MpsRestarted);
                break;
            };
            let error = chain(&error);
            warn!(setup = id, error, "cannot restart the MPS daemon yet");
            sleep(RETRY_DELAY).await;
        }
        id
    }

    async fn restart(&self, claim: &ClaimRef, request: &GrantedRequest) -> Result<(), Error> {
        // The daemon's instance may have gone too.
        if let Some(grant) = self.claims.grant(&claim.uid).filter(|_| request.is_mig()) {
            self.claims.unpublish_lost_beside(&grant).await?;
            return self.claims.repair(&claim.uid).await;
        }
        let deadline = Instant::now() + SETUP_TIMEOUT;
        self.setups.set_up(request, deadline).await.map(drop)
    }

    /// Ends an outage once its daemon is ready or has no grant, even if no call waits for that daemon.
    /// Never returns.
    pub async fn end_outages(&self, desired: &Desired) {
        let mut changes = self.setups.outages().subscribe();
        loop {
            drop(changes.wait_for(|outages| !outages.is_empty()).await);
            sleep(RETRY_DELAY).await;
            let outages = changes.borrow().clone();
            join_all(outages.iter().map(async |(spec, _)| {
                let deadline = Instant::now() + RETRY_DELAY;
                let is_over = match self.store.read(|checkpoint| checkpoint.setup_for(spec)) {
                    _ if !desired.includes(spec) => true,
                    Some(id) => self.machine.wait_until_ready(&id, deadline).await.is_ok(),
                    None => false,
                };
                if is_over {
                    self.setups.outages().end(spec);
                }
            }))
            .await;
        }
    }

    /// Never returns.
    pub async fn recreate_instances(&self) {
        let held = || self.store.read(Checkpoint::prepared_instances).into_iter();
        // The last plugin may have died between making an instance again and publishing it.
        let mut lost = BTreeSet::from_iter(held().map(|(uid, ..)| uid));
        loop {
            sleep(INSTANCE_CHECK_INTERVAL).await;
            for gpu in BTreeSet::from_iter(held().map(|(_, gpu, _)| gpu)) {
                // An error can be ignored, because the driver's scan reports a GPU that does not answer.
                lost.extend(self.claims.unpublish_lost(&gpu).await.unwrap_or_default());
            }
            for uid in lost.clone() {
                match self.claims.repair(&uid).await.map_err(|it| chain(&it)) {
                    Ok(()) => drop(lost.remove(&uid)),
                    Err(error) => warn!(claim = %uid, error, "cannot remake a MIG instance yet"),
                }
            }
        }
    }
}

/// The prepared requests that use the setup's daemon. A prepare in progress handles failures itself.
fn clients(checkpoint: &Checkpoint, id: &str) -> (Vec<ClaimRef>, Vec<GrantedRequest>) {
    let setup = checkpoint.setups.get(id);
    let Some(setup) = setup.filter(|setup| setup.spec.daemon().is_some() && !setup.undoing) else {
        return Default::default();
    };
    (checkpoint.prepared())
        .flat_map(|Claim { grant, .. }| {
            grant.requests.iter().map(|request| (&grant.claim, request))
        })
        .filter(|(_, request)| setup.spec.serves(request))
        .map(|(claim, request)| (claim.clone(), request.clone()))
        .unzip()
}

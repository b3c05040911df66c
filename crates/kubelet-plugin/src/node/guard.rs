//! Notices an MPS daemon that fails under running pods, tells them, and brings it back.
//!
//! A daemon's supervisor restarts it, and Kubernetes the supervisor. What is left to do here is what
//! neither can: a Deployment that was deleted, or settings that a reboot cleared.

use std::collections::BTreeSet;

use aliquot_api::{ClaimRef, GrantedRequest};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::tend::RETRY_DELAY;
use super::{Machine, Node, PATIENCE};
use crate::checkpoint::{Checkpoint, Claim, SetupSpec};
use crate::cluster::events::Event;
use crate::error::{Error, chain};

impl<M: Machine> Node<M> {
    /// Never returns.
    pub(super) async fn guard_daemons(&self) {
        let mut checkpoint = self.store.subscribe();
        let mut guarded = BTreeSet::<String>::new();
        let mut guards = FuturesUnordered::new();
        loop {
            {
                let checkpoint = checkpoint.borrow_and_update();
                for id in checkpoint.setups.keys() {
                    if !clients(&checkpoint, id).is_empty() && guarded.insert(id.clone()) {
                        guards.push(self.guard(id.clone()));
                    }
                }
            }
            tokio::select! {
                _ = checkpoint.changed() => {}
                Some(id) = guards.next() => drop(guarded.remove(&id)),
            }
        }
    }

    /// Sees the daemon through its next failure, or its end.
    async fn guard(&self, id: String) -> String {
        let reason = self.machine.failure(&id).await;
        let current = || -> (Vec<_>, Vec<_>) {
            self.store
                .read(|checkpoint| clients(checkpoint, &id))
                .into_iter()
                .unzip()
        };
        let mut reason = Some(reason);
        while let (claims, requests) = current()
            && let Some(request) = requests.first()
        {
            if let Some(reason) = reason.take() {
                for spec in SetupSpec::of(request)
                    .iter()
                    .filter(|n| n.daemon().is_some())
                {
                    self.begin_outage(spec, reason.clone());
                }
                self.machine.record_event(&claims, Event::MpsFailed(reason));
            }
            match self.restart(&claims[0], request).await {
                Ok(()) => {
                    self.machine.record_event(&claims, Event::MpsRestarted);
                    break;
                }
                Err(error) => warn!(
                    setup = id,
                    error = chain(&error),
                    "cannot restart the MPS daemon yet"
                ),
            }
            sleep(RETRY_DELAY).await;
        }
        id
    }

    async fn restart(&self, claim: &ClaimRef, request: &GrantedRequest) -> Result<(), Error> {
        // The daemon's instance may have gone too.
        if let Some(grant) = self.grant(&claim.uid).filter(|_| request.is_mig()) {
            self.make_way_for(&grant).await?;
            return self.mend(&claim.uid).await;
        }
        self.set_up(request, Instant::now() + PATIENCE)
            .await
            .map(drop)
    }
}

/// The prepared requests that use the setup's daemon. One still being prepared looks after its own.
fn clients(checkpoint: &Checkpoint, id: &str) -> Vec<(ClaimRef, GrantedRequest)> {
    let setup = checkpoint.setups.get(id);
    let Some(setup) = setup.filter(|setup| setup.spec.daemon().is_some() && !setup.undoing) else {
        return Vec::new();
    };
    (checkpoint.prepared())
        .flat_map(|Claim { grant, .. }| {
            grant.requests.iter().map(|request| (&grant.claim, request))
        })
        .filter(|(_, request)| SetupSpec::of(request).contains(&setup.spec))
        .map(|(claim, request)| (claim.clone(), request.clone()))
        .collect()
}

//! Keeps each claim at the size that the ledger gives it.
//!
//! A change is checked and recorded with both sizes booked, then made, and then recorded with its
//! answer. A plugin that finds one half made finishes it or undoes it.

use std::collections::BTreeSet;

use aliquot_allocator::check_growth;
use aliquot_api::{ClaimUid, Grant, ResizeAnswer};
use futures::stream::{FuturesUnordered, StreamExt};
use tokio::time::sleep;
use tracing::{info, warn};

use super::claims::Claims;
use super::desired::Desired;
use super::machine::Machine;
use super::setups::RETRY_DELAY;
use crate::checkpoint::{CheckpointStore, Claim};
use crate::error::{Error, chain};

pub struct Resizes<'a, M> {
    pub machine: &'a M,
    pub store: &'a CheckpointStore,
    pub desired: &'a Desired,
    pub claims: &'a Claims<M>,
}

impl<M: Machine> Resizes<'_, M> {
    /// Never returns.
    pub async fn follow_grants(&self) {
        let (mut grants, mut checkpoint) = (self.desired.subscribe(), self.store.subscribe());
        let (mut started, mut running) = (BTreeSet::new(), FuturesUnordered::new());
        loop {
            {
                let grants = grants.borrow_and_update();
                for (uid, claim) in &checkpoint.borrow_and_update().claims {
                    let granted = grants.get(&claim.grant_id).filter(|it| !it.releasing);
                    let is_due = claim.grant.resize.is_some()
                        || granted.is_some_and(|granted| is_behind(claim, granted));
                    if is_due && started.insert(uid.clone()) {
                        running.push(self.catch_up(uid.clone()));
                    }
                }
            }
            tokio::select! {
                _ = grants.changed() => {}
                _ = checkpoint.changed() => {}
                Some(uid) = running.next() => drop(started.remove(&uid)),
            }
        }
    }

    /// Returns `uid` once it is worth looking at the claim again.
    async fn catch_up(&self, uid: ClaimUid) -> ClaimUid {
        match self.claims.with_claim(&uid, self.resize(&uid)).await {
            Ok(true) => return uid,
            Ok(false) => {}
            Err(error) => warn!(claim = %uid, error = chain(&error), "cannot resize yet"),
        }
        sleep(RETRY_DELAY).await;
        uid
    }

    /// Returns whether that got anywhere. The caller holds the claim's lock.
    async fn resize(&self, uid: &ClaimUid) -> Result<bool, Error> {
        let Some(claim) = self.store.read(|it| it.claims.get(uid).cloned()) else {
            return Ok(true);
        };
        let mut grant = claim.grant.clone();
        if grant.resize.is_none() {
            // The claim may have been prepared from a later ledger than the watch has shown.
            let (id, granted) = self.machine.live_grant(uid).await?;
            if id != claim.grant_id || !is_behind(&claim, &granted) {
                return Ok(false);
            }
            let target = granted.after_resize();
            grant = grant.resizing_to(&target, granted.resize_attempt());
            if let Err(error) = self.begin(grant.clone()).await {
                return self.end(&grant, Some(chain(&error))).await;
            }
        }
        let refusal = self.machine.resize(&grant.after_resize()).await.err();
        if refusal.is_some() {
            // Until this works, the claim may be using either size, and so gets no answer.
            self.machine.resize(&grant.before_resize()).await?;
        }
        self.end(&grant, refusal.map(|error| chain(&error))).await
    }

    /// Records a grant that is being resized, if its growth fits beside what the node holds.
    async fn begin(&self, grant: Grant) -> Result<(), Error> {
        let inventory = self.machine.inventory()?.without_reservations();
        let record = self.store.update(move |checkpoint| {
            let others = checkpoint.grants().filter(|it| it.claim != grant.claim);
            let others =
                aliquot_allocator::Node::new(&inventory, others.flat_map(|it| &it.requests));
            check_growth(&others, &grant.before_resize(), &grant)?;
            let claim = checkpoint.claims.entry(grant.claim.uid.clone());
            claim.and_modify(|claim| claim.grant = grant);
            Ok(())
        });
        record.await
    }

    async fn end(&self, grant: &Grant, refusal: Option<String>) -> Result<bool, Error> {
        let attempt = grant.resize_attempt();
        let is_progress = attempt.is_some() || refusal.is_none();
        info!(claim = %grant.claim, refusal, "resize ended");
        let grant = match refusal {
            Some(_) => grant.before_resize(),
            None => grant.after_resize(),
        };
        let record = self.store.update(move |checkpoint| {
            if let Some(claim) = checkpoint.claims.get_mut(&grant.claim.uid) {
                let answer = attempt.map(|attempt| ResizeAnswer { attempt, refusal });
                claim.resized = answer.or(claim.resized.take());
                claim.grant = grant;
            }
            Ok(is_progress)
        });
        record.await
    }
}

/// Whether the node has yet to answer the grant's resize. Without one, the sizes can differ only if
/// the claim was prepared again, or the checkpoint rebuilt, while the controller read an answer.
fn is_behind(claim: &Claim, granted: &Grant) -> bool {
    match (granted.resize_attempt(), &granted.resize) {
        (Some(attempt), _) => (claim.resized.as_ref()).is_none_or(|it| it.attempt != attempt),
        (None, Some(_)) => false,
        (None, None) => !(claim.grant.covers(granted) && granted.covers(&claim.grant)),
    }
}

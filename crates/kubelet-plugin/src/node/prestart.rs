//! Starts an MPS daemon as soon as it is granted, so that its pod starts beside its first client's
//! instead of before it. Each grant gets one try: if that fails, the kubelet's own call tries again
//! and reports why.

use std::collections::BTreeSet;

use aliquot_api::{GrantId, GrantedRequest, Sharing};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::Instant;
use tracing::warn;

use super::desired::{Availability, Desired};
use super::machine::Machine;
use super::setups::{SETUP_TIMEOUT, Setups};
use crate::checkpoint::{CheckpointStore, SetupSpec};
use crate::error::chain;

/// Never returns.
pub async fn start_daemons<M: Machine>(
    store: &CheckpointStore,
    desired: &Desired,
    setups: &Setups<M>,
) {
    let mut grants = desired.subscribe();
    let mut tried = BTreeSet::<GrantId>::new();
    let mut starting = FuturesUnordered::new();
    loop {
        {
            let grants = grants.borrow_and_update();
            tried.retain(|id| grants.contains_key(id));
            for (id, grant) in grants.iter().filter(|(_, grant)| !grant.releasing) {
                let recorded = store.read(|c| c.claims.contains_key(&grant.claim.uid));
                if tried.insert(id.clone()) && !recorded && desired.is(Availability::Open) {
                    let early = (grant.requests.iter())
                        .filter(|it| matches!(it.sharing, Sharing::Mps(_)) && !it.is_mig());
                    starting.extend(early.map(|request| start(setups, request.clone())));
                }
            }
        }
        tokio::select! {
            _ = grants.changed() => {}
            Some(()) = starting.next() => {}
        }
    }
}

async fn start<M: Machine>(setups: &Setups<M>, request: GrantedRequest) {
    let deadline = Instant::now() + SETUP_TIMEOUT;
    if let Err(error) = setups.set_up(&request, deadline).await {
        warn!(error = chain(&error), "cannot start an MPS daemon early");
        setups.try_undo(&SetupSpec::of(&request)).await;
    }
}

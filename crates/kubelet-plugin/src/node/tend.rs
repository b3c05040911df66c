//! The work that no call from the kubelet asks for: starting daemons as soon as they are granted,
//! and undoing setups that nothing needs any more.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use aliquot_api::{Bytes, Grant, GrantId, GrantedRequest, Sharing};
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, sleep_until};
use tracing::warn;

use super::{Machine, Node, PATIENCE};
use crate::checkpoint::{Setup, SetupSpec};
use crate::error::{Error, chain};

pub(super) const RETRY_DELAY: Duration = Duration::from_secs(2);

impl<M: Machine> Node<M> {
    /// Never returns.
    pub async fn run(&self) {
        tokio::join!(
            self.start_daemons_early(),
            self.undo_unused(),
            self.freshen_idle_daemons(),
            self.guard_daemons(),
            self.review_outages(),
            self.retry_refused(),
            self.guard_instances()
        );
    }

    /// Undoes what no claim uses or is about to, without lingering.
    pub async fn undo_unwanted(&self) -> Result<(), Error> {
        // Undoing an instance frees the mode beneath it.
        while let setups = self.store.read(|checkpoint| checkpoint.setups.clone())
            && let Some((id, _)) = setups.iter().find(|(_, setup)| !self.is_wanted(setup))
            && self.undo(id).await?
        {}
        Ok(())
    }

    /// A daemon's pod then starts beside its first client's, instead of before it. Each grant gets
    /// one try: if that fails, the kubelet's own call tries again and reports why.
    async fn start_daemons_early(&self) {
        let mut grants = self.grants.subscribe();
        let mut tried = BTreeSet::<GrantId>::new();
        let mut starting = FuturesUnordered::new();
        loop {
            {
                let grants = grants.borrow_and_update();
                tried.retain(|id| grants.contains_key(id));
                for (id, grant) in grants.iter().filter(|(_, grant)| !grant.releasing) {
                    let recorded = self.store.read(|c| c.claims.contains_key(&grant.claim.uid));
                    if tried.insert(id.clone()) && !recorded && self.is_open() {
                        let early = mps_requests(grant).filter(|request| !request.is_mig());
                        starting.extend(early.map(|r| self.start_early(r.clone())));
                    }
                }
            }
            tokio::select! {
                _ = grants.changed() => {}
                Some(()) = starting.next() => {}
            }
        }
    }

    async fn start_early(&self, request: GrantedRequest) {
        if let Err(error) = self.set_up(&request, Instant::now() + PATIENCE).await {
            warn!(error = chain(&error), "cannot start an MPS daemon early");
            for spec in SetupSpec::of(&request).into_iter().rev() {
                // What is left is undone with the other unused setups.
                let _ = self.abandon(&spec).await;
            }
        }
    }

    /// So that the next claim does not have to wait for it.
    async fn freshen_idle_daemons(&self) {
        let mut checkpoint = self.store.subscribe();
        loop {
            let setups = checkpoint.borrow_and_update().setups.clone();
            let needs_reset = setups.values().filter(|setup| setup.needs_reset);
            join_all(needs_reset.map(async |Setup { spec, .. }| {
                let _gpus = self.gpus.lock(spec.gpus()).await;
                // That claim tries again, and reports the error.
                let _ = self.freshen(spec).await;
            }))
            .await;
            let _ = checkpoint.changed().await;
        }
    }

    async fn undo_unused(&self) {
        let (mut changes, mut checkpoint) = (self.changes(), self.store.subscribe());
        // When each unused setup is to be undone.
        let mut due = BTreeMap::<String, Instant>::new();
        let mut shm_sizes = BTreeMap::<String, Bytes>::new();
        loop {
            let setups = checkpoint.borrow_and_update().setups.clone();
            self.shrink_shm(&setups, &mut shm_sizes).await;

            let now = Instant::now();
            let unused = setups.iter().filter(|(_, setup)| !self.is_wanted(setup));
            due = (unused.map(|(id, setup)| {
                let linger = setup.spec.is_worth_keeping() && !setup.undoing && self.is_open();
                let fresh = if linger { now + self.linger } else { now };
                // A cordon cuts short a linger that has begun.
                let due = due
                    .get(id)
                    .map_or(fresh, |due| (fresh + RETRY_DELAY).min(*due));
                (id.clone(), due)
            }))
            .collect();

            let overdue = due.iter_mut().filter(|(_, due)| **due <= now);
            join_all(overdue.map(async |(id, due)| {
                if let Err(error) = self.undo(id).await {
                    warn!(
                        setup = id,
                        error = chain(&error),
                        "cannot put the GPUs back yet"
                    );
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

    /// Whether a claim uses the setup, or a live grant is about to.
    fn is_wanted(&self, setup: &Setup) -> bool {
        let grants = self.grants.borrow();
        let mut granted = grants
            .values()
            .filter(|grant| !grant.releasing && self.is_open())
            .flat_map(mps_requests);
        !setup.undoing
            && (self
                .store
                .read(|checkpoint| checkpoint.is_used(&setup.spec))
                || granted.any(|request| SetupSpec::of(request).contains(&setup.spec)))
    }

    async fn shrink_shm(
        &self,
        setups: &BTreeMap<String, Setup>,
        last: &mut BTreeMap<String, Bytes>,
    ) {
        last.retain(|id, _| setups.contains_key(id));
        for (id, setup) in setups {
            let size = || {
                self.store
                    .read(|checkpoint| checkpoint.shm_size(&setup.spec))
            };
            if last
                .insert(id.clone(), size())
                .is_some_and(|last| size() < last)
            {
                let _gpus = self.gpus.lock(setup.spec.gpus()).await;
                self.machine.shrink(id, size()).await;
            }
        }
    }
}

fn mps_requests(grant: &Grant) -> impl Iterator<Item = &GrantedRequest> {
    grant
        .requests
        .iter()
        .filter(|request| matches!(request.sharing, Sharing::Mps(_)))
}

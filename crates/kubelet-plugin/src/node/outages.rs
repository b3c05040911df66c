//! The MPS daemons that cannot serve. The ledger names them, so that no pod is booked onto one.

use aliquot_api::Inventory;
use futures::future::join_all;
use tokio::time::{Instant, sleep};

use super::setups::matching;
use super::tend::RETRY_DELAY;
use super::{Machine, Node};
use crate::checkpoint::SetupSpec;
use crate::error::{Error, chain};

/// It goes by the need, since a daemon that fails to start is removed while its claims still wait.
#[derive(Clone)]
pub(super) struct Outage {
    spec: SetupSpec,
    reason: String,
}

impl<M: Machine> Node<M> {
    pub(super) fn begin_outage(&self, spec: &SetupSpec, reason: String) {
        // Each try fails with other PIDs, which are not worth a write to the ledger.
        let gist = |reason: &str| reason.replace(char::is_numeric, "");
        let is_known = |known: &Outage| known.spec == *spec && gist(&known.reason) == gist(&reason);
        if self.outages.borrow().iter().any(is_known) {
            return;
        }
        self.outages.send_modify(|outages| {
            outages.retain(|outage| outage.spec != *spec);
            let spec = spec.clone();
            outages.push(Outage { spec, reason });
        });
        self.changes.send_replace(());
    }

    /// Other errors are not the daemon's.
    pub(super) fn note_failure(&self, spec: &SetupSpec, error: &Error) {
        if let Error::Daemon { .. } = error {
            self.begin_outage(spec, chain(error));
        }
    }

    /// Waits until the daemon is ready, and notes the outcome.
    pub(super) async fn await_daemon(
        &self,
        id: &str,
        spec: &SetupSpec,
        deadline: Instant,
    ) -> Result<(), Error> {
        let ready = self.machine.wait_until_ready(id, deadline).await;
        ready.inspect_err(|error| self.note_failure(spec, error))?;
        self.end_outage(spec);
        Ok(())
    }

    pub(super) fn mark_outages(&self, inventory: &mut Inventory) {
        let outages = self.outages.borrow().clone();
        for Outage { spec, reason } in outages.iter().filter(|o| self.is_granted(&o.spec)) {
            let gpus = inventory.gpus.iter_mut();
            for gpu in gpus.filter(|gpu| spec.gpus().contains(&gpu.uuid)) {
                gpu.mps_failure = Some(reason.clone());
            }
        }
    }

    /// Ends the outages that nobody else is waiting to see the end of. Never returns.
    pub(super) async fn review_outages(&self) {
        let mut changes = self.outages.subscribe();
        loop {
            drop(changes.wait_for(|outages| !outages.is_empty()).await);
            sleep(RETRY_DELAY).await;
            let outages = self.outages.borrow().clone();
            join_all(outages.iter().map(async |Outage { spec, .. }| {
                let is_over = match self.store.read(|checkpoint| matching(checkpoint, spec)) {
                    _ if !self.is_granted(spec) => true,
                    Some(id) => {
                        let deadline = Instant::now() + RETRY_DELAY;
                        self.machine.wait_until_ready(&id, deadline).await.is_ok()
                    }
                    None => false,
                };
                if is_over {
                    self.end_outage(spec);
                }
            }))
            .await;
        }
    }

    fn end_outage(&self, spec: &SetupSpec) {
        let end =
            |outages: &mut Vec<Outage>| outages.extract_if(.., |o| o.spec == *spec).count() > 0;
        if self.outages.send_if_modified(end) {
            self.changes.send_replace(());
        }
    }

    fn is_granted(&self, spec: &SetupSpec) -> bool {
        let grants = self.grants.borrow();
        let mut requests = grants.values().flat_map(|grant| &grant.requests);
        requests.any(|request| SetupSpec::of(request).contains(spec))
    }
}

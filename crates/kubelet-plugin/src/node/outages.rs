//! The MPS daemons that cannot serve. The ledger names them, so that no pod is booked onto one.

use aliquot_api::Inventory;
use tokio::sync::watch;

use super::desired::Desired;
use crate::checkpoint::SetupSpec;
use crate::error::{Error, chain};

pub struct Outages {
    /// Each daemon's spec, and why it cannot serve. A setup's ID would not do, because a daemon that
    /// fails to start is removed while its claims still wait.
    all: watch::Sender<Vec<(SetupSpec, String)>>,
    changes: watch::Sender<()>,
}

impl Outages {
    pub fn new(changes: watch::Sender<()>) -> Self {
        let all = watch::Sender::default();
        Self { all, changes }
    }

    pub fn begin(&self, spec: &SetupSpec, reason: String) {
        // Each try fails with other PIDs, which are not worth a write to the ledger.
        let gist = |reason: &str| reason.replace(char::is_numeric, "");
        if (self.all.borrow().iter()).any(|(it, why)| it == spec && gist(why) == gist(&reason)) {
            return;
        }
        self.all.send_modify(|all| {
            all.retain(|(other, _)| other != spec);
            all.push((spec.clone(), reason));
        });
        self.changes.send_replace(());
    }

    /// Begins an outage if it is the daemon that has failed.
    pub fn note_failure(&self, spec: &SetupSpec, error: &Error) {
        if let Error::Daemon { .. } = error {
            self.begin(spec, chain(error));
        }
    }

    pub fn end(&self, spec: &SetupSpec) {
        if (self.all).send_if_modified(|all| all.extract_if(.., |(it, _)| it == spec).count() > 0) {
            self.changes.send_replace(());
        }
    }

    pub fn subscribe(&self) -> watch::Receiver<Vec<(SetupSpec, String)>> {
        self.all.subscribe()
    }

    /// Marks the GPUs of each daemon that cannot serve, while some grant is for that daemon.
    pub fn mark(&self, inventory: &mut Inventory, desired: &Desired) {
        for (spec, reason) in (self.all.borrow().iter()).filter(|(it, _)| desired.includes(it)) {
            let gpus = inventory.gpus.iter_mut();
            for gpu in gpus.filter(|gpu| spec.gpus().contains(&gpu.uuid)) {
                gpu.mps_failure = Some(reason.clone());
            }
        }
    }
}

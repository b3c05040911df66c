//! Whether the plugin works. The controller gives a node new claims only while its plugin is ready.
//!
//! Neither probe depends on NVIDIA's driver, whose faults the ledger reports for each GPU.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::UnixStream;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::checkpoint::CheckpointStore;
use crate::cluster::ledger::LedgerClient;
use crate::error::chain;
use crate::kubelet::{Registration, ping};

/// How long an outcome is reused. This is well below the shortest period of the kubelet's probes.
const FRESH_FOR: Duration = Duration::from_millis(250);

type Outcome = Result<(), String>;

#[derive(Clone)]
pub struct Probes {
    /// The DRA socket and the registration socket.
    sockets: [PathBuf; 2],
    pub registration: Registration,
    store: CheckpointStore,
    ledger: LedgerClient,
    last_call: CachedCheck,
    last_write: CachedCheck,
    last_read: CachedCheck,
}

/// The last outcome of a check. It is cached because any pod can flood the probes with calls.
#[derive(Clone, Default)]
struct CachedCheck(Arc<Mutex<Option<(Instant, Outcome)>>>);

impl Probes {
    pub fn new(sockets: [PathBuf; 2], store: CheckpointStore, ledger: LedgerClient) -> Self {
        Self {
            sockets,
            registration: Registration::default(),
            store,
            ledger,
            last_call: CachedCheck::default(),
            last_write: CachedCheck::default(),
            last_read: CachedCheck::default(),
        }
    }

    /// Fails for what only a restart fixes: a socket that was removed, or a service that is stuck.
    pub async fn check_live(&self) -> Outcome {
        let [dra, registration] = &self.sockets;
        let call = async {
            let connected = UnixStream::connect(registration).await;
            connected.map_err(|error| format!("{}: {error}", registration.display()))?;
            (ping(dra).await).map_err(|error| format!("{}: {error:#}", dra.display()))
        };
        self.last_call.or(call).await
    }

    /// Fails for whatever would keep every new claim from being prepared.
    pub async fn check_ready(&self) -> Outcome {
        self.registration.check()?;
        self.check_live().await?;
        if self.store.is_stuck() {
            return Err("a write of the checkpoint hangs".into());
        }
        self.last_write.or(self.store.check_writable()).await?;
        let read = async { self.ledger.check().await.map_err(|error| chain(&error)) };
        self.last_read.or(read).await
    }
}

impl CachedCheck {
    async fn or(&self, check: impl Future<Output = Outcome>) -> Outcome {
        let mut latest = self.0.lock().await;
        match &*latest {
            Some((at, outcome)) if at.elapsed() < FRESH_FOR => outcome.clone(),
            _ => {
                let outcome = check.await;
                *latest = Some((Instant::now(), outcome.clone()));
                outcome
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_check_is_made_again_only_once_its_outcome_is_stale() {
        let latest = CachedCheck::default();
        let failing = || async { Err("stuck".into()) };
        assert_eq!(latest.or(async { Ok(()) }).await, Ok(()));
        assert_eq!(latest.or(failing()).await, Ok(()));
        tokio::time::advance(FRESH_FOR).await;
        assert!(latest.or(failing()).await.is_err());
    }
}

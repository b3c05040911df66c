//! The controller's writes, each of which tests the version that it was decided on.

mod claim;
mod daemon_budget;
mod eviction;
mod ledger;
mod news;
mod node;
mod notice;
mod orders;
mod pod;
mod replacement;

use std::sync::Arc;
use std::time::Duration;

use kube::Client;
use kube::runtime::events::Recorder;
use tokio::sync::Semaphore;
use tracing::{debug, warn};

pub use self::daemon_budget::{DAEMON_BUDGET, set_daemon_budget};
pub use self::eviction::{Evicted, Eviction, evictor};
pub use self::news::{News, Subject, note, recorder};
pub use self::node::{NodeUpdate, node_of_slice, slice_name};
pub use self::notice::Notice;
pub use self::orders::{Allocate, Edit, Failure, Outcome, Write};
pub use self::pod::DRAINABLE_LABEL;
pub use self::replacement::Replacement;
use crate::leader::holds_lease;

/// Enough to keep an API server busy, and few enough to leave it to others too.
const MAX_IN_FLIGHT: usize = 32;

/// Reports get few of those, so that thousands of pods that cannot fit do not hold up one that can.
const MAX_REPORTS_IN_FLIGHT: usize = 8;

/// The same for updates of nodes, of which an installation can need thousands at once.
const MAX_NODE_UPDATES_IN_FLIGHT: usize = 4;

const TIMEOUT: Duration = Duration::from_secs(10);

/// A failure is reported this late, so that the watch has shown what became of the write.
const PAUSE_AFTER_CONFLICT: Duration = Duration::from_millis(50);
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Writer {
    client: Client,
    evictor: Client,
    /// Aliquot's own.
    namespace: Arc<str>,
    identity: Arc<str>,
    recorder: Recorder,
    slots: Arc<Semaphore>,
    report_slots: Arc<Semaphore>,
    node_slots: Arc<Semaphore>,
}

impl Writer {
    pub fn new(client: Client, evictor: Client, namespace: &str, identity: &str) -> Self {
        let recorder = recorder(client.clone(), identity);
        Self {
            client,
            evictor,
            namespace: namespace.into(),
            identity: identity.into(),
            recorder,
            slots: Arc::new(Semaphore::new(MAX_IN_FLIGHT)),
            report_slots: Arc::new(Semaphore::new(MAX_REPORTS_IN_FLIGHT)),
            node_slots: Arc::new(Semaphore::new(MAX_NODE_UPDATES_IN_FLIGHT)),
        }
    }

    pub async fn write(self, write: Write) -> Outcome {
        let _turn = match write {
            Write::Report { .. } | Write::Tell(_) | Write::Wake(_) => {
                Some(self.report_slots.acquire().await)
            }
            Write::UpdateNode(_) => Some(self.node_slots.acquire().await),
            _ => None,
        };
        // Boxed, so that the thousands that may be waiting their turn are small.
        Box::pin(self.carry_out(write)).await
    }

    async fn carry_out(&self, write: Write) -> Outcome {
        match write {
            Write::CreateLedger {
                node,
                node_uid,
                fence,
            } => {
                let result = self
                    .attempt(&node, self.create_ledger(&node, &node_uid, fence))
                    .await;
                Outcome::Ledger(node, result.map(|ledger| Box::new(ledger.into())))
            }
            Write::EditLedger {
                node,
                uid,
                generation,
                edits,
            } => {
                let result = self
                    .attempt(&node, self.edit_ledger(&node, &uid, generation, &edits))
                    .await;
                Outcome::Ledger(node, result.map(|ledger| Box::new(ledger.into())))
            }
            Write::Allocate(write) => {
                let result = self.attempt(&write.claim, self.allocate(&write)).await;
                if result.is_ok() && write.wake_kubelet {
                    // Without this the pod is late, and no more.
                    let wake = self.wake_kubelet(&write.pod, &write.allocation.id);
                    let _ = self.attempt(&write.pod.key, wake).await;
                }
                Outcome::Claim(write.claim, result.map(|claim| Box::new(claim.into())))
            }
            Write::Deallocate { claim, version } => {
                let result = self.attempt(&claim, self.deallocate(&claim, version)).await;
                Outcome::Claim(claim, result.map(|claim| Box::new(claim.into())))
            }
            Write::Void {
                claim,
                version,
                grant,
            } => {
                let result = self
                    .attempt(&claim, self.void(&claim, version, &grant))
                    .await;
                Outcome::Claim(claim, result.map(|claim| Box::new(claim.into())))
            }
            Write::Report {
                pod,
                verdict,
                new_reason,
            } => {
                let result = self
                    .attempt(&pod.key, self.report(&pod, &verdict, new_reason))
                    .await;
                Outcome::Report(pod, result.map(|()| verdict))
            }
            Write::Post(notice, content) => {
                let result = self.attempt(&notice, self.post(&notice, content)).await;
                Outcome::Posted(notice, result)
            }
            Write::Evict(eviction) => {
                let result = self.evict(&eviction).await;
                Outcome::Eviction(eviction, result)
            }
            Write::Nominate(pod, node) => {
                // It is written again when the pod is next served.
                let _ = self
                    .attempt(&pod.key, self.nominate(&pod, node.as_deref()))
                    .await;
                Outcome::Told
            }
            Write::LabelDrainable(pod, is_so) => {
                // The state asks again until the watch shows the label.
                let _ = self
                    .attempt(&pod.key, self.label_drainable(&pod, is_so))
                    .await;
                Outcome::Told
            }
            Write::DaemonBudget(exists) => {
                // The state asks again until the watch shows the change.
                let write = set_daemon_budget(self.client.clone(), &self.namespace, exists);
                let _ = self.attempt(&DAEMON_BUDGET, write).await;
                Outcome::Told
            }
            Write::NameClaims(pod, claims) => {
                // It is written again when they are next erased.
                let _ = self
                    .attempt(&pod.key, self.name_claims(&pod, &claims))
                    .await;
                Outcome::Told
            }
            Write::ReadReplacement(pod, claims) => {
                let read = self
                    .attempt(&pod.key, self.read_replacement(&pod, &claims))
                    .await;
                Outcome::Replacement(pod, read.ok().flatten())
            }
            Write::Wake(pod) => {
                // Without this the pod is late, and no more.
                let _ = self.attempt(&pod.key, self.wake_kubelet_again(&pod)).await;
                Outcome::Told
            }
            Write::Tell(news) => {
                self.tell(*news).await;
                Outcome::Told
            }
            Write::UpdateNode(update) => {
                self.update_node(&update).await;
                Outcome::NodeUpdate(update.node)
            }
            Write::ConfirmLead => {
                let read = holds_lease(self.client.clone(), &self.namespace, &self.identity);
                let holds = self.attempt(&"the Lease", read).await;
                if let Ok(false) = holds {
                    warn!("another replica holds the Lease");
                    tokio::time::sleep(PAUSE_AFTER_ERROR).await;
                }
                Outcome::Leads(holds.unwrap_or(false))
            }
        }
    }

    async fn attempt<T>(
        &self,
        object: &impl std::fmt::Display,
        write: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, Failure> {
        let slot = self.slots.acquire().await;
        let result = tokio::time::timeout(TIMEOUT, write).await;
        drop(slot);
        let failure = match result {
            Ok(Ok(written)) => return Ok(written),
            Ok(Err(kube::Error::Api(status))) => Failure::from(*status),
            Ok(Err(error)) => Failure::Error(error.to_string()),
            Err(elapsed) => Failure::Error(elapsed.to_string()),
        };
        let pause = if let Failure::Error(error) = &failure {
            warn!(%object, error, "write failed");
            PAUSE_AFTER_ERROR
        } else {
            debug!(%object, "write lost a race");
            PAUSE_AFTER_CONFLICT
        };
        tokio::time::sleep(pause).await;
        Err(failure)
    }
}

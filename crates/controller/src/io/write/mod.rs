//! The controller's writes, each of which tests the version that it was decided on.

mod claim;
mod daemon_budget;
mod event;
mod eviction;
mod ledger;
mod node;
mod pod;
mod status;

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use kube::Client;
use kube::runtime::events::Recorder;
use tokio::sync::Semaphore;
use tracing::{debug, warn};

pub use self::daemon_budget::set_daemon_budget;
use self::event::TIMEOUT;
pub use self::event::{note, recorder};
use super::leader::holds_lease;
use crate::model::{DAEMON_BUDGET, Event, Evicted, Failure, Outcome, Write};

/// Enough to keep an API server busy, and few enough to leave it to others too.
const MAX_IN_FLIGHT: usize = 32;

/// Conditions and events get few of those, so that thousands of pods that cannot fit do not hold up
/// one that can.
const MAX_REPORTS_IN_FLIGHT: usize = 8;

/// The same goes for updates of nodes, of which an installation can need thousands at once.
const MAX_NODE_UPDATES_IN_FLIGHT: usize = 4;

/// A failure is reported this late, so that the watch has shown what became of the write.
const PAUSE_AFTER_CONFLICT: Duration = Duration::from_millis(50);
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Writer {
    client: Client,
    evictor: Client,
    /// Aliquot's own namespace.
    namespace: Arc<str>,
    identity: Arc<str>,
    recorder: Recorder,
    slots: Arc<Semaphore>,
    report_slots: Arc<Semaphore>,
    node_slots: Arc<Semaphore>,
}

impl Writer {
    pub async fn new(client: Client, namespace: &str, identity: &str) -> anyhow::Result<Self> {
        let recorder = recorder(client.clone(), identity);
        Ok(Self {
            client,
            evictor: eviction::client().await?,
            namespace: namespace.into(),
            identity: identity.into(),
            recorder,
            slots: Arc::new(Semaphore::new(MAX_IN_FLIGHT)),
            report_slots: Arc::new(Semaphore::new(MAX_REPORTS_IN_FLIGHT)),
            node_slots: Arc::new(Semaphore::new(MAX_NODE_UPDATES_IN_FLIGHT)),
        })
    }

    pub async fn write(self, write: Write) -> Outcome {
        let _turn = match write {
            Write::SetCondition { .. } | Write::Event(_) | Write::Wake(_) => {
                Some(self.report_slots.acquire().await)
            }
            Write::UpdateNode(_) => Some(self.node_slots.acquire().await),
            _ => None,
        };
        // Boxed, so that the thousands that may be waiting their turn are small.
        Box::pin(self.carry_out(write)).await
    }

    async fn carry_out(&self, write: Write) -> Outcome {
        let client = &self.client;
        match write {
            Write::CreateLedger {
                node,
                node_uid,
                fence,
            } => {
                let result = self
                    .attempt(&node, ledger::create(client, &node, &node_uid, fence))
                    .await;
                Outcome::Ledger(node, result.map(convert))
            }
            Write::EditLedger {
                node,
                uid,
                generation,
                edits,
            } => {
                let write = ledger::edit(client, &node, &uid, generation, &edits);
                let result = self.attempt(&node, write).await;
                Outcome::Ledger(node, result.map(convert))
            }
            Write::Allocate(write) => {
                let result = self
                    .attempt(&write.claim, claim::allocate(client, &write))
                    .await;
                if result.is_ok() && write.is_bound {
                    let wake = pod::wake_kubelet(client, &write.pod, &write.allocation.id);
                    self.try_once(&write.pod.key, wake).await;
                }
                Outcome::Claim(write.claim, result.map(convert))
            }
            Write::Deallocate { claim, version } => {
                let result = self
                    .attempt(&claim, claim::deallocate(client, &claim, version))
                    .await;
                Outcome::Claim(claim, result.map(convert))
            }
            Write::Void {
                claim,
                version,
                grant,
            } => {
                let result = self
                    .attempt(&claim, claim::void(client, &claim, version, &grant))
                    .await;
                Outcome::Claim(claim, result.map(convert))
            }
            Write::SetCondition {
                pod,
                condition,
                new_reason,
            } => {
                let write = pod::set_condition(client, &pod, &condition, new_reason);
                let result = self.attempt(&pod.key, write).await;
                if result.is_ok() && new_reason {
                    event::record(&self.recorder, condition.event(pod.clone())).await;
                }
                Outcome::Condition(pod, result.map(|()| condition))
            }
            Write::Publish(object, content) => {
                let result = self
                    .attempt(&object, status::publish(client, &object, content))
                    .await;
                Outcome::Published(object, result)
            }
            Write::Evict(eviction) => {
                let write = eviction::evict(&self.evictor, &eviction.pod);
                let result = self.attempt(&eviction.pod.key, write).await;
                if let Ok(Evicted::Yes) = result {
                    let (reason, message) = eviction.cause.event();
                    let event = Event::warning(eviction.pod.clone(), reason, message);
                    event::record(&self.recorder, event).await;
                }
                Outcome::Eviction(eviction, result)
            }
            Write::ReadReplacement(pod, claims) => {
                let read = self
                    .attempt(&pod.key, pod::read_replacement(client, &pod, &claims))
                    .await;
                Outcome::Replacement(pod, read.ok().flatten())
            }
            Write::Nominate(pod, node) => {
                self.try_once(&pod.key, pod::nominate(client, &pod, node.as_deref()))
                    .await
            }
            Write::LabelDrainable(pod, is_so) => {
                self.try_once(&pod.key, pod::label_drainable(client, &pod, is_so))
                    .await
            }
            Write::DaemonBudget(exists) => {
                let write = set_daemon_budget(client.clone(), &self.namespace, exists);
                self.try_once(&DAEMON_BUDGET, write).await
            }
            Write::NameClaims(pod, claims) => {
                self.try_once(&pod.key, pod::name_claims(client, &pod, &claims))
                    .await
            }
            Write::Wake(pod) => {
                self.try_once(&pod.key, pod::wake_kubelet_again(client, &pod))
                    .await
            }
            Write::Event(event) => {
                event::record(&self.recorder, *event).await;
                Outcome::Done
            }
            Write::UpdateNode(update) => {
                let name = update.node;
                match update.has_slice {
                    Some(true) => {
                        self.try_once(&name, node::create_slice(client, &name))
                            .await
                    }
                    Some(false) => {
                        self.try_once(&name, node::delete_slice(client, &name))
                            .await
                    }
                    None => Outcome::Done,
                };
                if let Some(patch) = &update.annotations {
                    self.try_once(&name, node::annotate(client, &name, patch))
                        .await;
                }
                Outcome::NodeUpdate(name)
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

    /// Makes a write whose loss costs only time, or which the engine repeats until the
    /// watch shows it.
    async fn try_once(
        &self,
        object: &impl Display,
        write: impl Future<Output = kube::Result<()>>,
    ) -> Outcome {
        let _ = self.attempt(object, write).await;
        Outcome::Done
    }

    async fn attempt<T>(
        &self,
        object: &impl Display,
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

fn convert<K, T: From<K>>(object: K) -> Box<T> {
    Box::new(object.into())
}

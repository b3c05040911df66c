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

use kube::runtime::events::Recorder;
use kube::{Client, ResourceExt};
use serde_json::json;
use tokio::sync::Semaphore;
use tracing::{debug, warn};

pub use self::daemon_budget::set_daemon_budget;
use self::event::TIMEOUT;
pub use self::event::{record, recorder};
use super::leader::holds_lease;
use crate::model::{DAEMON_BUDGET, Event, Evicted, Failure, LATE_GRANT, Outcome, PodPatch, Write};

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
        Ok(Self {
            recorder: recorder(client.clone(), identity),
            client,
            evictor: eviction::client().await?,
            namespace: namespace.into(),
            identity: identity.into(),
            slots: Arc::new(Semaphore::new(MAX_IN_FLIGHT)),
            report_slots: Arc::new(Semaphore::new(MAX_REPORTS_IN_FLIGHT)),
            node_slots: Arc::new(Semaphore::new(MAX_NODE_UPDATES_IN_FLIGHT)),
        })
    }

    pub async fn write(self, write: Write) -> Outcome {
        let _turn = match write {
            Write::SetCondition(..) | Write::Event(_) | Write::PatchPod(_, PodPatch::Wake) => {
                Some(self.report_slots.acquire().await)
            }
            Write::UpdateNode(_) => Some(self.node_slots.acquire().await),
            _ => None,
        };
        // The future is boxed, because thousands of writes may be waiting their turn.
        Box::pin(self.carry_out(write)).await
    }

    async fn carry_out(&self, write: Write) -> Outcome {
        let client = &self.client;
        match write {
            Write::CreateLedger(new) => {
                let node = new.name_any();
                let result = self.attempt(&node, ledger::create(client, &new)).await;
                Outcome::Ledger(node, result.map(convert))
            }
            Write::EditLedger(node, base, edits) => {
                let write = ledger::edit(client, &node, &base, &edits);
                let result = self.attempt(&node, write).await;
                Outcome::Ledger(node, result.map(convert))
            }
            Write::Allocate(it) => {
                let result = self.attempt(&it.claim, claim::allocate(client, &it)).await;
                if result.is_ok() && it.is_bound {
                    let note = PodPatch::Annotate(json!({LATE_GRANT: it.allocation.id}));
                    let wake = pod::patch(client, &it.pod, note);
                    self.try_once(&it.pod.key, wake).await;
                }
                Outcome::Claim(it.claim, result.map(convert))
            }
            Write::Deallocate(claim, version) => {
                let write = claim::deallocate(client, &claim, version);
                let result = self.attempt(&claim, write).await;
                Outcome::Claim(claim, result.map(convert))
            }
            Write::Void(claim, version, grant) => {
                let write = claim::void(client, &claim, version, &grant);
                let result = self.attempt(&claim, write).await;
                Outcome::Claim(claim, result.map(convert))
            }
            Write::RecordResize(it) => {
                let write = claim::record_resize(client, &it);
                let result = self.attempt(&it.claim, write).await;
                Outcome::Resize(it, result.map(convert))
            }
            Write::SetCondition(pod, condition, new_reason) => {
                let write = pod::set_condition(client, &pod, &condition, new_reason);
                let result = self.attempt(&pod.key, write).await;
                if result.is_ok() && new_reason {
                    self.record(condition.event(pod.clone())).await;
                }
                Outcome::Condition(pod, result.map(|()| condition))
            }
            Write::Publish(object, content) => {
                let write = status::publish(client, &object, content);
                let result = self.attempt(&object, write).await;
                Outcome::Published(object, result)
            }
            Write::Evict(eviction) => {
                let write = eviction::evict(&self.evictor, &eviction);
                let result = self.attempt(&eviction.pod.key, write).await;
                if let Ok(Evicted::Yes) = result {
                    self.record(eviction.event()).await;
                }
                Outcome::Eviction(eviction, result)
            }
            Write::ReadReplacement(pod, claims) => {
                let read = pod::read_replacement(client, &pod, &claims);
                let read = self.attempt(&pod.key, read).await;
                Outcome::Replacement(pod, read.ok().flatten())
            }
            Write::PatchPod(pod, patch) => {
                let write = pod::patch(client, &pod, patch);
                self.try_once(&pod.key, write).await
            }
            Write::DaemonBudget(exists) => {
                let write = set_daemon_budget(client.clone(), &self.namespace, exists);
                self.try_once(&DAEMON_BUDGET, write).await
            }
            Write::Event(event) => self.record(*event).await,
            Write::UpdateNode(update) => {
                let name = update.node;
                if let Some(exists) = update.has_slice {
                    let write = node::set_slice(client, &name, exists);
                    self.try_once(&name, write).await;
                }
                if let Some(patch) = update.annotations {
                    let write = node::annotate(client, &name, patch);
                    self.try_once(&name, write).await;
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

    async fn record(&self, event: Event) -> Outcome {
        record(&self.recorder, "Allocate", event).await;
        Outcome::Done
    }

    /// Makes a write whose loss costs only time, or which the engine repeats until the watch shows it.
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

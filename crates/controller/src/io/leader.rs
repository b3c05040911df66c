//! Leader election, by client-go's rules. A leader stops by its own clock before any other replica
//! may start, and no two clocks are compared.
//!
//! Every write also tests the version that it was decided on, so two leaders could not overbook a
//! GPU. Budgets span ledgers, and also need the ledgers' fence.

use std::pin::pin;
use std::time::Duration;

use aliquot_api::LEASE;
use futures::StreamExt;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams, PostParams};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::watch_object;
use kube::{Api, Client};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};
use tracing::{info, warn};

/// How long the other replicas leave a Lease alone after they have seen it change.
const LEASE_DURATION: Duration = Duration::from_secs(15);

/// How long a leader acts on one renewal. The rest of the lease is for clocks that run apart.
const RENEW_DEADLINE: Duration = Duration::from_secs(12);

const RETRY_PERIOD: Duration = Duration::from_secs(2);

/// This is short, so that a request which hangs leaves time for another.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(5);

/// This replica's part in the election.
#[derive(Clone)]
pub struct Candidate {
    leases: Api<Lease>,
    identity: String,
}

/// The time for which this replica leads. Dropping it ends the renewals.
pub struct Term {
    deadline: watch::Receiver<Instant>,
    /// The renewals have a task of their own, so that a long decision does not cost the lease.
    _renewals: JoinSet<()>,
}

impl Candidate {
    pub fn new(client: Client, namespace: &str, identity: &str) -> Self {
        Self {
            leases: Api::namespaced(client, namespace),
            identity: identity.into(),
        }
    }

    /// Waits out errors too. A replica that exited for want of the API server would be in a crash
    /// loop, and so stay away for minutes after an outage.
    pub async fn acquire(&self) -> Term {
        info!("waiting to lead");
        let mut changes = pin!(watch_object(self.leases.clone(), LEASE).default_backoff());
        let mut seen = None;
        loop {
            let started = Instant::now();
            let next = match attempt(self.try_to_acquire(&mut seen)).await {
                Ok(None) => return self.lead(started),
                Ok(Some(expiry)) => expiry,
                Err(error) => {
                    warn!(%error, "cannot acquire the Lease");
                    started + RETRY_PERIOD
                }
            };
            tokio::select! {
                Some(Ok(_)) = changes.next() => {}
                () = sleep_until(next) => {}
            }
        }
    }

    /// Lets the next leader start without waiting for the lease to run out.
    pub async fn resign(&self) {
        let vacant = json!({"holderIdentity": null, "acquireTime": null, "renewTime": null,
            "leaseDurationSeconds": null});
        if let Ok(Err(error)) = timeout(RETRY_PERIOD, self.write_if_held(vacant)).await {
            warn!(%error, "cannot release the Lease");
        }
    }

    /// Returns when the Lease runs out, if another replica holds it. `seen` is its last state, and
    /// when that was first read.
    async fn try_to_acquire(
        &self,
        seen: &mut Option<(LeaseSpec, Instant)>,
    ) -> kube::Result<Option<Instant>> {
        let lease = match self.leases.get_opt(LEASE).await? {
            Some(lease) => lease,
            None => {
                let mut vacant = Lease::default();
                vacant.metadata.name = Some(LEASE.into());
                self.leases.create(&PostParams::default(), &vacant).await?
            }
        };
        let spec = lease.spec.clone().unwrap_or_default();
        seen.take_if(|(earlier, _)| *earlier != spec);
        let (spec, since) = seen.get_or_insert((spec, Instant::now()));
        let seconds = spec.lease_duration_seconds.unwrap_or(0).unsigned_abs();
        let expiry = *since + Duration::from_secs(seconds.into());
        if holder(&lease).is_some_and(|holder| holder != self.identity) && Instant::now() < expiry {
            return Ok(Some(expiry));
        }
        let now = MicroTime(Timestamp::now());
        let ours = json!({
            "holderIdentity": self.identity,
            "acquireTime": now,
            "renewTime": now,
            "leaseDurationSeconds": LEASE_DURATION.as_secs(),
            "leaseTransitions": spec.lease_transitions.map_or(0, |count| count.saturating_add(1)),
        });
        self.write(&lease, ours).await.map(|()| None)
    }

    fn lead(&self, since: Instant) -> Term {
        info!("leading");
        let (sender, deadline) = watch::channel(since + RENEW_DEADLINE);
        let mut renewals = JoinSet::new();
        renewals.spawn(self.clone().renew(sender));
        Term {
            deadline,
            _renewals: renewals,
        }
    }

    /// Moves `deadline` on, until it passes or the Lease is another's.
    async fn renew(self, deadline: watch::Sender<Instant>) {
        loop {
            let end = *deadline.borrow();
            sleep_until(end.min(Instant::now() + RETRY_PERIOD)).await;
            let started = Instant::now();
            if started >= end {
                return warn!("the Lease was not renewed in time");
            }
            let renewal = self.write_if_held(json!({"renewTime": MicroTime(Timestamp::now())}));
            match timeout_at(end, attempt(renewal)).await {
                Ok(Ok(true)) => drop(deadline.send(started + RENEW_DEADLINE)),
                Ok(Ok(false)) => return warn!("the Lease has been taken away"),
                Ok(Err(error)) => warn!(%error, "cannot renew the Lease"),
                Err(_) => {}
            }
        }
    }

    /// Returns whether this replica held the Lease.
    async fn write_if_held(&self, spec: Value) -> kube::Result<bool> {
        let lease = self.leases.get_opt(LEASE).await?;
        match lease.filter(|lease| holder(lease) == Some(&self.identity)) {
            Some(lease) => self.write(&lease, spec).await.map(|()| true),
            None => Ok(false),
        }
    }

    /// Fails if the Lease has changed since `lease` was read.
    async fn write(&self, lease: &Lease, spec: Value) -> kube::Result<()> {
        let metadata = json!({"resourceVersion": lease.metadata.resource_version});
        let patch = Patch::Merge(json!({"metadata": metadata, "spec": spec}));
        let params = PatchParams::default();
        self.leases.patch(LEASE, &params, &patch).await.map(drop)
    }
}

impl Term {
    /// It reads the clock, so it is right even in a process that has just been paused.
    pub fn is_current(&self) -> bool {
        self.deadline.has_changed().is_ok() && Instant::now() < *self.deadline.borrow()
    }

    pub async fn until_over(&self) {
        let mut deadline = self.deadline.clone();
        while deadline.changed().await.is_ok() {}
    }
}

async fn attempt<T>(requests: impl Future<Output = kube::Result<T>>) -> anyhow::Result<T> {
    Ok(timeout(ATTEMPT_TIMEOUT, requests).await??)
}

fn holder(lease: &Lease) -> Option<&str> {
    let holder = lease.spec.as_ref()?.holder_identity.as_deref();
    holder.filter(|holder| !holder.is_empty())
}

/// Asks the API server, since this machine's clock may have stood still.
pub async fn holds_lease(client: Client, namespace: &str, identity: &str) -> kube::Result<bool> {
    let leases = Api::<Lease>::namespaced(client, namespace);
    Ok(holder(&leases.get(LEASE).await?) == Some(identity))
}

#[cfg(test)]
mod tests;

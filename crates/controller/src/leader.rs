//! Leader election. Every write tests the version that it was decided on, so two leaders cannot
//! overbook a GPU. Budgets span ledgers, and also need the state's fence.

use std::time::Duration;

use aliquot_api::LEASE;
use anyhow::anyhow;
use k8s_openapi::api::coordination::v1::Lease;
use kube::runtime::wait::{self, await_condition};
use kube::{Api, Client};
use kube_lease_manager::{LeaseManager, LeaseManagerBuilder};
use tracing::{info, warn};

const LEASE_SECONDS: u64 = 15;

/// The lease is renewed when this much of it is left.
const RENEW_WITH_SECONDS_LEFT: u64 = 10;

const RETRY_DELAY: Duration = Duration::from_secs(1);

/// The Lease, while this replica holds it.
pub struct Leader(LeaseManager);

impl Leader {
    /// Waits out errors too. A replica that exited for want of the API server would be in a crash
    /// loop, and so stay away for minutes after an outage.
    pub async fn acquire(client: Client, namespace: &str, identity: &str) -> Self {
        info!("waiting to lead");
        let leases = Api::namespaced(client.clone(), namespace);
        let contend = async || {
            let manager = LeaseManagerBuilder::new(client.clone(), LEASE)
                .with_namespace(namespace)
                .with_identity(identity)
                .with_duration(LEASE_SECONDS)
                .with_grace(RENEW_WITH_SECONDS_LEFT)
                .build()
                .await?;
            manager.changed().await.map(|_| manager)
        };
        loop {
            tokio::select! {
                won = contend() => match won {
                    Ok(manager) => {
                        info!("leading");
                        return Self(manager);
                    }
                    Err(error) => {
                        warn!(%error, "cannot read the Lease");
                        tokio::time::sleep(RETRY_DELAY).await;
                    }
                },
                // The manager would sleep until the Lease had run out.
                Ok(()) = released(leases.clone()) => {}
            }
        }
    }

    /// Renews the lease, and returns as soon as that fails.
    pub async fn lost(&self) -> anyhow::Error {
        match self.0.changed().await {
            Ok(_) => anyhow!("another replica took the Lease"),
            Err(error) => anyhow!(error).context("cannot renew the Lease"),
        }
    }

    /// Lets the next leader start without waiting for the lease to run out.
    pub async fn resign(self) {
        if let Ok(Err(error)) = tokio::time::timeout(RETRY_DELAY, self.0.release()).await {
            warn!(%error, "cannot release the Lease");
        }
    }
}

/// Returns once the Lease has been seen with a holder, and then with none.
async fn released(leases: Api<Lease>) -> Result<(), wait::Error> {
    for is_held in [true, false] {
        let is_so = move |lease: Option<&Lease>| lease.and_then(holder).is_some() == is_held;
        await_condition(leases.clone(), LEASE, is_so).await?;
    }
    Ok(())
}

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref()
}

/// Asks the API server, since this process may have been paused past its lease.
pub async fn holds_lease(client: Client, namespace: &str, identity: &str) -> kube::Result<bool> {
    let lease = Api::<Lease>::namespaced(client, namespace)
        .get(LEASE)
        .await?;
    Ok(holder(&lease) == Some(identity))
}

//! The admission webhook, which every replica serves, and the claims of the pods that it admits.
//!
//! A review creates nothing, and all but those of [`joiners`] read only what watches keep. The leader
//! makes an admitted pod's claim once the pod exists, so that the pod can own it.

mod certificates;
mod claims;
mod cluster;
mod device_plugins;
mod extended;
mod gated;
mod identity;
mod joiners;
mod limits;
mod other_classes;
mod owed;
mod pods;
mod resizes;
mod review;
mod routes;

use std::sync::Arc;

use aliquot_dialect::Dialects;
use anyhow::{Context, anyhow};
use axum_server::accept::NoDelayAcceptor;
use axum_server::tls_rustls::RustlsAcceptor;
use kube::Client;
use tracing::info;

use self::cluster::Cluster;
use self::identity::Identity;
pub use self::owed::make_claims;
use crate::telemetry::Telemetry;

/// Runs until it fails. It is ready once it has read the cluster and the API server trusts it.
pub async fn serve(
    client: Client,
    namespace: String,
    port: u16,
    dialects: Arc<Dialects>,
    telemetry: Arc<Telemetry>,
) -> anyhow::Result<()> {
    let (cluster, watches) = Cluster::watch(&client, dialects);
    let serve = async {
        let identity = Identity::new(client.clone(), namespace);
        let tls = identity.establish().await;
        cluster.listed().await?;
        let listener = aliquot_telemetry::listen(port).await;
        let listener = listener.with_context(|| format!("cannot listen on port {port}"))?;
        // Nagle's algorithm would hold an answer back for 40 ms.
        let acceptor = RustlsAcceptor::new(tls.clone()).acceptor(NoDelayAcceptor);
        let server = axum_server::from_tcp(listener.into_std()?)?.acceptor(acceptor);
        let routes = routes::routes(client, cluster).into_make_service();
        info!(port, "serving the webhook");
        telemetry.set_awaiting_webhook(false);
        tokio::select! {
            served = server.serve(routes) => served.context("cannot serve the webhook"),
            () = identity.maintain(tls) => Err(anyhow!("the certificate's watches have ended")),
        }
    };
    tokio::select! {
        served = serve => served,
        () = watches => Err(anyhow!("the webhook's watches have ended")),
    }
}

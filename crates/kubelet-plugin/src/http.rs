//! What the plugin serves over HTTP: its probes, its metrics, and the usage that the CLI shows.

use std::path::PathBuf;
use std::sync::Arc;

use aliquot_api::NodeUsage;
use aliquot_telemetry::Subject;
use anyhow::Context;
use axum::Json;
use axum::routing::get;
use kube::Client;
use prometheus_client::registry::Registry;
use tokio::net::UnixStream;
use tokio::sync::watch;

use crate::Args;
use crate::metrics::Metrics;

pub struct Plugin {
    pub sockets: [PathBuf; 2],
    pub registered: watch::Receiver<Result<(), String>>,
    pub metrics: Metrics,
}

/// Neither probe depends on NVIDIA's driver: pods must be able to end without it.
impl Subject for Plugin {
    /// Only a restart brings back a socket that something has removed.
    async fn is_live(&self) -> Result<(), String> {
        for socket in &self.sockets {
            let connected = UnixStream::connect(socket).await;
            connected.map_err(|error| format!("{}: {error}", socket.display()))?;
        }
        Ok(())
    }

    async fn is_ready(&self) -> Result<(), String> {
        self.registered.borrow().clone()
    }

    async fn measure(&self, registry: &mut Registry) {
        self.metrics.measure(registry);
    }
}

pub async fn serve(args: &Args, plugin: Plugin, client: Client) -> anyhow::Result<()> {
    let sampler = plugin.metrics.sampler.clone();
    let own = crate::checks::routes(args, plugin.registered.clone())
        .route(NodeUsage::PATH, get(async move || Json(sampler.usage())));
    let routes = aliquot_telemetry::routes(Arc::new(plugin), own, client);
    let listener = aliquot_telemetry::listen(args.http_port).await;
    let listener = listener.with_context(|| format!("cannot listen on port {}", args.http_port))?;
    Ok(aliquot_telemetry::serve(listener, routes).await?)
}

//! What the plugin serves over HTTP: its probes, its metrics, and the usage that the CLI shows.

mod checks;
mod metrics;
mod probes;
mod runtime;

use std::sync::Arc;

use aliquot_api::NodeUsage;
use aliquot_telemetry::Subject;
use anyhow::Context;
use axum::Json;
use axum::routing::get;
use kube::Client;
use prometheus_client::registry::Registry;

pub use self::metrics::Metrics;
pub use self::probes::Probes;
use crate::args::Args;

pub struct Plugin {
    pub probes: Probes,
    pub metrics: Metrics,
}

impl Subject for Plugin {
    async fn is_live(&self) -> Result<(), String> {
        self.probes.check_live().await
    }

    async fn is_ready(&self) -> Result<(), String> {
        self.probes.check_ready().await
    }

    async fn measure(&self, registry: &mut Registry) {
        self.metrics.measure(registry);
    }
}

pub async fn serve(args: &Args, plugin: Plugin, client: Client) -> anyhow::Result<()> {
    let sampler = plugin.metrics.sampler.clone();
    let own = checks::routes(args, plugin.probes.clone())
        .route(NodeUsage::PATH, get(async move || Json(sampler.usage())));
    let routes = aliquot_telemetry::routes(Arc::new(plugin), own, client);
    let listener = aliquot_telemetry::listen(args.http_port).await;
    let listener = listener.with_context(|| format!("cannot listen on port {}", args.http_port))?;
    Ok(aliquot_telemetry::serve(listener, routes).await?)
}

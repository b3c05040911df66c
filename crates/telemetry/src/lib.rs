//! The probes and the metrics endpoint that both programs serve.
//!
//! A probe reflects the program's real work: it is live while its main loop turns, and ready while
//! it could do its job. Anyone may call a probe. Every other path is behind the [`Guard`].
#![forbid(unsafe_code)]

mod guard;
mod limiter;
mod passes;
mod review;
mod server;

use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use kube::Client;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

pub use self::guard::{Denial, Guard};
pub use self::server::{listen, serve};

/// This path serves the same as `/metrics`. It is for a token that is sent to every node, since the
/// right to get `/metrics` would also open the API server's metrics.
const OWN_METRICS: &str = "/metrics/aliquot";

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// A program's probes and metrics. A probe's error is the reason, which the kubelet puts in an event.
pub trait Subject: Send + Sync + 'static {
    fn is_live(&self) -> impl Future<Output = Result<(), String>> + Send;

    fn is_ready(&self) -> impl Future<Output = Result<(), String>> + Send;

    /// Registers every metric as it is now. A series ends with the thing that it describes.
    fn measure(&self, registry: &mut Registry) -> impl Future<Output = ()> + Send;
}

/// `/livez` and `/readyz`, and behind the guard, the metrics and the program's `own` routes.
pub fn routes<S: Subject>(subject: Arc<S>, own: Router, client: Client) -> Router {
    let verdict = |result: Result<(), String>| match result {
        Ok(()) => (StatusCode::OK, "ok".to_owned()),
        Err(reason) => (StatusCode::SERVICE_UNAVAILABLE, reason),
    };
    let (live, ready) = (subject.clone(), subject.clone());
    let metrics = move || async move {
        let mut registry = Registry::with_prefix("aliquot");
        subject.measure(&mut registry).await;
        let mut text = String::new();
        encode(&mut text, &registry).expect("a string takes any text");
        ([(CONTENT_TYPE, OPEN_METRICS)], text)
    };
    let guarded = own
        .route("/metrics", get(metrics.clone()))
        .route(OWN_METRICS, get(metrics));
    Guard::new(client)
        .protect(guarded)
        .route(
            "/livez",
            get(move || async move { verdict(live.is_live().await) }),
        )
        .route(
            "/readyz",
            get(move || async move { verdict(ready.is_ready().await) }),
        )
}

/// A histogram of seconds, from 1 ms to over four minutes.
pub fn durations() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 2.0, 19))
}

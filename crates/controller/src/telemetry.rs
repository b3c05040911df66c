//! The controller's probes and metrics. The main loop reports here, so a scrape never waits for it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use aliquot_telemetry::Subject;
use anyhow::Context;
use axum::Router;
use kube::Client;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use strum::VariantArray;

use crate::model::Reason;

/// Many times the longest decision, which is the first on a large cluster.
const STUCK_AFTER: Duration = Duration::from_secs(60);

/// What the engine reports at each tick.
#[derive(Debug, Default)]
pub struct Stats {
    pub has_listed: bool,
    pub waiting: WaitingPods,
    /// How long each pod took that has got its GPUs since the last tick.
    pub allocations: Vec<Duration>,
}

/// The pods that have been told why they wait.
#[derive(Clone, Debug, Default)]
pub struct WaitingPods {
    /// How many claims, by the reason in their pods' condition.
    pub claims: BTreeMap<Reason, i64>,
    /// When the pod that has waited longest was created, in seconds since the epoch.
    pub oldest: Option<i64>,
}

pub struct Telemetry {
    /// `None` on a standby.
    last: Mutex<Option<(Instant, Stats)>>,
    awaits_webhook: AtomicBool,
    has_led: AtomicBool,
    allocation_duration: Histogram,
}

impl Telemetry {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            last: Mutex::default(),
            awaits_webhook: AtomicBool::new(false),
            has_led: AtomicBool::new(false),
            allocation_duration: aliquot_telemetry::durations(),
        })
    }

    /// Runs until it fails.
    pub async fn serve(self: Arc<Self>, port: u16, client: Client) -> anyhow::Result<()> {
        let listener = aliquot_telemetry::listen(port).await;
        let listener = listener.with_context(|| format!("cannot listen on port {port}"))?;
        let routes = aliquot_telemetry::routes(self, Router::new(), client);
        Ok(aliquot_telemetry::serve(listener, routes).await?)
    }

    pub fn record(&self, stats: Stats, now: Instant) {
        for took in &stats.allocations {
            self.allocation_duration.observe(took.as_secs_f64());
        }
        *self.last() = Some((now, stats));
    }

    /// Notes that this replica has lost the Lease.
    pub fn stand_by(&self) {
        *self.last() = None;
        self.has_led.store(true, Ordering::Relaxed);
    }

    pub fn set_awaiting_webhook(&self, awaits: bool) {
        self.awaits_webhook.store(awaits, Ordering::Relaxed);
    }

    fn last(&self) -> MutexGuard<'_, Option<(Instant, Stats)>> {
        self.last.lock().expect("nothing panics under this lock")
    }
}

impl Subject for Telemetry {
    async fn is_live(&self) -> Result<(), String> {
        match self.last().as_ref().map(|(at, _)| at.elapsed()) {
            Some(idle) if idle > STUCK_AFTER => {
                Err(format!("the main loop has not turned for {idle:.0?}"))
            }
            _ => Ok(()),
        }
    }

    /// A standby is ready, or a rollout would wait for it for ever.
    async fn is_ready(&self) -> Result<(), String> {
        if self.awaits_webhook.load(Ordering::Relaxed) {
            return Err("the webhook is starting".into());
        }
        match &*self.last() {
            // A replica that turned unready for its next term would take the webhook away.
            _ if self.has_led.load(Ordering::Relaxed) => Ok(()),
            Some((_, stats)) if !stats.has_listed => Err("still reading the cluster".into()),
            _ => Ok(()),
        }
    }

    async fn measure(&self, registry: &mut Registry) {
        let last = self.last();
        let leads = ConstGauge::new(i64::from(last.is_some()));
        registry.register("leader", "Whether this replica allocates", leads);
        registry.register(
            "allocation_duration_seconds",
            "From a pod's arrival to the allocation of its claims",
            self.allocation_duration.clone(),
        );
        // Until it has read the cluster, it does not know who waits.
        let Some((_, Stats { waiting: pods, .. })) = last.as_ref().filter(|(_, it)| it.has_listed)
        else {
            return;
        };

        let waiting = Family::<[(&str, String); 1], Gauge>::default();
        for reason in Reason::VARIANTS {
            let claims = pods.claims.get(reason).copied().unwrap_or(0);
            let labels = [("reason", reason.to_string())];
            waiting.get_or_create(&labels).set(claims);
        }
        registry.register("claims_waiting", "Claims that wait for GPUs", waiting);
        let now = k8s_openapi::jiff::Timestamp::now().as_second();
        registry.register(
            "oldest_wait_seconds",
            "The age of the oldest pod that waits for GPUs",
            ConstGauge::new(pods.oldest.map_or(0, |created| (now - created).max(0))),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_standby_is_ready_and_a_leader_once_it_has_read_the_cluster() {
        let telemetry = Telemetry::new();
        assert!(telemetry.is_ready().await.is_ok());
        for has_listed in [false, true] {
            let stats = Stats {
                has_listed,
                ..Stats::default()
            };
            telemetry.record(stats, Instant::now());
            assert_eq!(telemetry.is_ready().await.is_ok(), has_listed);
            let (mut registry, mut text) = (Registry::default(), String::new());
            telemetry.measure(&mut registry).await;
            prometheus_client::encoding::text::encode(&mut text, &registry).unwrap();
            assert_eq!(text.contains("oldest_wait_seconds"), has_listed);
        }
    }

    #[tokio::test]
    async fn a_leader_whose_loop_has_stopped_is_not_live() {
        let telemetry = Telemetry::new();
        telemetry.record(Stats::default(), Instant::now());
        assert!(telemetry.is_live().await.is_ok());
        telemetry.record(Stats::default(), Instant::now() - STUCK_AFTER * 2);
        assert!(telemetry.is_live().await.is_err());
    }

    #[tokio::test]
    async fn a_replica_that_has_lost_the_lease_stays_live_and_ready() {
        let telemetry = Telemetry::new();
        telemetry.record(Stats::default(), Instant::now() - STUCK_AFTER * 2);
        telemetry.stand_by();
        assert!(telemetry.is_live().await.is_ok());
        telemetry.record(Stats::default(), Instant::now());
        assert!(telemetry.is_ready().await.is_ok());
    }
}

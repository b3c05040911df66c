//! The metrics that are counted as things happen. Gauges are read at each scrape instead.

use std::time::Duration;

use aliquot_api::{GpuUuid, Grant, GrantedRequest};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

pub type Labels = Vec<(&'static str, String)>;

#[derive(Clone)]
pub struct Counters {
    pub prepare_failures: Counter,
    pub mps_restarts: Counter,
    pub memory_reclaims: Counter,
    prepares: Family<Labels, Histogram>,
    xids: Family<Labels, Counter>,
}

impl Default for Counters {
    fn default() -> Self {
        Self {
            prepare_failures: Counter::default(),
            mps_restarts: Counter::default(),
            memory_reclaims: Counter::default(),
            prepares: Family::new_with_constructor(aliquot_telemetry::durations),
            xids: Family::default(),
        }
    }
}

impl Counters {
    pub fn prepared(&self, grant: &Grant, took: Duration) {
        let labels = vec![("strategy", mode(grant.requests.first()).into())];
        self.prepares
            .get_or_create(&labels)
            .observe(took.as_secs_f64());
    }

    pub fn xid(&self, gpu: &GpuUuid, xid: u64) {
        let labels = vec![("uuid", gpu.to_string()), ("xid", xid.to_string())];
        self.xids.get_or_create(&labels).inc();
    }

    pub fn register(&self, registry: &mut Registry) {
        let help = "How long claims took to prepare";
        registry.register("prepare_duration_seconds", help, self.prepares.clone());
        let help = "Prepares that failed";
        registry.register("prepare_failures", help, self.prepare_failures.clone());
        let help = "MPS daemons that failed under running pods";
        registry.register("mps_restarts", help, self.mps_restarts.clone());
        let help = "Processes that were ended for the GPU memory that they had borrowed";
        registry.register("memory_reclaims", help, self.memory_reclaims.clone());
        let help = "XIDs that the driver reported, harmless ones too";
        registry.register("gpu_xids", help, self.xids.clone());
    }
}

pub fn mode(request: Option<&GrantedRequest>) -> &'static str {
    request.map_or("Idle", |request| request.mode().strategy().name())
}

//! The plugin's metrics. Gauges are read from the node's state at each scrape.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;

use aliquot_api::{Bytes, Gpu, Inventory, NodeUsage, Percent, ShareUsage};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::sync::watch;

use crate::checkpoint::{Checkpoint, CheckpointStore};
use crate::counters::{Counters, Labels, mode};
use crate::monitor::Sampler;

type Series = Family<Labels, Gauge<f64, AtomicU64>>;

pub struct Metrics {
    pub node: String,
    pub inventory: watch::Receiver<Inventory>,
    pub store: CheckpointStore,
    pub sampler: Sampler,
    pub counters: Counters,
}

/// Each gauge's help, and its series.
#[derive(Default)]
struct Gauges(BTreeMap<&'static str, (&'static str, Series)>);

impl Gauges {
    /// A value that is not known has no series.
    fn set(
        &mut self,
        name: &'static str,
        help: &'static str,
        labels: &Labels,
        value: impl Into<Option<f64>>,
    ) {
        if let Some(value) = value.into() {
            let (_, family) = self.0.entry(name).or_insert((help, Family::default()));
            family.get_or_create(labels).set(value);
        }
    }
}

impl Metrics {
    pub fn measure(&self, registry: &mut Registry) {
        let registry = registry.sub_registry_with_label(("node".into(), self.node.clone().into()));
        self.counters.register(registry);

        let (inventory, usage) = (self.inventory.borrow().clone(), self.sampler.usage());
        let mut gauges = Gauges::default();
        // The first scan finds either a driver or a problem.
        let has_looked = inventory.driver.is_some() || inventory.problem.is_some();
        gauges.set(
            "driver_present",
            "Whether NVIDIA's driver answers",
            &vec![],
            has_looked.then(|| f64::from(inventory.driver.is_some())),
        );
        self.store.read(|checkpoint| {
            for gpu in &inventory.gpus {
                measure_gpu(&mut gauges, gpu, checkpoint, &usage);
            }
        });
        for share in &usage.shares {
            measure_share(&mut gauges, share);
        }
        for (name, (help, family)) in gauges.0 {
            registry.register(name, help, family);
        }
    }
}

fn measure_gpu(gauges: &mut Gauges, gpu: &Gpu, checkpoint: &Checkpoint, usage: &NodeUsage) {
    let requests = (checkpoint.requests()).filter(|r| !r.admin && r.gpus.contains_key(&gpu.uuid));
    let requests: Vec<_> = requests.collect();
    let bookings = requests.iter().map(|request| &request.gpus[&gpu.uuid]);
    let memory = bookings.clone().map(|booking| booking.memory).sum();
    let compute = bookings
        .filter_map(|booking| booking.compute.map(Percent::get))
        .sum();
    let used = usage.gpus.get(&gpu.uuid);

    let mut labels = vec![
        ("gpu", gpu.index.to_string()),
        ("uuid", gpu.uuid.to_string()),
        ("model", gpu.product_name.clone()),
    ];
    let mut set = |name, help, value: Option<f64>| gauges.set(name, help, &labels, value);
    let help = "Whether the GPU is healthy";
    set("gpu_healthy", help, Some(gpu.unhealthy.is_none().into()));
    let help = "Whether a process that belongs to no claim runs on the GPU";
    let is_used = used.map(|_| gpu.used_from_outside.into());
    set("gpu_used_from_outside", help, is_used);
    let help = "The memory that claims can book";
    let bookable = bytes(gpu.bookable_memory);
    set("gpu_memory_bookable_bytes", help, Some(bookable));
    let help = "The memory that prepared claims hold";
    set("gpu_memory_booked_bytes", help, Some(bytes(memory)));
    let help = "The memory in use";
    let memory = used.map(|used| used.memory_bytes as f64);
    set("gpu_memory_used_bytes", help, memory);
    let help = "The memory that claims use above what they were granted";
    let shares = usage.shares.iter().filter(|share| share.gpu == gpu.uuid);
    let borrowed = shares.filter_map(|share| share.borrowed_memory_bytes);
    let borrowed = borrowed.fold(0, u64::saturating_add) as f64;
    set("gpu_memory_borrowed_bytes", help, used.map(|_| borrowed));
    let help = "The compute that prepared claims hold";
    set("gpu_compute_booked_ratio", help, Some(ratio(compute)));
    let help = "The part of the time in which kernels ran";
    let compute = used.and_then(|used| used.compute_percent);
    set("gpu_compute_used_ratio", help, compute.map(ratio));
    labels.push(("mode", mode(requests.first().copied()).into()));
    gauges.set("gpu_mode", "How the GPU is shared", &labels, 1.0);
}

fn measure_share(gauges: &mut Gauges, share: &ShareUsage) {
    let (claim, granted, used) = (&share.claim, share.granted, share.used);
    let of_claim = [
        ("namespace", claim.namespace.clone()),
        ("claim", claim.name.clone()),
    ];
    let own = [
        ("request", share.request.clone()),
        ("pod", share.pods.first().cloned().unwrap_or_default()),
        ("uuid", share.gpu.to_string()),
    ];
    let labels = [&of_claim[..], &own].concat();
    let mut set = |name, help, value: Option<f64>| gauges.set(name, help, &labels, value);
    let help = "The memory that the request holds of the GPU";
    let memory = granted.memory_bytes as f64;
    set("claim_memory_granted_bytes", help, Some(memory));
    let help = "The memory that its processes use";
    let memory = used.map(|used| used.memory_bytes as f64);
    set("claim_memory_used_bytes", help, memory);
    let help = "The part of that which is above what it was granted";
    let borrowed = share.borrowed_memory_bytes.map(|bytes| bytes as f64);
    set("claim_memory_borrowed_bytes", help, borrowed);
    let help = "The most memory that its processes have used";
    let peak = share.peak_memory_bytes.map(|bytes| bytes as f64);
    set("claim_memory_peak_bytes", help, peak);
    let help = "For how long it has done no work";
    let idle = share.idle_seconds.map(|seconds| seconds as f64);
    set("claim_idle_seconds", help, idle);
    let help = "The idle time after which its pods give way to one that waits";
    let timeout = share.idle_timeout_seconds.map(f64::from);
    set("claim_idle_timeout_seconds", help, timeout);
    let help = "The compute that the request holds of the GPU";
    let compute = granted.compute_percent;
    set("claim_compute_granted_ratio", help, compute.map(ratio));
    let help = "The compute that its processes use";
    let compute = used.and_then(|used| used.compute_percent);
    set("claim_compute_used_ratio", help, compute.map(ratio));
    for pod in &share.pods {
        let own = [("pod", pod.clone()), ("UUID", share.gpu.to_string())];
        let help = "A pod and its GPU, whose UUID is labelled as in DCGM's metrics";
        gauges.set("gpu_pod_info", help, &[&of_claim[..], &own].concat(), 1.0);
    }
}

fn bytes(size: Bytes) -> f64 {
    (size.as_mib() << 20) as f64
}

fn ratio(percent: u32) -> f64 {
    f64::from(percent) / 100.0
}

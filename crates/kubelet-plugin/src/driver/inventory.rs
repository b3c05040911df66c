//! The node's inventory, put together from the driver's last scan and what has been noticed since.

use std::collections::BTreeMap;
use std::time::Duration;

use aliquot_api::{Bytes, Gpu, GpuUuid, Inventory, MigMode, Reservations};
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::{info, warn};

/// How long a new plugin waits for the driver before it says that the driver hangs. Until then the
/// ledger keeps what the last plugin wrote, so that a restart withdraws no GPU.
const FIRST_SCAN_TIMEOUT: Duration = Duration::from_secs(20);

const OPENING: &str = "the plugin is still opening the NVIDIA driver";

#[derive(Clone)]
pub struct InventoryCache {
    parts: watch::Sender<Parts>,
    inventory: watch::Sender<Inventory>,
}

/// The processes on one GPU that no claim accounts for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outsiders {
    /// The PID of one that has a CUDA context. A process without one only draws graphics.
    pub computing: Option<u32>,
    /// The PID of the one that uses the most memory.
    pub largest: Option<u32>,
    pub memory: Bytes,
}

impl Outsiders {
    /// The PID of a process that keeps `gpu` from taking claims, if there is one.
    pub fn blocking_pid(&self, gpu: &Gpu) -> Option<u32> {
        match gpu.reserved_memory {
            Some(reserved) => self.largest.filter(|_| self.memory > reserved),
            None => self.computing,
        }
    }
}

/// The changes that one GPU refuses.
#[derive(Clone, Debug, Default)]
pub struct Refusal {
    pub mig: Option<MigRefusal>,
    /// Why its time slice cannot be set.
    pub interval: Option<String>,
}

/// A GPU's refusal of a MIG change.
#[derive(Clone, Debug)]
pub struct MigRefusal {
    pub why: String,
    /// Whether the GPU is left in MIG mode.
    pub is_enabled: bool,
}

/// The sources of the inventory. One that is `None` has not reported yet.
#[derive(Default)]
struct Parts {
    scan: Option<Inventory>,
    /// Whether the next scan is long overdue.
    is_stale: bool,
    faults: BTreeMap<GpuUuid, String>,
    outsiders: Option<BTreeMap<GpuUuid, Outsiders>>,
    reservations: Option<Reservations>,
    refusals: BTreeMap<GpuUuid, Refusal>,
}

impl Default for InventoryCache {
    fn default() -> Self {
        let parts = Parts::default();
        Self {
            inventory: watch::Sender::new(parts.merged()),
            parts: watch::Sender::new(parts),
        }
    }
}

impl InventoryCache {
    pub fn inventory(&self) -> watch::Receiver<Inventory> {
        self.inventory.subscribe()
    }

    /// The inventory as it was last scanned, without what has been noticed since.
    pub fn last_scan(&self) -> Inventory {
        self.parts.borrow().scan.clone().unwrap_or_default()
    }

    pub fn set_scan(&self, scan: Inventory) {
        self.change(|parts| {
            let last = parts.scan.take().unwrap_or_default();
            match &scan.problem {
                _ if (&scan.problem, &scan.driver) == (&last.problem, &last.driver) => {}
                Some(problem) => warn!(problem, "the node is not fully usable"),
                None => info!(gpus = scan.gpus.len(), "found the NVIDIA driver"),
            }
            (parts.scan, parts.is_stale) = (Some(scan), false);
        });
    }

    /// Makes every GPU count as unhealthy until the next scan.
    pub fn mark_stale(&self) {
        warn!("a call to the NVIDIA driver hangs");
        self.change(|parts| parts.is_stale = true);
    }

    pub fn set_faults(&self, faults: BTreeMap<GpuUuid, String>) {
        self.change(|parts| parts.faults = faults);
    }

    /// The processes without a claim that were on the GPU when it was last sampled.
    pub fn outsiders(&self, gpu: &GpuUuid) -> Outsiders {
        self.parts.borrow().outsiders_on(gpu)
    }

    pub fn set_outsiders(&self, outsiders: BTreeMap<GpuUuid, Outsiders>) {
        self.change(|parts| parts.outsiders = Some(outsiders));
    }

    /// `None` means that the annotation is invalid, and keeps the last valid reservations.
    pub fn set_reservations(&self, new: Option<Reservations>) {
        self.change(|Parts { reservations, .. }| {
            *reservations = Some(new.or(reservations.take()).unwrap_or_default());
        });
    }

    pub fn set_refusals(&self, refusals: BTreeMap<GpuUuid, Refusal>) {
        self.change(|parts| parts.refusals = refusals);
    }

    pub async fn until_scanned(&self) {
        self.until(|parts| parts.scan.is_some()).await;
    }

    /// Returns once the inventory has the GPUs and what runs on them, or says that the driver hangs.
    pub async fn until_driver_is_known(&self) {
        let known = self.until(|parts| parts.outsiders.is_some() || parts.is_stale);
        if timeout(FIRST_SCAN_TIMEOUT, known).await.is_err() && self.parts.borrow().scan.is_none() {
            self.mark_stale();
        }
    }

    /// Returns once every source has reported that could withdraw a GPU or some of its memory.
    pub async fn until_complete(&self) {
        self.until_driver_is_known().await;
        self.until(|parts| parts.reservations.is_some()).await;
    }

    async fn until(&self, holds: impl FnMut(&Parts) -> bool) {
        let mut parts = self.parts.subscribe();
        parts.wait_for(holds).await.expect("the sender is borrowed");
    }

    fn change(&self, change: impl FnOnce(&mut Parts)) {
        self.parts.send_modify(|parts| {
            change(parts);
            let merged = parts.merged();
            self.inventory
                .send_if_modified(|last| std::mem::replace(last, merged) != *last);
        });
    }
}

pub fn without_driver(problem: String) -> Inventory {
    Inventory {
        problem: Some(problem),
        ..Inventory::default()
    }
}

impl Parts {
    fn merged(&self) -> Inventory {
        let mut merged = (self.scan.clone()).unwrap_or_else(|| without_driver(OPENING.into()));
        if self.is_stale && merged.gpus.is_empty() {
            merged.problem = Some(Inventory::HANGS.into());
        }
        for gpu in &mut merged.gpus {
            self.add_health(gpu);
            self.add_outsiders(gpu);
            self.add_refusals(gpu);
        }
        merged
    }

    fn outsiders_on(&self, gpu: &GpuUuid) -> Outsiders {
        let outsiders = self.outsiders.as_ref().and_then(|all| all.get(gpu));
        outsiders.copied().unwrap_or_default()
    }

    fn add_health(&self, gpu: &mut Gpu) {
        let fault = self.faults.get(&gpu.uuid).cloned();
        let hang = self.is_stale.then(|| Inventory::HANGS.into());
        gpu.unhealthy = fault.or(gpu.unhealthy.take()).or(hang);
    }

    fn add_outsiders(&self, gpu: &mut Gpu) {
        if let Some(reservations) = &self.reservations {
            reservations.apply(gpu);
        }
        let outsiders = self.outsiders_on(&gpu.uuid);
        gpu.used_from_outside = outsiders.blocking_pid(gpu).is_some();
        if outsiders.computing.is_some() && !gpu.used_from_outside {
            let why =
                "a process that has no claim holds a CUDA context, and MPS needs the only one";
            gpu.no_mps.get_or_insert(why.into());
        }
    }

    fn add_refusals(&self, gpu: &mut Gpu) {
        let refusal = self.refusals.get(&gpu.uuid).cloned().unwrap_or_default();
        gpu.no_interval = refusal.interval;
        let Some(mig) = &mut gpu.mig else { return };
        if let Some(refusal) = refusal.mig {
            mig.refuse(refusal.why, refusal.is_enabled);
        }
        if gpu.reserved_memory.is_some() && mig.mode == MigMode::OnDemand {
            let why = "memory is reserved on it, which MIG mode would take away";
            mig.refuse(why.into(), false);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn scan() -> Inventory {
        let gpu = json!({"uuid": "GPU-0", "index": 0, "productName": "", "brand": "",
            "architecture": "", "cudaComputeCapability": "9.0", "pciBusId": "",
            "memory": "25Gi", "bookableMemory": "24Gi", "mig": {"mode": "OnDemand"}});
        serde_json::from_value(json!({"gpus": [gpu]})).unwrap()
    }

    fn gpu_with(reserved: &str, computing: Option<u32>, gib: u64) -> Gpu {
        let cache = InventoryCache::default();
        cache.set_scan(scan());
        cache.set_reservations(reserved.parse().ok());
        // An invalid annotation leaves the reservation in place.
        cache.set_reservations(None);
        let outsiders = Outsiders {
            computing,
            largest: Some(7),
            memory: Bytes::gib(gib),
        };
        cache.set_outsiders([(GpuUuid::new("GPU-0"), outsiders)].into());
        cache.inventory().borrow().gpus[0].clone()
    }

    #[test]
    fn outsiders_close_a_gpu_if_they_compute_or_with_a_reservation_if_they_outgrow_it() {
        let closes =
            |reserved, computing, gib| gpu_with(reserved, computing, gib).used_from_outside;
        assert!(closes("", Some(7), 0) && !closes("", None, 3));
        assert!(!closes("2Gi", Some(7), 2));
        assert!(closes("2Gi", Some(7), 3) && closes("2Gi", None, 3));
    }

    #[test]
    fn reserved_memory_is_offered_in_no_way() {
        let gpu = gpu_with("2Gi", None, 1);
        assert_eq!(gpu.bookable_memory, Bytes::gib(22));
        assert_eq!((gpu.mig.unwrap().mode, gpu.no_mps), (MigMode::Off, None));
        assert!(gpu_with("2Gi", Some(7), 1).no_mps.is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn the_first_inventory_waits_for_what_runs_and_for_the_reservations() {
        let steps: [fn(&InventoryCache); 2] = [
            |cache| cache.set_outsiders(BTreeMap::new()),
            |cache| cache.set_reservations(None),
        ];
        for (first, second) in [(0, 1), (1, 0)] {
            let cache = InventoryCache::default();
            let is_complete = async || {
                timeout(FIRST_SCAN_TIMEOUT / 2, cache.until_complete())
                    .await
                    .is_ok()
            };
            cache.set_scan(scan());
            steps[first](&cache);
            assert!(!is_complete().await);
            steps[second](&cache);
            assert!(is_complete().await);
        }
    }
}

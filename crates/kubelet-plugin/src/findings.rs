//! The node's inventory, put together from the driver's last survey and what has been noticed since.

use std::collections::{BTreeMap, BTreeSet};

use aliquot_api::{GpuUuid, Inventory};
use tokio::sync::watch;
use tracing::{info, warn};

#[derive(Clone, Default)]
pub struct Findings {
    parts: watch::Sender<Parts>,
    inventory: watch::Sender<Inventory>,
}

#[derive(Default)]
struct Parts {
    survey: Inventory,
    /// The next survey is long overdue.
    is_stale: bool,
    faults: BTreeMap<GpuUuid, String>,
    used_from_outside: BTreeSet<GpuUuid>,
}

impl Findings {
    pub fn inventory(&self) -> watch::Receiver<Inventory> {
        self.inventory.subscribe()
    }

    pub fn surveyed(&self, survey: Inventory) {
        self.change(|parts| {
            let last = &parts.survey;
            match &survey.problem {
                _ if (&survey.problem, &survey.driver) == (&last.problem, &last.driver) => {}
                Some(problem) => warn!(problem, "the node is not fully usable"),
                None => info!(gpus = survey.gpus.len(), "found the NVIDIA driver"),
            }
            (parts.survey, parts.is_stale) = (survey, false);
        });
    }

    /// Until the next survey, no GPU counts as healthy.
    pub fn overdue(&self) {
        self.change(|parts| parts.is_stale = true);
    }

    pub fn set_faults(&self, faults: BTreeMap<GpuUuid, String>) {
        self.change(|parts| parts.faults = faults);
    }

    pub fn set_used_from_outside(&self, gpus: BTreeSet<GpuUuid>) {
        self.change(|parts| parts.used_from_outside = gpus);
    }

    fn change(&self, change: impl FnOnce(&mut Parts)) {
        self.parts.send_modify(|parts| {
            change(parts);
            let mut whole = parts.survey.clone();
            for gpu in &mut whole.gpus {
                gpu.unhealthy = parts
                    .faults
                    .get(&gpu.uuid)
                    .cloned()
                    .or(gpu.unhealthy.take());
                if parts.is_stale {
                    gpu.unhealthy
                        .get_or_insert_with(|| "a call to the driver hangs".into());
                }
                gpu.used_from_outside = parts.used_from_outside.contains(&gpu.uuid);
            }
            self.inventory
                .send_if_modified(|last| std::mem::replace(last, whole) != *last);
        });
    }
}

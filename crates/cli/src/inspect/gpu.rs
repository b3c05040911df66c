//! One GPU in the report: its card, and the sum of what is booked on it.

use std::collections::BTreeMap;

use aliquot_api::{GpuUuid, MigMode, MigPlacement};
use serde::Serialize;

use super::taints::GpuTaint;
use crate::share::{ModeLabel, Share, bytes};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Gpu {
    pub index: u32,
    /// Its name in an allocation, and in a DeviceTaintRule.
    pub device: String,
    pub uuid: GpuUuid,
    pub model: String,
    /// `None` while it is idle.
    pub mode: Option<ModeLabel>,
    pub unhealthy: Option<String>,
    pub cordoned: bool,
    /// It takes only the requests that tolerate all of these.
    pub taints: Vec<GpuTaint>,
    /// The whole node takes no new claims. The cause is in the node's notes or the report's outage.
    pub node_closed: bool,
    pub used_from_outside: bool,
    pub mps_failure: Option<String>,
    pub requests: usize,
    pub bookable_memory_bytes: u64,
    pub booked_memory_bytes: u64,
    /// All that its claims may allocate, if their memory pages.
    pub managed_memory_bytes: u64,
    /// `None` unless one of its shares may borrow, and its node has answered.
    pub borrowed_memory_bytes: Option<u64>,
    pub booked_compute_percent: u32,
    pub mig_instances: Vec<Instance>,
}

#[derive(Serialize)]
pub struct Instance {
    #[serde(flatten)]
    pub placement: MigPlacement,
    pub state: InstanceState,
}

#[derive(Clone, Copy, Serialize)]
pub enum InstanceState {
    Held,
    Free,
    Unusable,
}

impl Gpu {
    pub fn new(
        gpu: &aliquot_api::Gpu,
        shares: &[Share],
        cordoned: bool,
        taints: Vec<GpuTaint>,
        node_closed: bool,
    ) -> Self {
        let mut instances = BTreeMap::new();
        let mut note = |placement: &MigPlacement, state| {
            instances.insert(
                placement.start,
                Instance {
                    placement: placement.clone(),
                    state,
                },
            );
        };
        if let Some(mig) = &gpu.mig {
            mig.instances
                .iter()
                .for_each(|at| note(at, InstanceState::Free));
            mig.unusable_instances
                .iter()
                .for_each(|at| note(at, InstanceState::Unusable));
        }
        shares
            .iter()
            .flat_map(|share| &share.mig)
            .for_each(|at| note(at, InstanceState::Held));

        let stays_in_mig = gpu.mig.as_ref().is_some_and(|mig| mig.mode == MigMode::On);
        let bookable = bytes(gpu.bookable_memory);
        let booked: u64 = shares.iter().map(|share| share.memory_bytes).sum();
        Self {
            index: gpu.index,
            device: gpu.device_name(),
            uuid: gpu.uuid.clone(),
            model: gpu.product_name.clone(),
            mode: shares
                .first()
                .map(|share| share.mode)
                .or(stays_in_mig.then_some(ModeLabel::Mig)),
            unhealthy: gpu.unhealthy.clone(),
            cordoned,
            taints,
            node_closed,
            used_from_outside: gpu.used_from_outside,
            mps_failure: gpu.mps_failure.clone(),
            requests: shares.len(),
            bookable_memory_bytes: bookable,
            booked_memory_bytes: booked,
            managed_memory_bytes: shares
                .iter()
                .filter_map(|share| share.managed_memory_bytes)
                .sum(),
            borrowed_memory_bytes: None,
            booked_compute_percent: shares
                .iter()
                .filter_map(|share| share.compute_percent)
                .sum(),
            mig_instances: instances.into_values().collect(),
        }
    }

    pub fn is_closed(&self) -> bool {
        self.unhealthy.is_some()
            || self.cordoned
            || !self.taints.is_empty()
            || self.node_closed
            || self.used_from_outside
            || (self.mps_failure.is_some() && self.mig_instances.is_empty())
    }
}

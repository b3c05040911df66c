//! Whether anything has run lately. Both sources here cover all of the time between two calls, so a
//! burst is not missed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant, UNIX_EPOCH};

use aliquot_api::{GpuUuid, MigPlacement};
use nvml_wrapper::enum_wrappers::device::Sampling;
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::enums::gpm::GpmMetricId;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::gpm::gpm_metrics_get;
use nvml_wrapper::{Device, GpmSample};
use nvml_wrapper_sys::bindings::nvmlGpmSample_t;

/// NVML refreshes an instance's counters every 100 ms, and compares only readings that are further apart.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Work {
    pub is_busy: bool,
    /// The processes that the driver credits with some of the work. It gives each sample to just
    /// one, and an MPS client's to its server.
    pub pids: BTreeSet<u32>,
    /// How far back the driver's record reaches.
    pub seen_for: Duration,
}

/// The last reading of the performance counters (GPM) at each GPU's starting slices.
#[derive(Debug, Default)]
pub(super) struct Counters(Mutex<BTreeMap<(GpuUuid, u8), Reading>>);

/// This holds the sample's handle, because a `GpmSample` would borrow the library that owns it.
#[derive(Debug)]
struct Reading {
    taken: Instant,
    sample: nvmlGpmSample_t,
}

// SAFETY: a sample is a buffer that belongs to no thread, and only its owner uses it.
unsafe impl Send for Reading {}

/// What the driver's buffers of samples say of the last `period`.
pub(super) fn of_gpu(device: &Device<'_>, period: Duration) -> Result<Work, NvmlError> {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default();
    let since = u64::try_from(now.saturating_sub(period).as_micros()).unwrap_or(0);
    let mut samples = device.samples(Sampling::GpuUtilization, None)?;
    samples.retain(|it| it.timestamp > 0);
    let oldest = samples.iter().map(|it| it.timestamp).min();
    let processes = match device.process_utilization_stats(since) {
        Err(NvmlError::NotFound) => Vec::new(),
        other => other?,
    };
    // Only these count the video engines.
    let busy = (processes.iter()).filter(|it| it.sm_util | it.enc_util | it.dec_util != 0);
    let pids = BTreeSet::from_iter(busy.map(|it| it.pid));
    let mut recent = samples.iter().filter(|it| it.timestamp > since);
    Ok(Work {
        is_busy: !pids.is_empty() || recent.any(|it| it.value != SampleValue::U32(0)),
        pids,
        seen_for: now.saturating_sub(Duration::from_micros(oldest.ok_or(NvmlError::NotFound)?)),
    })
}

impl Counters {
    /// What has run on an instance since the last call for its place. `id` is the instance's.
    pub fn of_instance(
        &self,
        device: &Device<'_>,
        (gpu, at): (&GpuUuid, &MigPlacement),
        id: u32,
    ) -> Result<Work, NvmlError> {
        let (place, library) = ((gpu.clone(), at.start), device.nvml());
        let readings = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if (readings().get(&place)).is_some_and(|it| it.taken.elapsed() < SHORTEST_INTERVAL) {
            return Ok(Work::default());
        }
        let (new, taken) = (device.gpm_mig_sample(id)?, Instant::now());
        let old = readings().remove(&place);
        let work = old.map_or(Ok(Work::default()), |old| {
            let seen_for = taken - old.taken;
            let asked = [GpmMetricId::GraphicsUtil];
            let mut metrics = gpm_metrics_get(library, &old.into_sample(library), &new, &asked)?;
            Ok(Work {
                // A value that is not a number counts as work.
                is_busy: metrics.remove(0)?.value != 0.0,
                pids: BTreeSet::new(),
                seen_for,
            })
        });
        let sample = new.into_handle();
        let raced = readings().insert(place, Reading { taken, sample });
        drop(raced.map(|it| it.into_sample(library)));
        work
    }

    /// Frees the readings, which `library` has made.
    pub fn clear(&mut self, library: &nvml_wrapper::Nvml) {
        let readings = self.0.get_mut().unwrap_or_else(PoisonError::into_inner);
        for reading in std::mem::take(readings).into_values() {
            drop(reading.into_sample(library));
        }
    }
}

impl Reading {
    fn into_sample(self, library: &nvml_wrapper::Nvml) -> GpmSample<'_> {
        // SAFETY: the one library that these counters belong to made the handle, and `self` owned it.
        unsafe { GpmSample::from_handle(library, self.sample) }
    }
}

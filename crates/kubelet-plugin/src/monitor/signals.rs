//! Asks the driver and the shims for signs of each share's work.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aliquot_api::GpuUuid;
use aliquot_gpu::Work;
use aliquot_shim::{ShareUse, Shim};

use super::share::{Share, ShareId};
use crate::checkpoint::Checkpoint;
use crate::driver::Driver;
use crate::system::calls::blocking;

/// Each period reaches this far into the one before, in case the driver stores a sample late.
const OVERLAP: Duration = Duration::from_millis(250);

/// A share is missing from a map whose source cannot tell.
#[derive(Default)]
pub struct Signals {
    pub work: BTreeMap<ShareId, Work>,
    pub shims: BTreeMap<ShareId, ShareUse>,
}

/// `period` says how far back from now to look on each GPU.
pub async fn read(
    driver: &Driver,
    shim: &Arc<Shim>,
    checkpoint: &Checkpoint,
    period: impl Fn(&GpuUuid) -> Duration + Send + 'static,
) -> Signals {
    let (nvml, shim, checkpoint) = (driver.nvml().ok(), shim.clone(), checkpoint.clone());
    let began = Instant::now();
    blocking(move || {
        let (mut signals, mut of_gpus) = (Signals::default(), BTreeMap::new());
        for share in Share::all(&checkpoint) {
            let (gpu, claim) = (share.gpu, share.claim.uid.as_str());
            let work = nvml.as_ref().and_then(|nvml| match &share.booking.mig {
                // A profiler may want these counters, so they are read only for a claim that needs them.
                Some(_) if share.request.idle_timeout_seconds.is_none() => None,
                Some(at) => nvml.instance_work(gpu, at).ok(),
                None => {
                    let ask = || nvml.work(gpu, period(gpu) + began.elapsed() + OVERLAP).ok();
                    of_gpus.entry(gpu).or_insert_with(ask).clone()
                }
            });
            signals.work.extend(work.map(|work| (share.id(), work)));
            let said = shim.share_use(claim, share.index, gpu.as_str());
            signals.shims.extend(said.map(|said| (share.id(), said)));
        }
        signals
    })
    .await
}

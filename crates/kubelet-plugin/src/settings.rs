//! Reads, changes and restores the GPUs' own settings: modes, the time slice and MIG instances.

use std::collections::BTreeMap;

use aliquot_api::{GpuUuid, Interval};
use aliquot_gpu::{ComputeMode, Nvml, Programs};

use crate::checkpoint::Found;
use crate::driver::Driver;
use crate::error::{Error, chain};
use crate::need::Need;

/// The settings that `need` would change, as they are now.
pub async fn observe(driver: &Driver, need: &Need) -> Result<BTreeMap<GpuUuid, Found>, Error> {
    let mut interval = None;
    if let Some((gpu, _)) = time_slice(need) {
        let found = programs(driver).await?.time_slice(gpu).await;
        interval = Some(found.map_err(interval_refused(gpu))?.unwrap_or_default());
    }
    let need = need.clone();
    let found = driver.call(move |_, nvml| {
        let on = |gpu: &GpuUuid| {
            let mut found = Found {
                interval,
                ..Found::default()
            };
            if let Need::Instance { at, .. } = &need {
                found.no_instance = !nvml.instances(gpu)?.contains(at);
                return Ok((gpu.clone(), found));
            }
            found.mig_mode = nvml.mig_mode(gpu)?.filter(|mode| *mode != need.is_mig());
            if compute_mode(&need).is_some() {
                found.compute_mode = Some(nvml.compute_mode(gpu)?);
            }
            Ok((gpu.clone(), found))
        };
        need.gpus().into_iter().map(on).collect()
    });
    found.await
}

pub async fn apply(driver: &Driver, need: &Need) -> Result<(), Error> {
    for gpu in need.gpus() {
        let own = need.clone();
        change_mig(driver, gpu, move |nvml, gpu| match &own {
            Need::Instance { at, .. } => nvml.create_instance(gpu, at),
            _ => nvml.set_mig_mode(gpu, own.is_mig()),
        })
        .await?;
        set_compute_mode(driver, gpu, compute_mode(need)).await?;
    }
    match time_slice(need) {
        Some((gpu, interval)) => set_time_slice(driver, gpu, interval).await,
        None => Ok(()),
    }
}

/// Puts one of `need`'s GPUs back as it was `found`, in the reverse order.
pub async fn restore(
    driver: &Driver,
    need: &Need,
    gpu: &GpuUuid,
    found: Found,
) -> Result<(), Error> {
    if let Some(interval) = found.interval {
        set_time_slice(driver, gpu, interval).await?;
    }
    set_compute_mode(driver, gpu, found.compute_mode).await?;
    let need = need.clone();
    change_mig(driver, gpu, move |nvml, gpu| {
        match (&need, found.mig_mode) {
            (Need::Instance { at, .. }, _) if found.no_instance => nvml.destroy_instance(gpu, at),
            // Ours are gone by now, so an admin has made instances since, which need the mode.
            (_, Some(false)) if !nvml.instances(gpu)?.is_empty() => Ok(()),
            (_, Some(mode)) => nvml.set_mig_mode(gpu, mode),
            (_, None) => Ok(()),
        }
    })
    .await
}

/// Tells a GPU that refuses from one that is not there.
async fn change_mig(
    driver: &Driver,
    gpu: &GpuUuid,
    change: impl FnOnce(&Nvml, &GpuUuid) -> Result<(), aliquot_gpu::Error> + Send + 'static,
) -> Result<(), Error> {
    let own = gpu.clone();
    match driver.call(move |_, nvml| change(nvml, &own)).await {
        Err(Error::Gpu(error)) if error.is_refusal() => Err(Error::MigRefused {
            gpu: gpu.clone(),
            why: chain(&error),
            is_busy: error.is_busy(),
        }),
        other => other,
    }
}

fn compute_mode(need: &Need) -> Option<ComputeMode> {
    match need {
        Need::TimeSlicing { .. } => Some(ComputeMode::Default),
        Need::Mps(_) => Some(ComputeMode::ExclusiveProcess),
        Need::MigMode { .. } | Need::Instance { .. } => None,
    }
}

fn time_slice(need: &Need) -> Option<(&GpuUuid, Interval)> {
    match need {
        Need::TimeSlicing { gpu, interval } if *interval != Interval::Default => {
            Some((gpu, *interval))
        }
        _ => None,
    }
}

async fn set_compute_mode(
    driver: &Driver,
    gpu: &GpuUuid,
    mode: Option<ComputeMode>,
) -> Result<(), Error> {
    let Some(mode) = mode else { return Ok(()) };
    let gpu = gpu.clone();
    (driver.call(move |_, nvml| nvml.set_compute_mode(&gpu, mode))).await
}

/// Reads first, so that undoing a change that the GPU refused does not fail in the same way.
async fn set_time_slice(driver: &Driver, gpu: &GpuUuid, interval: Interval) -> Result<(), Error> {
    let programs = programs(driver).await?;
    let set = async {
        if programs.time_slice(gpu).await? != Some(interval) {
            programs.set_time_slice(gpu, interval).await?;
        }
        Ok(())
    };
    set.await.map_err(interval_refused(gpu))
}

/// Some cards have no adjustable time slice, and some nodes no `nvidia-smi`.
fn interval_refused(gpu: &GpuUuid) -> impl FnOnce(aliquot_gpu::Error) -> Error {
    move |error| Error::IntervalRefused {
        gpu: gpu.clone(),
        why: chain(&error),
    }
}

async fn programs(driver: &Driver) -> Result<Programs, Error> {
    driver
        .call(|driver, _| Programs::new(driver.installation()?))
        .await
}

//! Reads, changes and restores the GPUs' own settings: modes, the time slice and MIG instances.

use std::collections::BTreeMap;

use aliquot_api::{GpuUuid, Interval};
use aliquot_gpu::{ComputeMode, Nvml, Programs};

use crate::checkpoint::{OriginalSettings, SetupSpec};
use crate::driver::Driver;
use crate::error::{Error, chain};

/// The settings that `spec` would change, as they are now.
pub async fn observe(
    driver: &Driver,
    spec: &SetupSpec,
) -> Result<BTreeMap<GpuUuid, OriginalSettings>, Error> {
    let mut interval = None;
    if let Some((gpu, _)) = time_slice(spec) {
        let original = programs(driver).await?.time_slice(gpu).await;
        interval = Some(original.map_err(interval_refused(gpu))?.unwrap_or_default());
    }
    let spec = spec.clone();
    let original = driver.call(move |_, nvml| {
        let on = |gpu: &GpuUuid| {
            let mut original = OriginalSettings {
                interval,
                ..OriginalSettings::default()
            };
            if let SetupSpec::Instance { at, .. } = &spec {
                original.no_instance = !nvml.instances(gpu)?.contains(at);
                return Ok((gpu.clone(), original));
            }
            original.mig_mode = nvml.mig_mode(gpu)?.filter(|mode| *mode != spec.is_mig());
            if compute_mode(&spec).is_some() {
                original.compute_mode = Some(nvml.compute_mode(gpu)?);
            }
            Ok((gpu.clone(), original))
        };
        spec.gpus().into_iter().map(on).collect()
    });
    original.await
}

pub async fn apply(driver: &Driver, spec: &SetupSpec) -> Result<(), Error> {
    for gpu in spec.gpus() {
        let own = spec.clone();
        change_mig(driver, gpu, move |nvml, gpu| match &own {
            SetupSpec::Instance { at, .. } => nvml.create_instance(gpu, at),
            _ => nvml.set_mig_mode(gpu, own.is_mig()),
        })
        .await?;
        set_compute_mode(driver, gpu, compute_mode(spec)).await?;
    }
    match time_slice(spec) {
        Some((gpu, interval)) => set_time_slice(driver, gpu, interval).await,
        None => Ok(()),
    }
}

/// Gives one of `spec`'s GPUs its `original` settings back, in the reverse order of `apply`.
pub async fn restore(
    driver: &Driver,
    spec: &SetupSpec,
    gpu: &GpuUuid,
    original: OriginalSettings,
) -> Result<(), Error> {
    if let Some(interval) = original.interval {
        set_time_slice(driver, gpu, interval).await?;
    }
    set_compute_mode(driver, gpu, original.compute_mode).await?;
    let spec = spec.clone();
    change_mig(driver, gpu, move |nvml, gpu| {
        match (&spec, original.mig_mode) {
            (SetupSpec::Instance { at, .. }, _) if original.no_instance => {
                nvml.destroy_instance(gpu, at)
            }
            // The plugin's instances are gone by now, so these are an admin's, and need MIG mode.
            (_, Some(false)) if !nvml.instances(gpu)?.is_empty() => Ok(()),
            (_, Some(mode)) => nvml.set_mig_mode(gpu, mode),
            (_, None) => Ok(()),
        }
    })
    .await
}

/// Makes a MIG change, and reports a GPU's refusal apart from errors such as a missing GPU.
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

fn compute_mode(spec: &SetupSpec) -> Option<ComputeMode> {
    match spec {
        SetupSpec::TimeSlicing { .. } => Some(ComputeMode::Default),
        SetupSpec::Mps(_) => Some(ComputeMode::ExclusiveProcess),
        SetupSpec::MigMode { .. } | SetupSpec::Instance { .. } => None,
    }
}

fn time_slice(spec: &SetupSpec) -> Option<(&GpuUuid, Interval)> {
    match spec {
        SetupSpec::TimeSlicing { gpu, interval } if *interval != Interval::Default => {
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

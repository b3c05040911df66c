//! Changing a GPU's MIG mode, and making and destroying its instances.
//!
//! Instances are named by where they lie, since their IDs and handles are reused. Each change looks
//! first, so it can run twice or finish what a crash left half done.

use std::{mem, ptr};

use aliquot_api::{GpuUuid, Mig, MigMode, MigPlacement, MigProfile};
use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::GpuVirtualizationMode;
use nvml_wrapper::error::{NvmlError, nvml_try};
use nvml_wrapper_sys::bindings::nvmlComputeInstanceInfo_t;

use super::instances::{compute_instances, compute_profiles, create, find, instances, shapes};
use super::{Nvml, call, cannot};
use crate::Error;

/// This is Hopper. On older GPUs, a change of MIG mode takes effect only after a reset.
const FIRST_COMPUTE_CAPABILITY_WITHOUT_RESET: i32 = 9;

/// The numbers by which the driver knows an instance that CUDA can use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct InstanceIds {
    pub gpu_instance: u32,
    pub compute_instance: u32,
}

impl Nvml {
    /// `None` on a GPU without MIG, or one that cannot say.
    pub fn mig_mode(&self, gpu: &GpuUuid) -> Result<Option<bool>, Error> {
        let mode = self.device(gpu)?.mig_mode().ok();
        Ok(mode.map(|mode| mode.current != 0))
    }

    /// Never resets the GPU, leaves no change pending for its next reset, and destroys no instance.
    pub fn set_mig_mode(&self, gpu: &GpuUuid, enabled: bool) -> Result<(), Error> {
        if self.mig_mode(gpu)?.unwrap_or(false) == enabled {
            return Ok(());
        }
        let device = self.device(gpu)?;
        let switch = || {
            if needs_reset(&device) {
                return Err(NvmlError::ResetRequired);
            }
            if !instances(&device)?.is_empty() {
                return Err(NvmlError::InUse);
            }
            let activated = device.set_mig_mode(enabled).and_then(nvml_try);
            if activated.is_err() {
                // An error here is dropped, because the first failure is the one to report.
                let _ = device.set_mig_mode(!enabled);
            }
            activated
        };
        let state = if enabled { "on" } else { "off" };
        self.instances
            .hold(gpu, switch)
            .map_err(cannot(format!("turn MIG mode {state} for {gpu}")))
    }

    /// Where the GPU's instances lie, whoever made them.
    pub fn instances(&self, gpu: &GpuUuid) -> Result<Vec<MigPlacement>, Error> {
        let device = self.device(gpu)?;
        let all = self.instances.hold(gpu, || instances(&device));
        let all = all.map_err(cannot(format!("list the MIG instances of {gpu}")))?;
        Ok(all.into_iter().map(|instance| instance.placement).collect())
    }

    /// Makes a GPU instance, and one compute instance that fills it.
    pub fn create_instance(&self, gpu: &GpuUuid, at: &MigPlacement) -> Result<(), Error> {
        self.at(gpu, at, "create", |device| {
            let instance = match find(device, at)? {
                Some(instance) => instance,
                None => create(device, at)?,
            };
            if !compute_instances(device, &instance)?.is_empty() {
                return Ok(());
            }
            let profiles = compute_profiles(device, &instance)?.into_iter();
            let filling = profiles
                .filter(|profile| profile.sliceCount == instance.slices)
                .max_by_key(|profile| profile.multiprocessorCount);
            let (id, mut made) = (filling.ok_or(NvmlError::NotSupported)?.id, ptr::null_mut());
            // SAFETY: the handle is live, and `made` outlives the call.
            unsafe {
                call!(
                    device,
                    nvmlGpuInstanceCreateComputeInstance(instance.handle, id, &mut made)
                )
            }
        })
    }

    /// Fails while a process uses the instance.
    pub fn destroy_instance(&self, gpu: &GpuUuid, at: &MigPlacement) -> Result<(), Error> {
        self.at(gpu, at, "destroy", |device| {
            let Some(instance) = find(device, at)? else {
                return Ok(());
            };
            for handle in compute_instances(device, &instance)? {
                // SAFETY: NVML has just returned the handle, which is not used again.
                unsafe { call!(device, nvmlComputeInstanceDestroy(handle)) }?;
            }
            // SAFETY: this handle too has just come from NVML, and is not used again.
            unsafe { call!(device, nvmlGpuInstanceDestroy(instance.handle)) }
        })
    }

    /// The `MIG-` UUID by which CUDA knows the instance.
    pub fn instance_uuid(&self, gpu: &GpuUuid, at: &MigPlacement) -> Result<GpuUuid, Error> {
        self.at(gpu, at, "find the UUID of", |device| {
            let wanted = find(device, at)?.ok_or(NvmlError::NotFound)?.id;
            let indexes = 0..device.mig_device_count()?;
            for child in indexes.filter_map(|index| device.mig_device_by_index(index).ok()) {
                let mut id = 0;
                // SAFETY: `child` owns a live handle, and `id` outlives the call.
                unsafe { call!(device, nvmlDeviceGetGpuInstanceId(child.handle(), &mut id)) }?;
                if id == wanted {
                    return child.uuid().map(GpuUuid::new);
                }
            }
            Err(NvmlError::NotFound)
        })
    }

    pub(crate) fn instance_ids(
        &self,
        gpu: &GpuUuid,
        at: &MigPlacement,
    ) -> Result<InstanceIds, Error> {
        self.at(gpu, at, "find", |device| {
            let instance = find(device, at)?.ok_or(NvmlError::NotFound)?;
            let [handle] = compute_instances(device, &instance)?[..] else {
                return Err(NvmlError::NotFound);
            };
            // SAFETY: the struct is plain data, and NVML has just returned the handle.
            let info = unsafe {
                let mut info: nvmlComputeInstanceInfo_t = mem::zeroed();
                call!(device, nvmlComputeInstanceGetInfo_v2(handle, &mut info))?;
                info
            };
            Ok(InstanceIds {
                gpu_instance: instance.id,
                compute_instance: info.id,
            })
        })
    }

    fn at<T>(
        &self,
        gpu: &GpuUuid,
        at: &MigPlacement,
        verb: &str,
        act: impl FnOnce(&Device<'_>) -> Result<T, NvmlError>,
    ) -> Result<T, Error> {
        let device = self.device(gpu)?;
        self.instances
            .hold(gpu, || act(&device))
            .map_err(cannot(format!("{verb} MIG instance {at} of {gpu}")))
    }
}

impl Error {
    /// Whether the driver and the GPU were present, but declined to do what was asked.
    pub fn is_refusal(&self) -> bool {
        use NvmlError::{DriverNotLoaded, GpuLost, Uninitialized};
        matches!(self, Self::Nvml { source, .. } if !matches!(source, DriverNotLoaded | GpuLost | Uninitialized))
    }
}

/// The GPU's profiles, and its state with every instance listed, whoever made it.
pub(super) fn describe(device: &Device<'_>) -> Option<(Mig, Vec<MigProfile>)> {
    let is_enabled = device.mig_mode().ok()?.current != 0;
    let mut mig = Mig::default();
    let profiles = list(device, &mut mig).unwrap_or_else(|error| {
        mig.refuse(
            format!("NVML cannot list its MIG profiles and instances: {error}"),
            is_enabled,
        );
        Vec::new()
    });
    if matches!(
        device.virtualization_mode(),
        Ok(GpuVirtualizationMode::Vgpu)
    ) {
        mig.refuse(Mig::VGPU.into(), is_enabled);
    }
    // MIG is refused here, or the GPU would be offered with the profiles of another of its model.
    if is_enabled && profiles.is_empty() {
        mig.refuse("NVML gives none of its MIG profiles".into(), is_enabled);
    }
    if needs_reset(device) || profiles.is_empty() {
        mig.mode = if is_enabled {
            MigMode::On
        } else {
            MigMode::Off
        };
    }
    Some((mig, profiles))
}

/// Adds the instances to `mig`, and returns the profiles.
fn list(device: &Device<'_>, mig: &mut Mig) -> Result<Vec<MigProfile>, NvmlError> {
    for instance in instances(device)? {
        match compute_instances(device, &instance)?[..] {
            [_] => mig.instances.push(instance.placement),
            _ => mig.unusable_instances.push(instance.placement),
        }
    }
    Ok(shapes(device)?
        .into_iter()
        .map(|shape| shape.profile)
        .collect())
}

fn needs_reset(device: &Device<'_>) -> bool {
    let capability = device.cuda_compute_capability();
    !capability.is_ok_and(|known| known.major >= FIRST_COMPUTE_CAPABILITY_WITHOUT_RESET)
}

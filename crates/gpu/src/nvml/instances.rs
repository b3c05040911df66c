//! MIG's profiles and instances through NVML's C calls, most of which `nvml-wrapper` lacks.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_uint};
use std::sync::{Arc, Mutex, PoisonError};
use std::{mem, ptr};

use aliquot_api::{Bytes, GpuUuid, MigPlacement, MigProfile, Percent};
use nvml_wrapper::Device;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper_sys::bindings::{
    NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED as SHARED_ENGINES,
    NVML_COMPUTE_INSTANCE_PROFILE_COUNT, NVML_GPU_INSTANCE_PROFILE_COUNT, nvmlComputeInstance_t,
    nvmlComputeInstanceProfileInfo_t, nvmlGpuInstance_t, nvmlGpuInstanceInfo_t,
    nvmlGpuInstancePlacement_t, nvmlGpuInstanceProfileInfo_v2_t,
};

use super::{call, struct_version};

/// This is more than the number of profiles, placements or instances that any GPU has.
const MOST: usize = 64;

/// A profile, with what NVML needs to make one.
pub(super) struct Shape {
    id: c_uint,
    slices: c_uint,
    pub profile: MigProfile,
}

/// A GPU instance. Its handles are valid until it is destroyed.
pub(super) struct Instance {
    pub handle: nvmlGpuInstance_t,
    pub id: u32,
    pub slices: c_uint,
    pub placement: MigPlacement,
}

/// A lock for each GPU, under which no other thread destroys what a handle points to.
#[derive(Debug, Default)]
pub(super) struct Locks(Mutex<BTreeMap<GpuUuid, Arc<Mutex<()>>>>);

impl Locks {
    pub fn hold<T>(&self, gpu: &GpuUuid, act: impl FnOnce() -> T) -> T {
        let mut locks = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let lock = locks.entry(gpu.clone()).or_default().clone();
        drop(locks);
        let _held = lock.lock();
        act()
    }
}

pub(super) fn find(device: &Device<'_>, at: &MigPlacement) -> Result<Option<Instance>, NvmlError> {
    Ok(instances(device)?
        .into_iter()
        .find(|instance| instance.placement == *at))
}

pub(super) fn create(device: &Device<'_>, at: &MigPlacement) -> Result<Instance, NvmlError> {
    let shape = shapes(device)?
        .into_iter()
        .find(|shape| shape.profile.name == at.profile);
    let shape = shape.ok_or(NvmlError::NotSupported)?;
    let placement = nvmlGpuInstancePlacement_t {
        start: at.start.into(),
        size: at.size.into(),
    };
    let mut handle = ptr::null_mut();
    // SAFETY: `device` owns a live handle, and both pointers outlive the call.
    unsafe {
        call!(
            device,
            nvmlDeviceCreateGpuInstanceWithPlacement(
                device.handle(),
                shape.id,
                &placement,
                &mut handle
            )
        )
    }?;
    inspect(device, &shape, handle)
}

pub(super) fn shapes(device: &Device<'_>) -> Result<Vec<Shape>, NvmlError> {
    // SAFETY: the struct is plain data, and says which version it is.
    let infos = by_index(NVML_GPU_INSTANCE_PROFILE_COUNT, |index| unsafe {
        let mut info: nvmlGpuInstanceProfileInfo_v2_t = mem::zeroed();
        info.version = struct_version::<nvmlGpuInstanceProfileInfo_v2_t>(2);
        call!(
            device,
            nvmlDeviceGetGpuInstanceProfileInfoV(device.handle(), index, &mut info)
        )?;
        Ok(info)
    })?;
    let all_slices = infos.iter().map(|info| info.sliceCount).max().unwrap_or(1);
    let shape = |info: nvmlGpuInstanceProfileInfo_v2_t| {
        // SAFETY: `list` passes a buffer and its length.
        let placements: Vec<nvmlGpuInstancePlacement_t> = unsafe {
            list(|buffer, count| {
                call!(
                    device,
                    nvmlDeviceGetGpuInstancePossiblePlacements_v2(
                        device.handle(),
                        info.id,
                        buffer,
                        count
                    )
                )
            })
        }?;
        let name = info.name.map(|byte| byte.to_ne_bytes()[0]);
        let name = CStr::from_bytes_until_nul(&name)
            .unwrap_or_default()
            .to_str()?;
        let compute = Percent::new(narrow(100 * info.sliceCount / all_slices.max(1))?);
        let profile = MigProfile {
            name: name.trim_start_matches("MIG ").into(),
            memory: Bytes::mib(info.memorySizeMB),
            compute: compute.ok_or(NvmlError::Unknown)?,
            size: narrow(placements.first().map_or(0, |placement| placement.size))?,
            starts: placements
                .iter()
                .map(|p| narrow(p.start))
                .collect::<Result<_, _>>()?,
            most: narrow(info.instanceCount)?,
        };
        Ok(Shape {
            id: info.id,
            slices: info.sliceCount,
            profile,
        })
    };
    without_gaps(infos.into_iter().map(shape))
}

pub(super) fn instances(device: &Device<'_>) -> Result<Vec<Instance>, NvmlError> {
    let mut all = Vec::new();
    if device.mig_mode()?.current == 0 {
        return Ok(all);
    }
    for shape in shapes(device)? {
        // SAFETY: `list` passes a buffer and its length.
        let handles = unsafe {
            list(|buffer, count| {
                call!(
                    device,
                    nvmlDeviceGetGpuInstances(device.handle(), shape.id, buffer, count)
                )
            })
        }?;
        for handle in handles {
            all.push(inspect(device, &shape, handle)?);
        }
    }
    all.sort_by_key(|instance| instance.placement.start);
    Ok(all)
}

fn inspect(
    device: &Device<'_>,
    shape: &Shape,
    handle: nvmlGpuInstance_t,
) -> Result<Instance, NvmlError> {
    // SAFETY: the struct is plain data, and NVML has just returned the handle.
    let info = unsafe {
        let mut info: nvmlGpuInstanceInfo_t = mem::zeroed();
        call!(device, nvmlGpuInstanceGetInfo(handle, &mut info))?;
        info
    };
    let placement = MigPlacement {
        profile: shape.profile.name.clone(),
        start: narrow(info.placement.start)?,
        size: narrow(info.placement.size)?,
    };
    Ok(Instance {
        handle,
        id: info.id,
        slices: shape.slices,
        placement,
    })
}

pub(super) fn compute_profiles(
    device: &Device<'_>,
    instance: &Instance,
) -> Result<Vec<nvmlComputeInstanceProfileInfo_t>, NvmlError> {
    // SAFETY: the struct is plain data, and the handle is live.
    by_index(NVML_COMPUTE_INSTANCE_PROFILE_COUNT, |index| unsafe {
        let mut info = mem::zeroed();
        call!(
            device,
            nvmlGpuInstanceGetComputeInstanceProfileInfo(
                instance.handle,
                index,
                SHARED_ENGINES,
                &mut info
            )
        )?;
        Ok(info)
    })
}

pub(super) fn compute_instances(
    device: &Device<'_>,
    instance: &Instance,
) -> Result<Vec<nvmlComputeInstance_t>, NvmlError> {
    let mut all = Vec::new();
    for profile in compute_profiles(device, instance)? {
        // SAFETY: the handle is live, and `list` passes a buffer and its length.
        all.extend(unsafe {
            list(|buffer, count| {
                call!(
                    device,
                    nvmlGpuInstanceGetComputeInstances(instance.handle, profile.id, buffer, count)
                )
            })
        }?);
    }
    Ok(all)
}

/// Walks a table of profiles to its end. A newer driver may have more than the `known` number.
fn by_index<T>(
    known: c_uint,
    get: impl Fn(c_uint) -> Result<T, NvmlError>,
) -> Result<Vec<T>, NvmlError> {
    let entries = (0..).take(MOST).map(|index| (index, get(index)));
    let entries = entries.take_while(|(index, entry)| {
        *index < known || !matches!(entry, Err(NvmlError::InvalidArg))
    });
    without_gaps(entries.map(|(_, entry)| entry))
}

/// NVML has two ways to say that a GPU lacks a profile.
fn without_gaps<T>(
    entries: impl Iterator<Item = Result<T, NvmlError>>,
) -> Result<Vec<T>, NvmlError> {
    use NvmlError::{InvalidArg, NotSupported};
    entries
        .filter(|entry| !matches!(entry, Err(InvalidArg | NotSupported)))
        .collect()
}

/// What `fill` puts in a buffer.
///
/// # Safety
/// All zeroes must be a valid `T`.
unsafe fn list<T: Copy>(
    fill: impl FnOnce(*mut T, &mut c_uint) -> Result<(), NvmlError>,
) -> Result<Vec<T>, NvmlError> {
    // SAFETY: the caller promises that all zeroes are a valid `T`.
    let mut items = vec![unsafe { mem::zeroed() }; MOST];
    let mut count = narrow(MOST)?;
    fill(items.as_mut_ptr(), &mut count)?;
    items.truncate(count as usize);
    Ok(items)
}

fn narrow<T>(number: impl TryInto<T>) -> Result<T, NvmlError> {
    number.try_into().or(Err(NvmlError::Unknown))
}

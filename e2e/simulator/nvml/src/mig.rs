//! MIG's mode, profiles and device handles. As on a real H100, profiles can be read in either mode.

use std::ffi::c_uint;

use nvidia_sim_protocol::{Gpu, MigChange, Profile, Refusal, Request};
use nvml_wrapper_sys::bindings::{
    self as sys, nvmlDevice_t as Device, nvmlGpuInstancePlacement_t as Placement,
    nvmlGpuInstanceProfileInfo_v2_t as ProfileInfo,
};

use crate::error::{Error, Status, status};
use crate::handle::Handle;
use crate::session::{with, with_gpu};
use crate::{Out, c_array, check_version, narrow, put, put_all};

const MOST_DEVICES: c_uint = 7;

pub fn with_mig(gpu: Gpu) -> Result<Gpu, Error> {
    (gpu.model.supports_mig().then_some(gpu)).ok_or(Error::NotSupported)
}

pub fn profile(gpu: &Gpu, id: c_uint) -> Result<Profile, Error> {
    gpu.model.profile_with_id(id).ok_or(Error::InvalidArgument)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMigMode(
    device: Device,
    current: Out<c_uint>,
    pending: Out<c_uint>,
) -> Status {
    with_gpu(device, |gpu| {
        let mig = with_mig(gpu)?.mig;
        put(current, mig.enabled.into()).and(put(pending, mig.pending.into()))
    })
}

/// Succeeds even when the mode is left pending, which only `activation` tells.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceSetMigMode(
    device: Device,
    mode: c_uint,
    activation: Out<Status>,
) -> Status {
    with(|session| {
        let gpu = session.gpu(device)?.index;
        if mode > sys::NVML_DEVICE_MIG_ENABLE || activation.is_none() {
            return Err(Error::InvalidArgument);
        }
        let change = MigChange::SetMode(mode == sys::NVML_DEVICE_MIG_ENABLE);
        let obstacle: Option<Refusal> = session.call_slowly(&Request::ChangeMig { gpu, change })?;
        put(
            activation,
            obstacle.map_or(0, |why| status(Err(why.into()))),
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGpuInstanceProfileInfoV(
    device: Device,
    index: c_uint,
    info: Option<&mut ProfileInfo>,
) -> Status {
    with_gpu(device, |gpu| {
        let model = with_mig(gpu)?.model;
        let info = info.filter(|_| index < sys::NVML_GPU_INSTANCE_PROFILE_COUNT);
        let info = info.ok_or(Error::InvalidArgument)?;
        check_version::<ProfileInfo>(info.version, 2)?;
        let profile = model
            .profiles()
            .find(|profile| profile.shape.index == index);
        let profile = profile.ok_or(Error::NotSupported)?;
        let slices = profile.shape.slices;
        *info = ProfileInfo {
            // The real library clears it too, so a struct cannot be used twice as it is.
            version: 0,
            id: profile.shape.id,
            isP2pSupported: 0,
            sliceCount: slices,
            instanceCount: profile.shape.most,
            multiprocessorCount: profile.multiprocessors,
            copyEngineCount: slices,
            decoderCount: slices,
            encoderCount: 0,
            jpegCount: slices,
            ofaCount: profile.has_media_engines().into(),
            memorySizeMB: profile.memory_mib,
            name: c_array(&format!("MIG {}", profile.name)),
        };
        Ok(())
    })
}

/// With no buffer it gives only the count.
#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetGpuInstancePossiblePlacements_v2(
    device: Device,
    id: c_uint,
    placements: *mut Placement,
    count: Out<c_uint>,
) -> Status {
    with_gpu(device, |gpu| {
        let shape = profile(&with_mig(gpu)?, id)?.shape;
        if placements.is_null() {
            return put(count, narrow(shape.starts.len())?);
        }
        let all = shape.starts.iter().map(|&start| Placement {
            start,
            size: shape.size,
        });
        // SAFETY: the caller's buffer has room for all of the profile's placements.
        unsafe { put_all(placements, count, all.collect()) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMaxMigDeviceCount(device: Device, out: Out<c_uint>) -> Status {
    with_gpu(device, |gpu| {
        put(out, if gpu.mig.enabled { MOST_DEVICES } else { 0 })
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMigDeviceHandleByIndex(
    device: Device,
    index: c_uint,
    out: Out<Device>,
) -> Status {
    with_gpu(device, |gpu| {
        let found = with_mig(gpu)?.mig_devices().nth(index as usize);
        let instance = found
            .and_then(|found| found.target.instance)
            .ok_or(Error::NotFound)?;
        put(out, Handle::of(device).with_instance(instance).raw())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetDeviceHandleFromMigDeviceHandle(
    device: Device,
    out: Out<Device>,
) -> Status {
    with(|session| {
        session.device(device)?;
        let handle = Handle::of(device);
        handle.instance()?;
        put(out, Handle::gpu(handle.position).raw())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGpuInstanceId(device: Device, out: Out<c_uint>) -> Status {
    with(|session| {
        session.device(device)?;
        put(out, Handle::of(device).instance()?.gi)
    })
}

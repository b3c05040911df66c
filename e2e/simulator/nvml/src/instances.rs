//! Making, listing and destroying GPU instances and compute instances, all of which need privilege.

use std::ffi::c_uint;

use nvidia_sim_protocol::{COMPUTE_PROFILES, Gpu, GpuInstance, InstanceId, MigChange, Request};
use nvml_wrapper_sys::bindings::{
    self as sys, nvmlComputeInstance_t as Ci, nvmlDevice_t as Device, nvmlGpuInstance_t as Gi,
    nvmlGpuInstancePlacement_t as Placement,
};
use serde::de::DeserializeOwned;

use crate::error::{Error, Status};
use crate::handle::Handle;
use crate::mig::{profile, with_mig};
use crate::session::{Session, answer, exporter, require_admin, with, with_gpu};
use crate::{Out, narrow, put, put_all};

impl Session {
    fn change_mig<T: DeserializeOwned>(&self, gpu: &Gpu, change: MigChange) -> Result<T, Error> {
        self.call_slowly(&Request::ChangeMig {
            gpu: gpu.index,
            change,
        })
    }
}

/// For a handle of either kind, passes the GPU instance and its GPU.
fn with_instance<F: FnOnce(&Session, &Gpu, &GpuInstance) -> Result<(), Error>>(
    handle: Handle,
    call: F,
) -> Status {
    answer(exporter::<F>(), |session| {
        require_admin()?;
        let gpu = session.parent(handle)?;
        let instance = handle.gi.and_then(|id| gpu.mig.instance(id));
        call(session, &gpu, instance.ok_or(Error::InvalidArgument)?)
    })
}

/// The slices of a compute instance profile that fits in `instance`.
fn compute_slices(gpu: &Gpu, instance: &GpuInstance, profile: c_uint) -> Result<u32, Error> {
    if profile >= sys::NVML_COMPUTE_INSTANCE_PROFILE_COUNT {
        return Err(Error::InvalidArgument);
    }
    let most = gpu.model.profile_of(instance).shape.slices;
    let slices = COMPUTE_PROFILES.get(profile as usize).copied();
    slices
        .filter(|&slices| slices <= most)
        .ok_or(Error::NotSupported)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceCreateGpuInstanceWithPlacement(
    device: Device,
    profile: c_uint,
    placement: Option<&Placement>,
    out: Out<Gi>,
) -> Status {
    with(|session| {
        let (&Placement { start, size }, out) = placement.zip(out).ok_or(Error::InvalidArgument)?;
        let change = MigChange::CreateGpuInstance {
            profile,
            start,
            size,
        };
        let id = session.change_mig(&session.gpu(device)?, change)?;
        put(Some(out), Handle::of(device).with_gi(id).raw())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetGpuInstances(
    device: Device,
    id: c_uint,
    instances: *mut Gi,
    count: Out<c_uint>,
) -> Status {
    with_gpu(device, |gpu| {
        let gpu = with_mig(gpu)?;
        require_admin()?;
        let name = profile(&gpu, id)?.name;
        let alike = gpu.mig.instances.iter().filter(|gi| gi.profile == name);
        let handles = alike.map(|gi| Handle::of(device).with_gi(gi.id).raw());
        // SAFETY: the caller's buffer has room for the profile's `instanceCount`.
        unsafe { put_all(instances, count, handles.collect()) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlGpuInstanceGetInfo(gi: Gi, out: Out<sys::nvmlGpuInstanceInfo_t>) -> Status {
    with_instance(Handle::of(gi), |_, gpu, instance| {
        let shape = gpu.model.profile_of(instance).shape;
        let info = sys::nvmlGpuInstanceInfo_t {
            device: Handle::gpu(Handle::of(gi).position).raw(),
            id: instance.id,
            profileId: shape.id,
            placement: Placement {
                start: instance.start,
                size: shape.size,
            },
        };
        put(out, info)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlGpuInstanceDestroy(gi: Gi) -> Status {
    with_instance(Handle::of(gi), |session, gpu, instance| {
        session.change_mig(gpu, MigChange::DestroyGpuInstance(instance.id))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlGpuInstanceGetComputeInstanceProfileInfo(
    gi: Gi,
    index: c_uint,
    engines: c_uint,
    out: Out<sys::nvmlComputeInstanceProfileInfo_t>,
) -> Status {
    with_instance(Handle::of(gi), |_, gpu, instance| {
        if engines >= sys::NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_COUNT {
            return Err(Error::InvalidArgument);
        }
        let slices = compute_slices(gpu, instance, index)?;
        let parent = gpu.model.profile_of(instance);
        let info = sys::nvmlComputeInstanceProfileInfo_t {
            id: index,
            sliceCount: slices,
            instanceCount: parent.shape.slices / slices,
            multiprocessorCount: parent.multiprocessors_of(slices),
            sharedCopyEngineCount: parent.shape.slices,
            sharedDecoderCount: parent.shape.slices,
            sharedEncoderCount: 0,
            sharedJpegCount: parent.shape.slices,
            sharedOfaCount: parent.has_media_engines().into(),
        };
        put(out, info)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlGpuInstanceCreateComputeInstance(
    parent: Gi,
    profile: c_uint,
    out: Out<Ci>,
) -> Status {
    with_instance(Handle::of(parent), |session, gpu, instance| {
        let out = out.ok_or(Error::InvalidArgument)?;
        let (gi, slices) = (instance.id, compute_slices(gpu, instance, profile)?);
        let ci = session.change_mig(gpu, MigChange::CreateComputeInstance { gi, slices })?;
        put(
            Some(out),
            Handle::of(parent)
                .with_instance(InstanceId { gi, ci })
                .raw(),
        )
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlGpuInstanceGetComputeInstances(
    parent: Gi,
    profile: c_uint,
    instances: *mut Ci,
    count: Out<c_uint>,
) -> Status {
    with_instance(Handle::of(parent), |_, gpu, instance| {
        let (gi, slices) = (instance.id, compute_slices(gpu, instance, profile)?);
        let alike = instance
            .compute_instances
            .iter()
            .filter(|ci| ci.slices == slices);
        let ids = alike.map(|ci| InstanceId { gi, ci: ci.id });
        let handles = ids.map(|id| Handle::of(parent).with_instance(id).raw());
        // SAFETY: the caller's buffer has room for the profile's `instanceCount`.
        unsafe { put_all(instances, count, handles.collect()) }
    })
}

/// Its `device` is the MIG device's handle, which NVIDIA's own DRA driver relies on.
#[unsafe(no_mangle)]
extern "C" fn nvmlComputeInstanceGetInfo_v2(
    ci: Ci,
    out: Out<sys::nvmlComputeInstanceInfo_t>,
) -> Status {
    let handle = Handle::of(ci);
    with_instance(handle, |_, _, instance| {
        let id = handle.instance()?.ci;
        let found = instance.compute_instances.iter().find(|ci| ci.id == id);
        let size = found.ok_or(Error::InvalidArgument)?.slices;
        let profile = COMPUTE_PROFILES.iter().position(|&slices| slices == size);
        let info = sys::nvmlComputeInstanceInfo_t {
            device: handle.raw(),
            gpuInstance: handle.with_gi(instance.id).raw(),
            id,
            profileId: narrow(profile.ok_or(Error::Unknown)?)?,
            placement: sys::nvmlComputeInstancePlacement_t {
                start: id * size,
                size,
            },
        };
        put(out, info)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlComputeInstanceDestroy(ci: Ci) -> Status {
    with_instance(Handle::of(ci), |session, gpu, _| {
        session.change_mig(
            gpu,
            MigChange::DestroyComputeInstance(Handle::of(ci).instance()?),
        )
    })
}

//! Finding devices, what they are, and their compute mode.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::iter;

use nvidia_sim_protocol::{ComputeMode, Model, Request};
use nvml_wrapper_sys::bindings::{self as sys, nvmlDevice_t as Device, nvmlPciInfo_t};

use crate::error::{Error, Status};
use crate::handle::Handle;
use crate::session::{with, with_gpu};
use crate::{Out, c_array, narrow, put, put_text};

/// The values of `nvmlComputeMode_t`. Number 1 was removed.
const COMPUTE_MODES: [(c_uint, ComputeMode); 3] = [
    (0, ComputeMode::Default),
    (2, ComputeMode::Prohibited),
    (3, ComputeMode::ExclusiveProcess),
];

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCount_v2(out: Out<c_uint>) -> Status {
    with(|session| put(out, narrow(session.gpus()?.len())?))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: c_uint, out: Out<Device>) -> Status {
    let handle = Handle::gpu(index as usize);
    with(|session| session.parent(handle).and_then(|_| put(out, handle.raw())))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, out: Out<Device>) -> Status {
    with(|session| {
        if uuid.is_null() {
            return Err(Error::InvalidArgument);
        }
        // SAFETY: the caller passes a C string, and it is not null.
        let uuid = unsafe { CStr::from_ptr(uuid) }.to_string_lossy();
        for (position, gpu) in session.gpus()?.iter().enumerate() {
            let mut devices = iter::once(gpu.whole()).chain(gpu.mig_devices());
            let Some(device) = devices.find(|device| device.uuid == uuid) else {
                continue;
            };
            let parent = Handle::gpu(position);
            session.parent(parent)?;
            let handle = device
                .target
                .instance
                .map_or(parent, |id| parent.with_instance(id));
            return put(out, handle.raw());
        }
        Err(Error::NotFound)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetName(
    device: Device,
    buffer: *mut c_char,
    length: c_uint,
) -> Status {
    with(|session| {
        let name = session.device(device)?.1.name;
        // SAFETY: the caller passes the buffer's length.
        unsafe { put_text(buffer, length, &name) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetUUID(
    device: Device,
    buffer: *mut c_char,
    length: c_uint,
) -> Status {
    with(|session| {
        let uuid = session.device(device)?.1.uuid;
        // SAFETY: the caller passes the buffer's length.
        unsafe { put_text(buffer, length, &uuid) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetIndex(device: Device, out: Out<c_uint>) -> Status {
    with_gpu(device, |_| put(out, narrow(Handle::of(device).position)?))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMinorNumber(device: Device, out: Out<c_uint>) -> Status {
    with_gpu(device, |gpu| put(out, gpu.minor))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetBrand(device: Device, out: Out<c_uint>) -> Status {
    with_gpu(device, |_| {
        put(out, sys::nvmlBrandType_enum_NVML_BRAND_NVIDIA)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetArchitecture(device: Device, out: Out<c_uint>) -> Status {
    with_gpu(device, |gpu| {
        let architecture = match gpu.model {
            Model::H100 => sys::NVML_DEVICE_ARCH_HOPPER,
            Model::A100 => sys::NVML_DEVICE_ARCH_AMPERE,
            Model::T4 => sys::NVML_DEVICE_ARCH_TURING,
            Model::GB10 => sys::NVML_DEVICE_ARCH_BLACKWELL,
        };
        put(out, architecture)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCudaComputeCapability(
    device: Device,
    major: Out<c_int>,
    minor: Out<c_int>,
) -> Status {
    with_gpu(device, |gpu| {
        let capability = gpu.model.spec().compute_capability;
        put(major, capability.0).and(put(minor, capability.1))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetPciInfo_v3(device: Device, out: Out<nvmlPciInfo_t>) -> Status {
    with_gpu(device, |gpu| {
        let bus_id = gpu.pci_bus_id();
        let info = nvmlPciInfo_t {
            // The legacy form has a domain of four digits instead of eight.
            busIdLegacy: c_array(&bus_id[4..]),
            busId: c_array(&bus_id),
            domain: 0,
            bus: gpu.pci_bus(),
            device: 0,
            pciDeviceId: gpu.model.spec().pci_device_id,
            pciSubSystemId: 0,
        };
        put(out, info)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetComputeMode(device: Device, out: Out<c_uint>) -> Status {
    with_gpu(device, |gpu| {
        let known = COMPUTE_MODES
            .iter()
            .find(|(_, mode)| *mode == gpu.compute_mode);
        put(out, known.ok_or(Error::Unknown)?.0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceSetComputeMode(device: Device, wanted: c_uint) -> Status {
    with(|session| {
        let gpu = session.gpu(device)?.index;
        let known = COMPUTE_MODES.iter().find(|(number, _)| *number == wanted);
        let mode = known.ok_or(Error::InvalidArgument)?.1;
        session.call(&Request::SetComputeMode { gpu, mode })
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGspFirmwareMode(
    device: Device,
    enabled: Out<c_uint>,
    by_default: Out<c_uint>,
) -> Status {
    with_gpu(device, |_| put(enabled, 1).and(put(by_default, 1)))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetVirtualizationMode(device: Device, out: Out<c_uint>) -> Status {
    with_gpu(device, |gpu| {
        let mode = match gpu.vgpu {
            true => sys::nvmlGpuVirtualizationMode_NVML_GPU_VIRTUALIZATION_MODE_VGPU,
            false => sys::nvmlGpuVirtualizationMode_NVML_GPU_VIRTUALIZATION_MODE_NONE,
        };
        put(out, mode)
    })
}

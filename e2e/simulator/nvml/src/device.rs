//! The `nvmlDevice` calls.

use std::ffi::{CStr, c_char, c_int, c_uint};

use nvidia_sim_protocol::{ComputeMode, MIB, Model, MpsServer, Request};
use nvml_wrapper_sys::bindings::{
    self as sys, nvmlDevice_t as Device, nvmlMemory_t, nvmlMemory_v2_t, nvmlPciInfo_t,
    nvmlProcessInfo_t,
};

use crate::session::{Error, Status, handle, position, with, with_gpu};
use crate::{Out, put, put_text};

/// The values of `nvmlComputeMode_t`. Number 1 was removed.
const COMPUTE_MODES: [(c_uint, ComputeMode); 3] = [
    (0, ComputeMode::Default),
    (2, ComputeMode::Prohibited),
    (3, ComputeMode::ExclusiveProcess),
];

fn narrow(number: usize) -> Result<c_uint, Error> {
    number.try_into().map_err(|_| Error::Unknown)
}

fn c_array<const N: usize>(text: &str) -> [c_char; N] {
    let byte = |i| text.as_bytes().get(i).copied().unwrap_or(0);
    std::array::from_fn(|i| c_char::from_ne_bytes([byte(i)]))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCount_v2(out: Out<c_uint>) -> Status {
    with(|session| put(out, narrow(session.gpus()?.len())?))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: c_uint, out: Out<Device>) -> Status {
    let device = handle(index as usize);
    with_gpu(device, |_| put(out, device))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, out: Out<Device>) -> Status {
    with(|session| {
        if uuid.is_null() {
            return Err(Error::InvalidArgument);
        }
        // SAFETY: the caller passes a C string, and it is not null.
        let uuid = unsafe { CStr::from_ptr(uuid) }.to_string_lossy();
        let position = session.gpus()?.iter().position(|gpu| gpu.uuid == uuid);
        put(out, handle(position.ok_or(Error::NotFound)?))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetName(
    device: Device,
    buffer: *mut c_char,
    length: c_uint,
) -> Status {
    // SAFETY: the caller passes the buffer's length.
    with_gpu(device, |gpu| unsafe {
        put_text(buffer, length, gpu.model.spec().name)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetUUID(
    device: Device,
    buffer: *mut c_char,
    length: c_uint,
) -> Status {
    // SAFETY: the caller passes the buffer's length.
    with_gpu(device, |gpu| unsafe { put_text(buffer, length, &gpu.uuid) })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetIndex(device: Device, out: Out<c_uint>) -> Status {
    with_gpu(device, |_| put(out, narrow(position(device))?))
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
extern "C" fn nvmlDeviceGetMemoryInfo(device: Device, out: Out<nvmlMemory_t>) -> Status {
    with_gpu(device, |gpu| {
        let spec = gpu.model.spec();
        let total = spec.total_mib * MIB;
        let used = (spec.reserved_mib + gpu.used_mib) * MIB;
        put(
            out,
            nvmlMemory_t {
                total,
                used,
                free: total - used,
            },
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMemoryInfo_v2(
    device: Device,
    info: Option<&mut nvmlMemory_v2_t>,
) -> Status {
    with_gpu(device, |gpu| {
        let info = info.ok_or(Error::InvalidArgument)?;
        if info.version as usize != size_of::<nvmlMemory_v2_t>() | 2 << 24 {
            return Err(Error::ArgumentVersionMismatch);
        }
        let spec = gpu.model.spec();
        info.total = spec.total_mib * MIB;
        info.reserved = spec.reserved_mib * MIB;
        info.used = gpu.used_mib * MIB;
        info.free = info.total - info.reserved - info.used;
        Ok(())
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
        Ok(session
            .driver
            .call(&Request::SetComputeMode { gpu, mode })?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMigMode(
    device: Device,
    current: Out<c_uint>,
    pending: Out<c_uint>,
) -> Status {
    with_gpu(device, |gpu| {
        if !gpu.model.spec().supports_mig {
            return Err(Error::NotSupported);
        }
        put(current, sys::NVML_DEVICE_MIG_DISABLE).and(put(pending, sys::NVML_DEVICE_MIG_DISABLE))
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

/// Lists ordinary processes and MPS servers, but not the servers' clients.
#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetComputeRunningProcesses_v3(
    device: Device,
    count: Option<&mut c_uint>,
    infos: *mut nvmlProcessInfo_t,
) -> Status {
    // SAFETY: the caller makes the same promise.
    unsafe { list_processes(device, count, infos, false) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetComputeRunningProcesses_v2(
    device: Device,
    count: Option<&mut c_uint>,
    infos: *mut nvmlProcessInfo_t,
) -> Status {
    // SAFETY: the caller makes the same promise.
    unsafe { list_processes(device, count, infos, false) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetMPSComputeRunningProcesses_v2(
    device: Device,
    count: Option<&mut c_uint>,
    infos: *mut nvmlProcessInfo_t,
) -> Status {
    // SAFETY: the caller makes the same promise.
    unsafe { list_processes(device, count, infos, true) }
}

/// # Safety
///
/// `infos` is null or has room for `count` entries.
unsafe fn list_processes(
    device: Device,
    count: Option<&mut c_uint>,
    infos: *mut nvmlProcessInfo_t,
    mps_clients: bool,
) -> Status {
    with(|session| {
        let gpu = session.gpu(device)?;
        let servers = session.driver.state()?.mps_servers;
        let servers = servers
            .iter()
            .filter(|server| !mps_clients && server.gpus.contains(&gpu.uuid));
        let processes = gpu
            .processes
            .iter()
            .filter(|process| process.mps == mps_clients);
        let running: Vec<_> = processes
            .map(|process| (process.pid, process.memory_mib))
            .chain(servers.map(|server| (server.pid, MpsServer::MEMORY_MIB)))
            .collect();

        let count = count.ok_or(Error::InvalidArgument)?;
        let room = std::mem::replace(count, narrow(running.len())?);
        if room < *count {
            return Err(Error::InsufficientSize);
        }
        if infos.is_null() && !running.is_empty() {
            return Err(Error::InvalidArgument);
        }
        for (i, (pid, mib)) in running.into_iter().enumerate() {
            let info = nvmlProcessInfo_t {
                pid,
                usedGpuMemory: mib * MIB,
                gpuInstanceId: c_uint::MAX,
                computeInstanceId: c_uint::MAX,
            };
            // SAFETY: the caller's array has `room` entries, which was just found to be enough.
            unsafe { infos.add(i).write(info) };
        }
        Ok(())
    })
}

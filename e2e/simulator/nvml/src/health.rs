//! Events, and the calls that tell what is wrong with a GPU.

use std::ffi::{c_int, c_uint, c_ulonglong};
use std::slice;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use nvidia_sim_protocol::{Driver, Event, Fabric, Gpu, Model, Request};
use nvml_wrapper_sys::bindings::{self as sys, nvmlDevice_t as Device};

use crate::error::{Error, Status, status};
use crate::handle::Handle;
use crate::session::{lock, with, with_gpu};
use crate::{Out, check_version, put};

const SUPPORTED_EVENTS: c_ulonglong = sys::nvmlEventTypeAll as c_ulonglong;

/// What an `nvmlEventSet_t` points at.
struct EventSet {
    /// A connection to wait on, and the position of the next event to look at.
    reader: Mutex<(Driver, usize)>,
    registrations: Mutex<Vec<Registration>>,
}

struct Registration {
    gpu: usize,
    handle: Handle,
    mask: c_ulonglong,
    /// The position of the first event after it was made.
    since: usize,
}

impl EventSet {
    fn wait(&self, timeout: Duration) -> Result<sys::nvmlEventData_t, Error> {
        let deadline = Instant::now() + timeout;
        let (driver, next) = &mut *lock(&self.reader);
        loop {
            let (position, timeout) = (*next, deadline - Instant::now());
            let event: Option<Event> = driver.call(&Request::AwaitEvent { position, timeout })?;
            let event = event.ok_or(Error::Timeout)?;
            *next += 1;
            let bit = event.kind as c_ulonglong;
            let wants = |it: &&Registration| {
                it.gpu == event.gpu && it.mask & bit != 0 && it.since <= position
            };
            if let Some(registration) = lock(&self.registrations).iter().find(wants) {
                return Ok(sys::nvmlEventData_t {
                    device: registration.handle.raw(),
                    eventType: bit,
                    eventData: event.data.into(),
                    gpuInstanceId: event.instance.unwrap_or(c_uint::MAX),
                    computeInstanceId: event.instance.map_or(c_uint::MAX, |_| 0),
                });
            }
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlEventSetCreate(out: Out<Box<EventSet>>) -> Status {
    with(|session| {
        let next = session.call(&Request::CountEvents)?;
        let set = EventSet {
            reader: Mutex::new((Driver::open()?, next)),
            registrations: Mutex::default(),
        };
        put(out, Box::new(set))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlEventSetFree(set: Option<Box<EventSet>>) -> Status {
    status(set.map(drop).ok_or(Error::InvalidArgument))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetSupportedEventTypes(device: Device, out: Out<c_ulonglong>) -> Status {
    with_gpu(device, |_| put(out, SUPPORTED_EVENTS))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceRegisterEvents(
    device: Device,
    mask: c_ulonglong,
    set: Option<&EventSet>,
) -> Status {
    with(|session| {
        let (gpu, handle) = (session.gpu(device)?.index, Handle::of(device));
        let set = set.ok_or(Error::InvalidArgument)?;
        if mask & !SUPPORTED_EVENTS != 0 {
            return Err(Error::NotSupported);
        }
        let since = session.call(&Request::CountEvents)?;
        lock(&set.registrations).push(Registration {
            gpu,
            handle,
            mask,
            since,
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlEventSetWait_v2(
    set: Option<&EventSet>,
    out: Out<sys::nvmlEventData_t>,
    milliseconds: c_uint,
) -> Status {
    with(|_| {
        let set = set.ok_or(Error::InvalidArgument)?;
        put(out, set.wait(Duration::from_millis(milliseconds.into()))?)
    })
}

fn read_field(gpu: &Gpu, field: &mut sys::nvmlFieldValue_t) -> Result<(), Error> {
    if field.fieldId != sys::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION {
        return Err(Error::NotSupported);
    }
    field.valueType = sys::nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_INT;
    field.value.uiVal = gpu.health.recovery as c_uint;
    Ok(())
}

/// Each field has a status of its own.
#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetFieldValues(
    device: Device,
    count: c_int,
    fields: *mut sys::nvmlFieldValue_t,
) -> Status {
    with_gpu(device, |gpu| {
        let count = usize::try_from(count).ok().filter(|_| !fields.is_null());
        // SAFETY: the caller's array has `count` entries, and it is not null.
        let fields =
            unsafe { slice::from_raw_parts_mut(fields, count.ok_or(Error::InvalidArgument)?) };
        for field in fields {
            field.nvmlReturn = status(read_field(&gpu, field));
        }
        Ok(())
    })
}

/// The volatile and the aggregate counts are the same.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetTotalEccErrors(
    device: Device,
    kind: c_uint,
    _counter: c_uint,
    out: Out<c_ulonglong>,
) -> Status {
    with_gpu(device, |gpu| {
        let counts = [gpu.health.corrected_errors, gpu.health.uncorrected_errors];
        let count = counts.get(kind as usize).ok_or(Error::InvalidArgument)?;
        put(out, (*count).into())
    })
}

/// Each double-bit error remaps a row, which is pending until the GPU is healed.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetRemappedRows(
    device: Device,
    corrected: Out<c_uint>,
    uncorrected: Out<c_uint>,
    pending: Out<c_uint>,
    failed: Out<c_uint>,
) -> Status {
    with_gpu(
        device,
        |Gpu {
             model,
             health,
             mig,
             vgpu,
             ..
         }| {
            if matches!(model, Model::T4 | Model::GB10) || mig.enabled || vgpu {
                return Err(Error::NotSupported);
            }
            put(corrected, 0)?;
            put(uncorrected, health.uncorrected_errors)?;
            put(pending, (health.uncorrected_errors > 0).into())?;
            put(failed, health.remapping_failed.into())
        },
    )
}

/// The state and the status. Only the H100s are behind switches.
fn fabric(gpu: &Gpu) -> Result<(u8, Status), Error> {
    match gpu.health.fabric {
        _ if gpu.model != Model::H100 => Err(Error::NotSupported),
        Fabric::NotStarted => Ok((1, 0)),
        Fabric::InProgress => Ok((2, 0)),
        Fabric::Failed => Ok((3, Error::Timeout as Status)),
        Fabric::Ready => Ok((3, 0)),
    }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGpuFabricInfo(
    device: Device,
    out: Out<sys::nvmlGpuFabricInfo_t>,
) -> Status {
    with_gpu(device, |gpu| {
        let (state, status) = fabric(&gpu)?;
        let info = sys::nvmlGpuFabricInfo_t {
            clusterUuid: [0; 16],
            status,
            cliqueId: 0,
            state,
        };
        put(out, info)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGpuFabricInfoV(
    device: Device,
    info: Option<&mut sys::nvmlGpuFabricInfo_v2_t>,
) -> Status {
    with_gpu(device, |gpu| {
        let info = info.ok_or(Error::InvalidArgument)?;
        check_version::<sys::nvmlGpuFabricInfo_v2_t>(info.version, 2)?;
        (info.state, info.status) = fabric(&gpu)?;
        Ok(())
    })
}

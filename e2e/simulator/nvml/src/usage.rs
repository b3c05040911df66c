//! Memory, processes and utilisation. As on a real H100, a process list has only the PIDs that the
//! caller's namespace has, and an MPS server is credited with all of its clients' work.

use std::collections::BTreeMap;
use std::ffi::{c_uint, c_ulonglong};
use std::time::UNIX_EPOCH;

use nvidia_sim_protocol::{Gpu, InstanceId, MIB, Model, MpsServer, Request};
use nvml_wrapper_sys::bindings::{
    self as sys, nvmlDevice_t as Device, nvmlMemory_t, nvmlMemory_v2_t, nvmlProcessInfo_t,
};

use crate::error::{Error, Status};
use crate::session::{Session, require_admin, with, with_gpu};
use crate::{Out, check_version, put, put_list};

/// The size of the real driver's buffer, which it asks for however few samples there are.
const MOST_SAMPLES: c_uint = 72;

/// A process or an MPS server.
struct Holder {
    pid: u32,
    mib: u64,
    instance: Option<InstanceId>,
    is_client: bool,
}

impl Session {
    /// Only an admin may look at all of a GPU that is in MIG mode.
    fn holders(&self, device: Device) -> Result<Vec<Holder>, Error> {
        let (gpu, device) = self.device(device)?;
        let gi = device.target.partition().1;
        if gpu.mig.enabled && gi.is_none() {
            require_admin()?;
        }
        let mut holders = Vec::new();
        for server in self.state()?.mps_servers {
            let served = gpu.devices().filter(|it| server.gpus.contains(&it.uuid));
            holders.extend(served.map(|served| Holder {
                pid: server.pid,
                mib: MpsServer::MEMORY_MIB,
                instance: served.target.instance,
                is_client: false,
            }));
        }
        holders.extend(gpu.processes.iter().map(|process| Holder {
            pid: process.pid,
            mib: process.memory_mib,
            instance: process.instance,
            is_client: process.server.is_some(),
        }));
        holders.retain(|holder| gi.is_none() || holder.instance.map(|id| id.gi) == gi);
        Ok(holders)
    }

    fn memory(&self, handle: Device) -> Result<nvmlMemory_v2_t, Error> {
        let (gpu, device) = self.device(handle)?;
        if gpu.model == Model::GB10 {
            return Err(Error::NotSupported);
        }
        let reserved = match device.target.instance {
            Some(_) => 0,
            None => gpu.model.spec().reserved_mib,
        };
        let used: u64 = self.holders(handle)?.iter().map(|holder| holder.mib).sum();
        let used = used + gpu.drawing.iter().map(|(_, mib)| mib).sum::<u64>();
        Ok(nvmlMemory_v2_t {
            version: 0,
            total: (device.usable_mib + reserved) * MIB,
            reserved: reserved * MIB,
            free: device.usable_mib.saturating_sub(used) * MIB,
            used: used * MIB,
        })
    }

    fn processes(
        &self,
        device: Device,
        only_clients: bool,
    ) -> Result<Vec<nvmlProcessInfo_t>, Error> {
        let mut infos = Vec::new();
        for holder in self.holders(device)? {
            let pid: Option<u32> = self.call(&Request::TranslatePid(holder.pid))?;
            let pid = pid.filter(|_| holder.is_client || !only_clients);
            infos.extend(pid.map(|pid| nvmlProcessInfo_t {
                pid,
                usedGpuMemory: holder.mib * MIB,
                gpuInstanceId: holder.instance.map_or(c_uint::MAX, |id| id.gi),
                computeInstanceId: holder.instance.map_or(c_uint::MAX, |id| id.ci),
            }));
        }
        Ok(infos)
    }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMemoryInfo(device: Device, out: Out<nvmlMemory_t>) -> Status {
    with(|session| {
        let nvmlMemory_v2_t { total, free, .. } = session.memory(device)?;
        put(
            out,
            nvmlMemory_t {
                total,
                free,
                used: total - free,
            },
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMemoryInfo_v2(
    device: Device,
    info: Option<&mut nvmlMemory_v2_t>,
) -> Status {
    with(|session| {
        let (memory, info) = (session.memory(device)?, info.ok_or(Error::InvalidArgument)?);
        check_version::<nvmlMemory_v2_t>(info.version, 2)?;
        *info = nvmlMemory_v2_t {
            version: info.version,
            ..memory
        };
        Ok(())
    })
}

macro_rules! list_processes {
    ($name:ident, only_clients: $only_clients:literal) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            device: Device,
            count: Option<&mut c_uint>,
            infos: *mut nvmlProcessInfo_t,
        ) -> Status {
            with(|session| {
                let processes = session.processes(device, $only_clients)?;
                // SAFETY: the caller's array has room for `count` entries.
                unsafe { put_list(infos, count, processes) }
            })
        }
    };
}

list_processes!(nvmlDeviceGetComputeRunningProcesses_v2, only_clients: false);
list_processes!(nvmlDeviceGetComputeRunningProcesses_v3, only_clients: false);
list_processes!(nvmlDeviceGetMPSComputeRunningProcesses_v2, only_clients: true);
list_processes!(nvmlDeviceGetMPSComputeRunningProcesses_v3, only_clients: true);

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetGraphicsRunningProcesses_v3(
    device: Device,
    count: Option<&mut c_uint>,
    infos: *mut nvmlProcessInfo_t,
) -> Status {
    with(|session| {
        let mut processes = Vec::new();
        for (pid, mib) in session.device(device)?.0.drawing {
            let pid: Option<u32> = session.call(&Request::TranslatePid(pid))?;
            processes.extend(pid.map(|pid| nvmlProcessInfo_t {
                pid,
                usedGpuMemory: mib * MIB,
                gpuInstanceId: c_uint::MAX,
                computeInstanceId: c_uint::MAX,
            }));
        }
        // SAFETY: the caller's array has room for `count` entries.
        unsafe { put_list(infos, count, processes) }
    })
}

/// The percentages of the processes that have been busy, by PID.
fn utilization(gpu: &Gpu) -> Result<BTreeMap<u32, u32>, Error> {
    if gpu.mig.enabled {
        return Err(Error::NotSupported);
    }
    let mut busy = BTreeMap::new();
    for process in gpu.processes.iter().filter(|it| it.utilization > 0) {
        *busy
            .entry(process.server.unwrap_or(process.pid))
            .or_default() += process.utilization;
    }
    Ok(busy)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetUtilizationRates(
    device: Device,
    out: Out<sys::nvmlUtilization_t>,
) -> Status {
    with_gpu(device, |gpu| {
        let gpu = utilization(&gpu)?.values().sum();
        put(out, sys::nvmlUtilization_t { gpu, memory: 0 })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetProcessUtilization(
    device: Device,
    buffer: *mut sys::nvmlProcessUtilizationSample_t,
    count: Option<&mut c_uint>,
    last_seen: c_ulonglong,
) -> Status {
    with(|session| {
        let busy = utilization(&session.gpu(device)?)?;
        if buffer.is_null() {
            *count.ok_or(Error::InvalidArgument)? = MOST_SAMPLES;
            return Err(Error::InsufficientSize);
        }
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
        let now = now.try_into().map_err(|_| Error::Unknown)?;
        let mut samples = Vec::new();
        for (pid, percentage) in busy {
            let pid: Option<u32> = session.call(&Request::TranslatePid(pid))?;
            samples.extend(pid.map(|pid| sys::nvmlProcessUtilizationSample_t {
                pid,
                timeStamp: now,
                smUtil: percentage,
                memUtil: 0,
                encUtil: 0,
                decUtil: 0,
            }));
        }
        if samples.is_empty() || last_seen >= now {
            return Err(Error::NotFound);
        }
        // SAFETY: the caller's array has room for `count` entries.
        unsafe { put_list(buffer, count, samples) }
    })
}

//! Memory and processes. As on a real H100, a process list has only the PIDs that the caller's
//! namespace has.

use std::ffi::c_uint;

use nvidia_sim_protocol::{InstanceId, MIB, Model, MpsServer, Request};
use nvml_wrapper_sys::bindings::{
    nvmlDevice_t as Device, nvmlMemory_t, nvmlMemory_v2_t, nvmlProcessInfo_t,
};

use crate::error::{Error, Status};
use crate::session::{Session, require_admin, with};
use crate::{Out, check_version, put, put_list};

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

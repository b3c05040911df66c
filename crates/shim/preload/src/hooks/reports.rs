//! Makes CUDA and NVML report the share as the card's memory, and leave its neighbours' use out.

use alloc::format;
use core::ffi::c_uint;

use crate::container::Container;
use crate::contract::{GPUS_DIR, LEDGER};
use crate::cuda::{self, CUDA, Device};
use crate::ffi::{Pointer, Result, hook};
use crate::ledger::Ledger;
use crate::neighbours::Neighbours;
use crate::nvml::{self, Memory, NVML};
use crate::process;
use crate::share::Access;

/// `nvmlMemory_v2_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct MemoryV2 {
    version: c_uint,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

hook!(CUDA: cuMemGetInfo_v2, (free: Pointer<u64>, total: Pointer<u64>),
    |real| real().and_then(|()| report_current(free, total)));

hook!(CUDA: cuDeviceTotalMem_v2, (out: Pointer<u64>, device: Device),
    |real| real().and_then(|()| report_total(out, device)));

hook!(NVML: nvmlDeviceGetMemoryInfo, (device: nvml::Device, out: Pointer<Memory>),
    |real| report_to_nvml(device, real(), |memory| set_v1(out, memory)));

hook!(NVML: nvmlDeviceGetMemoryInfo_v2, (device: nvml::Device, out: Pointer<MemoryV2>),
    |real| report_to_nvml(device, real(), |memory| set_v2(out, memory)));

fn report_current(free: Pointer<u64>, total: Pointer<u64>) -> Result {
    if let Some((share, _)) = process::current()? {
        cuda::despite_capture(|| share.pools.lock().audit());
        share.catch_up();
        free.set(share.account.available());
        total.set(share.account.total());
    }
    Ok(())
}

fn report_total(out: Pointer<u64>, device: Device) -> Result {
    if let Access::Share(share) = process::access(device)? {
        out.set(share.account.total());
    }
    Ok(())
}

/// This needs no `cuInit`, and keeps nothing open. A GPU that uses the host's memory, as a GB10 does,
/// has no figures of its own, but a share of it has.
fn report_to_nvml(device: nvml::Device, answer: Result, report: impl FnOnce(Memory)) -> Result {
    if answer.is_err_and(|error| error != nvml::NOT_SUPPORTED) {
        return answer;
    }
    // The cap does not depend on this figure, so a GPU whose UUID is unknown keeps the driver's.
    let Ok(uuid) = device.gpu_uuid() else {
        return answer;
    };
    let Access::Share(limits) = Access::read(&uuid).map_err(|_| nvml::UNKNOWN)? else {
        return answer;
    };
    let own = Container::within(&limits).map_err(|_| nvml::UNKNOWN)?;
    let page = Ledger::copy_of(&format!("{GPUS_DIR}/{uuid}/{LEDGER}")).ok_or(nvml::UNKNOWN)?;
    let total = limits.cap().min(own.memory);
    let used = page.total_of(own.id).min(total);
    let room = Neighbours::on(&uuid).room(&limits, page.usage().total);
    report(Memory {
        total,
        free: room.min(total - used),
        used,
    });
    Ok(())
}

/// What cannot be had now is reserved memory, which this version counts as used.
fn set_v1(out: Pointer<Memory>, memory: Memory) {
    out.set(Memory {
        used: memory.total - memory.free,
        ..memory
    });
}

fn set_v2(out: Pointer<MemoryV2>, Memory { total, free, used }: Memory) {
    if let Some(MemoryV2 { version, .. }) = out.get() {
        out.set(MemoryV2 {
            version,
            total,
            reserved: total - free - used,
            free,
            used,
        });
    }
}

//! `cuGetProcAddress`, for a sample of the functions. As with NVIDIA's library, the name, version
//! and flags choose among the exports, and what it returns is the export itself.

use std::ffi::{CStr, c_char, c_int};

use crate::error::{Status, status};
use crate::{Out, contexts, graphs, memory, pools, put, streams};

const PER_THREAD_DEFAULT_STREAM: u64 = 2;

fn find(name: &[u8], version: c_int, flags: u64) -> Option<*const ()> {
    Some(match (name, version, flags == PER_THREAD_DEFAULT_STREAM) {
        (b"cuInit", 2000.., _) => crate::cuInit as _,
        (b"cuGetProcAddress", 12_000.., _) => cuGetProcAddress_v2 as _,
        (b"cuGetProcAddress", 11_030.., _) => cuGetProcAddress as _,
        (b"cuDeviceGetCount", 2000.., _) => crate::cuDeviceGetCount as _,
        (b"cuDevicePrimaryCtxRetain", 7000.., _) => contexts::cuDevicePrimaryCtxRetain as _,
        (b"cuCtxCreate", 11_040.., _) => contexts::cuCtxCreate_v3 as _,
        (b"cuCtxCreate", 3020.., _) => contexts::cuCtxCreate_v2 as _,
        (b"cuMemAlloc", 3020.., _) => memory::cuMemAlloc_v2 as _,
        (b"cuMemFree", 3020.., _) => memory::cuMemFree_v2 as _,
        (b"cuMemGetInfo", 3020.., _) => memory::cuMemGetInfo_v2 as _,
        (b"cuMemAllocAsync", 11_020.., false) => pools::cuMemAllocAsync as _,
        (b"cuMemAllocAsync", 11_020.., true) => pools::cuMemAllocAsync_ptsz as _,
        (b"cuLaunchKernel", 4000.., false) => streams::cuLaunchKernel as _,
        (b"cuLaunchKernel", 7000.., true) => streams::cuLaunchKernel_ptsz as _,
        (b"cuGraphLaunch", 10_000.., false) => graphs::cuGraphLaunch as _,
        _ => return None,
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress(
    name: *const c_char,
    out: Out<*const ()>,
    version: c_int,
    flags: u64,
) -> Status {
    // SAFETY: the caller makes the same promise.
    unsafe { cuGetProcAddress_v2(name, out, version, flags, None) }
}

/// An unknown name is a success, with a null pointer.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress_v2(
    name: *const c_char,
    out: Out<*const ()>,
    version: c_int,
    flags: u64,
    is_missing: Out<c_int>,
) -> Status {
    // SAFETY: the caller passes a C string.
    let function = find(unsafe { CStr::from_ptr(name) }.to_bytes(), version, flags);
    if let Some(is_missing) = is_missing {
        is_missing.write(function.is_none().into());
    }
    status(put(out, function.unwrap_or(std::ptr::null())))
}

//! Calls that take memory for code, kernel stacks or the device heap. The audit charges for it
//! afterwards, so these hooks only see to it that borrowers make room.

use core::ffi::{c_int, c_uint};

use crate::cuda::{CUDA, Opaque};
use crate::ffi::hook;
use crate::process;

hook!(CUDA: cuModuleLoad | cuModuleLoadData | cuModuleLoadFatBinary, (out: Opaque, code: Opaque),
    |real| process::insist(real));

hook!(CUDA: cuModuleLoadDataEx,
    (out: Opaque, code: Opaque, count: c_uint, options: Opaque, values: Opaque),
    |real| process::insist(real));

// With lazy loading, which is the default, these are the calls that load a kernel.
hook!(CUDA: cuModuleGetFunction, (out: Opaque, module: Opaque, name: Opaque),
    |real| process::insist(real));

hook!(CUDA: cuKernelGetFunction | cuLibraryGetModule, (out: Opaque, source: Opaque),
    |real| process::insist(real));

hook!(CUDA: cuCtxSetLimit, (limit: c_int, bytes: u64), |real| process::insist(real));

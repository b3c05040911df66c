//! Calls that take memory for code, graphs, kernel stacks or the device heap. The audit charges for it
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

hook!(CUDA: cuLibraryLoadData | cuLibraryLoadFromFile,
    (out: Opaque, code: Opaque, jit_options: Opaque, jit_values: Opaque, jit_count: c_uint,
     options: Opaque, values: Opaque, count: c_uint),
    |real| process::insist(real));

// With lazy loading, which is the default, these are the calls that load a kernel.
hook!(CUDA: cuModuleGetFunction, (out: Opaque, module: Opaque, name: Opaque),
    |real| process::insist(real));

hook!(CUDA: cuKernelGetFunction | cuLibraryGetModule, (out: Opaque, source: Opaque),
    |real| process::insist(real));

hook!(CUDA: cuFuncLoad, (kernel: Opaque), |real| process::insist(real));

hook!(CUDA: cuGraphInstantiate_v2,
    (out: Opaque, graph: Opaque, culprit: Opaque, log: Opaque, length: usize),
    |real| process::insist(real));

hook!(CUDA: cuGraphInstantiateWithFlags | cuGraphInstantiateWithParams
        | cuGraphInstantiateWithParams_ptsz,
    (out: Opaque, graph: Opaque, options: Opaque),
    |real| process::insist(real));

hook!(CUDA: cuCtxSetLimit, (limit: c_int, bytes: u64), |real| process::insist(real));

//! Work that waits for its share's turn, and the calls that wait for it to finish.

use core::ffi::c_uint;

use crate::cuda::{CUDA, Opaque, Stream};
use crate::ffi::{Pointer, hook};
use crate::{launched, turns};

/// The start of `CUlaunchConfig`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Config {
    dimensions: [c_uint; 7],
    stream: Stream,
}

fn stream_of(config: Pointer<Config>) -> Stream {
    config.get().map(|c| c.stream).unwrap_or_default()
}

/// Hooks a launch and its variant for per-thread default streams.
macro_rules! launch {
    ($name:ident | $per_thread:ident, $parameters:tt, $stream:expr) => {
        hook!(CUDA: $name, $parameters, |real| turns::launch($stream, real));
        hook!(CUDA: $per_thread, $parameters, |real| turns::launch($stream.or_per_thread(), real));
    };
}

launch!(cuLaunchKernel | cuLaunchKernel_ptsz,
    (kernel: Opaque, gx: c_uint, gy: c_uint, gz: c_uint, bx: c_uint, by: c_uint, bz: c_uint,
     shared: c_uint, stream: Stream, arguments: Opaque, extra: Opaque),
    stream);

launch!(cuLaunchCooperativeKernel | cuLaunchCooperativeKernel_ptsz,
    (kernel: Opaque, gx: c_uint, gy: c_uint, gz: c_uint, bx: c_uint, by: c_uint, bz: c_uint,
     shared: c_uint, stream: Stream, arguments: Opaque),
    stream);

launch!(cuLaunchKernelEx | cuLaunchKernelEx_ptsz,
    (config: Pointer<Config>, kernel: Opaque, arguments: Opaque, extra: Opaque),
    stream_of(config));

hook!(CUDA: cuCtxSynchronize, (), |real| launched::synchronize(real));

hook!(CUDA: cuCtxSynchronize_v2 | cuStreamSynchronize | cuStreamSynchronize_ptsz, (what: Opaque),
    |real| launched::synchronize(real));

/// Hooks functions that take these arguments, and touch memory without launching a kernel.
macro_rules! transfers {
    ($(($($argument:ident),*): $($name:ident)|+;)*) => {
        $(hook!(CUDA: $($name)|+, ($($argument: Opaque),*), |real| turns::transfer(real));)*
    };
}

transfers! {
    (plan):
        cuMemcpy2D_v2 | cuMemcpy2D_v2_ptds | cuMemcpy2DUnaligned_v2 | cuMemcpy2DUnaligned_v2_ptds
        | cuMemcpy3D_v2 | cuMemcpy3D_v2_ptds;
    (plan, stream):
        cuMemcpy2DAsync_v2 | cuMemcpy2DAsync_v2_ptsz | cuMemcpy3DAsync_v2 | cuMemcpy3DAsync_v2_ptsz;
    (to, from, size):
        cuMemcpy | cuMemcpy_ptds | cuMemcpyHtoD_v2 | cuMemcpyHtoD_v2_ptds
        | cuMemcpyDtoH_v2 | cuMemcpyDtoH_v2_ptds | cuMemcpyDtoD_v2 | cuMemcpyDtoD_v2_ptds
        | cuMemsetD8_v2 | cuMemsetD8_v2_ptds | cuMemsetD32_v2 | cuMemsetD32_v2_ptds;
    (to, from, size, stream):
        cuMemcpyAsync | cuMemcpyAsync_ptsz | cuMemcpyHtoDAsync_v2 | cuMemcpyHtoDAsync_v2_ptsz
        | cuMemcpyDtoHAsync_v2 | cuMemcpyDtoHAsync_v2_ptsz
        | cuMemcpyDtoDAsync_v2 | cuMemcpyDtoDAsync_v2_ptsz
        | cuMemsetD8Async | cuMemsetD8Async_ptsz | cuMemsetD32Async | cuMemsetD32Async_ptsz;
}

//! Linear, pitched and managed memory. In a share with managed memory, all three are allocated as
//! managed.

use core::ffi::c_uint;

use super::allocations::{self, Key, footprint};
use crate::account::Kind;
use crate::cuda::{self, CUDA, DevicePointer, INVALID_VALUE, NOT_SUPPORTED, Opaque};
use crate::ffi::{Pointer, Result, hook, output};
use crate::share::Share;
use crate::{process, shortage};

const ATTACH_GLOBAL: c_uint = 1;
/// The texture alignment of every GPU so far.
const PITCH_ALIGNMENT: u64 = 512;

hook!(CUDA: cuMemAlloc_v2, (out: Pointer<DevicePointer>, bytes: u64),
    |real| allocate(out, bytes, real));

hook!(CUDA: cuMemAllocManaged, (out: Pointer<DevicePointer>, bytes: u64, flags: c_uint),
    |real| allocate_managed(out, bytes, real));

hook!(CUDA: cuMemAllocPitch_v2,
    (out: Pointer<DevicePointer>, pitch: Pointer<u64>, width: u64, height: u64, element: c_uint),
    |real| allocate_pitched(out, pitch, width, height, real));

hook!(CUDA: cuMemFree_v2, (pointer: DevicePointer),
    |real| allocations::free(Key::Pointer(pointer), real));

// A pool's own allocations are charged through the pool, but this can free the others too.
hook!(CUDA: cuMemFreeAsync | cuMemFreeAsync_ptsz, (pointer: DevicePointer, stream: Opaque),
    |real| allocations::free(Key::Pointer(pointer), real));

// The 32-bit interface, which `cuda.h` has not offered since 2010.
hook!(CUDA: cuCtxCreate | cuMemAlloc | cuMemAllocPitch | cuArrayCreate | cuArray3DCreate, (),
|_real| Err(NOT_SUPPORTED.because(format_args!(
    "CUDA's 32-bit functions cannot be held to a share; call the one whose name ends in _v2"
))));

fn allocate(out: Pointer<DevicePointer>, bytes: u64, real: impl Fn() -> Result) -> Result {
    let Some(owner @ (share, _)) = process::current()? else {
        return real();
    };
    allocate_pageable(share, out, bytes).unwrap_or_else(|| {
        allocations::make(owner, Kind::Resident, bytes, || {
            real().and_then(|()| key(out))
        })
    })
}

fn allocate_managed(out: Pointer<DevicePointer>, bytes: u64, real: impl Fn() -> Result) -> Result {
    match process::current()? {
        None => real(),
        Some(owner) => allocations::make(owner, Kind::Pageable, bytes, || {
            real().and_then(|()| key(out))
        }),
    }
}

/// `None` if the share has no managed memory, or the GPU has none to give, as most vGPUs do not.
#[inline]
fn allocate_pageable(share: &Share, out: Pointer<DevicePointer>, bytes: u64) -> Option<Result> {
    if !share.is_managed {
        return None;
    }
    if out.is_null() {
        return Some(Err(INVALID_VALUE));
    }
    let result = allocate_managed(out, bytes, || {
        output(|pointer| cuda::cuMemAllocManaged(pointer, bytes, ATTACH_GLOBAL)).map(|p| out.set(p))
    });
    (result != Err(NOT_SUPPORTED)).then_some(result)
}

fn allocate_pitched(
    out: Pointer<DevicePointer>,
    pitch: Pointer<u64>,
    width: u64,
    height: u64,
    real: impl Fn() -> Result,
) -> Result {
    let Some(owner @ (share, _)) = process::current()? else {
        return real();
    };
    let likely = (width.checked_next_multiple_of(PITCH_ALIGNMENT)).ok_or(INVALID_VALUE)?;
    if let Some(result) = allocate_pageable(share, out, likely.saturating_mul(height)) {
        pitch.set(likely);
        return result;
    }
    let size = |pitch: u64| footprint(pitch.saturating_mul(height));
    let mut charge = share.charge(Kind::Resident, size(likely))?;
    shortage::insist(share.account, Some(charge.bytes()), real)?;
    if let Err(error) = charge.resize(size(pitch.get().unwrap_or(likely))) {
        return cuda::cuMemFree_v2(out.get().unwrap_or_default()).and(Err(error));
    }
    allocations::insert(key(out)?, owner, charge);
    Ok(())
}

fn key(out: Pointer<DevicePointer>) -> Result<Key> {
    out.get().map(Key::Pointer).ok_or(INVALID_VALUE)
}

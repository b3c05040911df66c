//! Arrays of 32-bit floats, without padding.

use std::ffi::c_uint;

use crate::error::{Error, Status};
use crate::memory::{self, Source};
use crate::{Handle, Out};

const FLOAT: c_uint = 0x20;

/// `CUDA_ARRAY_DESCRIPTOR` has two sides. `CUDA_ARRAY3D_DESCRIPTOR` has three, and flags at the end.
#[repr(C)]
struct Shape<const SIDES: usize> {
    sides: [u64; SIDES],
    format: c_uint,
    channels: c_uint,
}

fn create<const SIDES: usize>(
    out: Out<Handle>,
    shape: Option<&Shape<SIDES>>,
    levels: u32,
) -> Status {
    let Some(shape) = shape.filter(|shape| shape.format == FLOAT) else {
        return Error::InvalidValue as Status;
    };
    let level = |n: u32| (shape.sides.iter().map(|side| (side >> n).max(1))).product::<u64>();
    let elements: u64 = (0..levels).map(level).sum();
    memory::allocate(
        out,
        elements * 4 * u64::from(shape.channels),
        Source::Device,
    )
}

#[unsafe(no_mangle)]
extern "C" fn cuArrayCreate_v2(out: Out<Handle>, shape: Option<&Shape<2>>) -> Status {
    create(out, shape, 1)
}

#[unsafe(no_mangle)]
extern "C" fn cuArray3DCreate_v2(out: Out<Handle>, shape: Option<&Shape<3>>) -> Status {
    create(out, shape, 1)
}

#[unsafe(no_mangle)]
extern "C" fn cuMipmappedArrayCreate(
    out: Out<Handle>,
    shape: Option<&Shape<3>>,
    levels: c_uint,
) -> Status {
    create(out, shape, levels)
}

#[unsafe(no_mangle)]
extern "C" fn cuArrayDestroy(array: Handle) -> Status {
    memory::cuMemFree_v2(array)
}

#[unsafe(no_mangle)]
extern "C" fn cuMipmappedArrayDestroy(array: Handle) -> Status {
    memory::cuMemFree_v2(array)
}

//! Arrays. The driver does not say how it lays them out, so these sizes are estimates, which the
//! audit corrects upwards.

use core::ffi::c_uint;

use super::allocations::{self, Key};
use crate::account::Kind;
use crate::cuda::{CUDA, INVALID_VALUE};
use crate::ffi::{Pointer, Result, hook};
use crate::process;

const LAYERED_OR_CUBEMAP: c_uint = 0x01 | 0x04;
/// Such arrays get their memory later, from `cuMemCreate`.
const SPARSE_OR_DEFERRED: c_uint = 0x40 | 0x80;

/// `CUDA_ARRAY_DESCRIPTOR`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Plane {
    width: u64,
    height: u64,
    format: c_uint,
    channels: c_uint,
}

/// `CUDA_ARRAY3D_DESCRIPTOR`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Volume {
    width: u64,
    height: u64,
    depth: u64,
    format: c_uint,
    channels: c_uint,
    flags: c_uint,
}

hook!(CUDA: cuArrayCreate_v2, (out: Pointer<u64>, shape: Pointer<Plane>),
    |real| create(out, shape.get().map(Volume::from), 1, real));

hook!(CUDA: cuArray3DCreate_v2, (out: Pointer<u64>, shape: Pointer<Volume>),
    |real| create(out, shape.get(), 1, real));

hook!(CUDA: cuMipmappedArrayCreate, (out: Pointer<u64>, shape: Pointer<Volume>, levels: c_uint),
    |real| create(out, shape.get(), levels, real));

hook!(CUDA: cuArrayDestroy | cuMipmappedArrayDestroy, (array: u64),
    |real| allocations::free(Key::Array(array), real));

fn create(
    out: Pointer<u64>,
    shape: Option<Volume>,
    levels: c_uint,
    real: impl Fn() -> Result,
) -> Result {
    let Some((owner, shape)) = process::current()?.zip(shape) else {
        return real();
    };
    allocations::make(owner, Kind::Resident, shape.bytes(levels), || {
        real().and_then(|()| out.get().map(Key::Array).ok_or(INVALID_VALUE))
    })
}

impl From<Plane> for Volume {
    fn from(plane: Plane) -> Self {
        Self {
            width: plane.width,
            height: plane.height,
            depth: 0,
            format: plane.format,
            channels: plane.channels,
            flags: 0,
        }
    }
}

impl Volume {
    fn bytes(self, levels: c_uint) -> u64 {
        if self.flags & SPARSE_OR_DEFERRED != 0 {
            return 0;
        }
        let elements = (0..levels.clamp(1, u64::BITS)).map(|level| {
            let has_layers = self.flags & LAYERED_OR_CUBEMAP != 0;
            let depth = self.depth >> if has_layers { 0 } else { level };
            let sides = [self.width >> level, self.height >> level, depth];
            (sides.into_iter()).fold(1, |product, side| side.max(1).saturating_mul(product))
        });
        let bytes = (elements.fold(0, u64::saturating_add)).saturating_mul(self.element_bytes());
        // Levels are padded: on an H100, 64 MiB of them take 66.
        bytes.saturating_add(if levels > 1 { bytes / 32 } else { 0 })
    }

    fn element_bytes(self) -> u64 {
        let channels = u64::from(self.channels);
        // The values of `CUarray_format`.
        match self.format {
            0x03 | 0x0a | 0x20 => 4 * channels,
            0x02 | 0x09 | 0x10 | 0xc3..=0xc5 | 0xc9..=0xcb => 2 * channels,
            // These formats are compressed in blocks.
            0x91..=0x9e => 1,
            _ => channels,
        }
    }
}

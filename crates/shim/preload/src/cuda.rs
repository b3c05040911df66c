//! The part of `cuda.h` that the shim itself calls.

use alloc::format;
use alloc::string::String;
use core::ffi::{c_int, c_uint};

use crate::ffi::{Driver, Error, Result, import, output};

pub static CUDA: Driver = Driver::new(c"libcuda.so.1", NOT_SUPPORTED);

pub const INVALID_VALUE: Error = Error::new(1);
pub const OUT_OF_MEMORY: Error = Error::new(2);
pub const NOT_INITIALIZED: Error = Error::new(3);
pub const INVALID_DEVICE: Error = Error::new(101);
pub const OPERATING_SYSTEM: Error = Error::new(304);
pub const NOT_READY: Error = Error::new(600);
pub const NOT_PERMITTED: Error = Error::new(800);
pub const NOT_SUPPORTED: Error = Error::new(801);
pub const MPS_CONNECTION_FAILED: Error = Error::new(805);

/// A device's ordinal.
pub type Device = c_int;
pub type DevicePointer = u64;
/// An argument that fits a register, and that the shim only passes on.
pub type Opaque = usize;

macro_rules! handles {
    ($($name:ident),*) => {$(
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
        #[repr(transparent)]
        pub struct $name(usize);
    )*};
}

handles!(Context, Stream, Event, Pool);

/// `CUmemLocation`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Location {
    kind: c_int,
    id: c_int,
}

impl Location {
    /// `None` for host memory, whose `id` is a NUMA node.
    pub fn device(self) -> Option<Device> {
        const DEVICE: c_int = 1;
        const LOCALITY_DOMAIN: c_int = 6;
        match self.kind {
            DEVICE => Some(self.id),
            // The next byte says which part of the device.
            LOCALITY_DOMAIN => Some(self.id & 0xff),
            _ => None,
        }
    }
}

/// The start of both `CUmemAllocationProp` and `CUmemPoolProps`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Properties {
    pub kind: c_int,
    handle_types: c_int,
    pub location: Location,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub enum DeviceAttribute {
    Multiprocessors = 16,
    ThreadsPerMultiprocessor = 39,
    MpsEnabled = 133,
}

import! { CUDA:
    pub fn cuDeviceGetCount(out: &mut c_int);
    fn cuDeviceGetUuid(out: &mut [u8; 16], device: Device);
    fn cuDeviceGetUuid_v2(out: &mut [u8; 16], device: Device);
    fn cuDeviceGetAttribute(out: &mut c_int, attribute: DeviceAttribute, device: Device);
    pub fn cuDeviceTotalMem_v2(out: &mut u64, device: Device);
    fn cuDevicePrimaryCtxGetState(device: Device, flags: &mut c_uint, active: &mut c_int);
    pub fn cuDevicePrimaryCtxRelease_v2(device: Device);
    pub fn cuCtxDestroy_v2(context: Context);
    pub fn cuCtxGetCurrent(out: &mut Context);
    pub fn cuCtxGetDevice(out: &mut Device);
    fn cuCtxPushCurrent_v2(context: Context);
    fn cuCtxPopCurrent_v2(out: &mut Context);
    fn cuStreamGetCtx(stream: Stream, out: &mut Context);
    fn cuStreamIsCapturing(stream: Stream, out: &mut c_int);
    pub fn cuStreamSynchronize(stream: Stream);
    fn cuThreadExchangeStreamCaptureMode(mode: &mut c_int);
    pub fn cuEventCreate(out: &mut Event, flags: c_uint);
    pub fn cuEventRecord(event: Event, stream: Stream);
    pub fn cuEventQuery(event: Event);
    pub fn cuEventDestroy_v2(event: Event);
    pub fn cuMemAllocManaged(out: &mut DevicePointer, bytes: u64, flags: c_uint);
    pub fn cuMemFree_v2(pointer: DevicePointer);
    pub fn cuMemFreeAsync(pointer: DevicePointer, stream: Stream);
    pub fn cuDeviceGetMemPool(out: &mut Pool, device: Device);
    pub fn cuDeviceGetDefaultMemPool(out: &mut Pool, device: Device);
    pub fn cuMemPoolGetAttribute(pool: Pool, attribute: c_int, out: &mut u64);
    pub fn cuMemPoolTrimTo(pool: Pool, keep: u64);
    pub fn cuGraphUpload(graph: Opaque, stream: Stream);
    pub fn cuDeviceGetGraphMemAttribute(device: Device, attribute: c_int, out: &mut u64);
    pub fn cuDeviceGraphMemTrim(device: Device);
}

/// The device's UUID in NVML's notation. For a MIG instance, this is the UUID of its GPU.
pub fn uuid(device: Device) -> Result<String> {
    output(|out| cuDeviceGetUuid(out, device)).map(|bytes| notation("GPU", bytes))
}

/// The MIG instance's UUID in NVML's notation, if the device is one.
pub fn instance_uuid(device: Device) -> Option<String> {
    let own = output(|out| cuDeviceGetUuid_v2(out, device)).ok()?;
    (output(|out| cuDeviceGetUuid(out, device)) != Ok(own)).then(|| notation("MIG", own))
}

fn notation(kind: &str, bytes: [u8; 16]) -> String {
    let mut text = format!("{kind}-{:032x}", u128::from_be_bytes(bytes));
    for position in [24, 20, 16, 12] {
        text.insert(position, '-');
    }
    text
}

pub fn attribute(device: Device, attribute: DeviceAttribute) -> Result<u64> {
    let value = output(|out| cuDeviceGetAttribute(out, attribute, device))?;
    Ok(value.unsigned_abs().into())
}

pub fn has_primary_context(device: Device) -> Result<bool> {
    Ok(output(|active| cuDevicePrimaryCtxGetState(device, &mut 0, active))? != 0)
}

/// Runs the shim's own `calls` so that they do not invalidate a graph capture on another stream.
pub fn despite_capture<T>(calls: impl FnOnce() -> T) -> T {
    const RELAXED: c_int = 2;
    let mut mode = RELAXED;
    let exchanged = cuThreadExchangeStreamCaptureMode(&mut mode);
    let value = calls();
    let _ = exchanged.and_then(|()| cuThreadExchangeStreamCaptureMode(&mut mode));
    value
}

impl Stream {
    /// Translates the stream argument of a `_ptsz` function into one that other functions understand.
    pub fn or_per_thread(self) -> Self {
        const PER_THREAD: Stream = Stream(2);
        if self.0 == 0 { PER_THREAD } else { self }
    }

    /// Whether work for this stream is being recorded rather than run. If the driver cannot say,
    /// it will refuse the work too.
    pub fn is_capturing(self) -> bool {
        output(|status| cuStreamIsCapturing(self, status)) != Ok(0)
    }

    /// The stream's device, which need not be that of the current context.
    pub fn device(self) -> Result<Device> {
        cuCtxPushCurrent_v2(output(|out| cuStreamGetCtx(self, out))?)?;
        let device = output(cuCtxGetDevice);
        output(cuCtxPopCurrent_v2).and(device)
    }
}

//! The part of `nvml.h` that the shim itself calls.

use alloc::ffi::CString;
use alloc::string::String;
use alloc::vec;
use alloc::vec::Vec;
use core::ffi::{CStr, c_char, c_uint};

use crate::ffi::{Driver, Error, Result, import, output};

pub static NVML: Driver = Driver::new(c"libnvidia-ml.so.1", FUNCTION_NOT_FOUND);

pub const NOT_SUPPORTED: Error = Error::new(3);
const FUNCTION_NOT_FOUND: Error = Error::new(13);
pub const UNKNOWN: Error = Error::new(999);

/// This is far more processes than fit on a GPU.
const MOST_PROCESSES: c_uint = 1024;

#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Device(usize);

/// `nvmlProcessInfo_v2_t`. Early r535 drivers gave its successor another size.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Process {
    /// This is in the caller's PID namespace on driver 580, and in the host's on older drivers.
    pub pid: u32,
    pub bytes: u64,
    pub instances: [u32; 2],
}

/// `nvmlMemory_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Memory {
    pub total: u64,
    pub free: u64,
    pub used: u64,
}

import! { NVML:
    fn nvmlInit_v2();
    fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, out: &mut Device);
    fn nvmlDeviceGetUUID(device: Device, out: &mut [u8; 96], length: c_uint);
    fn nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instance: Device, out: &mut Device);
    fn nvmlDeviceGetMemoryInfo(device: Device, out: &mut Memory);
    fn nvmlDeviceGetComputeRunningProcesses_v2(device: Device, count: &mut c_uint, out: *mut Process);
    fn nvmlDeviceGetMPSComputeRunningProcesses_v2(device: Device, count: &mut c_uint, out: *mut Process);
}

impl Device {
    /// Loads NVML, and keeps it initialised for the life of the process.
    pub fn open(uuid: &str) -> Result<Self> {
        NVML.pin();
        nvmlInit_v2()?;
        let uuid = CString::new(uuid).map_err(|_| UNKNOWN)?;
        output(|out| nvmlDeviceGetHandleByUUID(uuid.as_ptr(), out))
    }

    /// The GPU's UUID. For a MIG instance, this is the UUID of its GPU.
    pub fn gpu_uuid(self) -> Result<String> {
        match self.uuid()? {
            uuid if !uuid.starts_with("MIG-") => Ok(uuid),
            _ => output(|out| nvmlDeviceGetDeviceHandleFromMigDeviceHandle(self, out))?.uuid(),
        }
    }

    fn uuid(self) -> Result<String> {
        let mut buffer = [0; 96];
        nvmlDeviceGetUUID(self, &mut buffer, 96)?;
        let uuid = CStr::from_bytes_until_nul(&buffer).map_err(|_| UNKNOWN)?;
        Ok(uuid.to_string_lossy().into())
    }

    /// The bytes that are free on the card itself.
    pub fn free(self) -> Result<u64> {
        output(|out| nvmlDeviceGetMemoryInfo(self, out)).map(|memory| memory.free)
    }

    /// The GPU's MPS clients, or else its ordinary processes.
    pub fn processes(self, mps: bool) -> Result<Vec<Process>> {
        let list = match mps {
            true => nvmlDeviceGetMPSComputeRunningProcesses_v2,
            false => nvmlDeviceGetComputeRunningProcesses_v2,
        };
        let mut count = MOST_PROCESSES;
        let mut processes = vec![Process::default(); count as usize];
        list(self, &mut count, processes.as_mut_ptr())?;
        processes.truncate(count as usize);
        // NVML uses this value for "not available".
        processes.retain(|process| process.bytes != u64::MAX);
        Ok(processes)
    }
}

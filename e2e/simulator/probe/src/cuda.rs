//! The few calls of CUDA's driver API that the probe makes, behind safe methods.

use std::convert::Infallible;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::time::Duration;
use std::{ptr, thread};

use anyhow::{Context, Result};
use libloading::Library;
use uuid::Uuid;

const OUT_OF_MEMORY: c_uint = 2;
const KERNEL: &str = concat!(include_str!("../pause.ptx"), "\0");

#[derive(Clone, Copy)]
pub enum Attribute {
    MultiprocessorCount = 16,
    MpsEnabled = 133,
}

/// Calls the named function, whose parameters are listed with their types, and yields its status.
macro_rules! status {
    ($cuda:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        type Function = unsafe extern "C" fn($($type),*) -> c_uint;
        // SAFETY: each use gives the signature in `cuda.h`, and points only at live locals.
        unsafe { $cuda.0.get::<Function>(stringify!($name).as_bytes())?($($argument),*) }
    }};
}

/// Like `status!`, but returns early unless the call succeeds.
macro_rules! call {
    ($cuda:expr, $name:ident $arguments:tt) => {
        $cuda.check(stringify!($name), status!($cuda, $name $arguments))?
    };
}

#[derive(Debug, thiserror::Error)]
#[error("{function}: {name}")]
pub struct Failure {
    function: &'static str,
    pub code: c_uint,
    name: String,
}

pub struct Cuda(Library);

#[derive(Clone, Copy)]
pub struct Device(c_int);

impl Cuda {
    /// The library is never unloaded, because the real one keeps threads running.
    pub fn init() -> Result<&'static Self> {
        // SAFETY: NVIDIA's library is made to be loaded this way; the CUDA runtime does the same.
        let library = unsafe { Library::new("libcuda.so.1") }.context("loading CUDA")?;
        let cuda = Box::leak(Box::new(Self(library)));
        call!(cuda, cuInit(0 => c_uint));
        Ok(cuda)
    }

    pub fn devices(&self) -> Result<Vec<Device>> {
        let mut count = 0;
        call!(self, cuDeviceGetCount(&mut count => *mut c_int));
        let get = |ordinal| {
            let mut device = 0;
            call!(self, cuDeviceGet(&mut device => *mut c_int, ordinal => c_int));
            Ok(Device(device))
        };
        (0..count).map(get).collect()
    }

    pub fn name(&self, device: Device) -> Result<String> {
        let mut name = [0; 256];
        call!(self, cuDeviceGetName(&mut name => *mut [u8; 256], 256 => c_int, device.0 => c_int));
        Ok(CStr::from_bytes_until_nul(&name)?.to_str()?.to_owned())
    }

    /// In NVML's notation.
    pub fn uuid(&self, device: Device) -> Result<String> {
        let mut bytes = [0; 16];
        call!(self, cuDeviceGetUuid_v2(&mut bytes => *mut [u8; 16], device.0 => c_int));
        let kind = if self.name(device)?.contains(" MIG ") {
            "MIG"
        } else {
            "GPU"
        };
        Ok(format!("{kind}-{}", Uuid::from_bytes(bytes)))
    }

    pub fn attribute(&self, device: Device, attribute: Attribute) -> Result<c_int> {
        let (mut value, attribute) = (0, attribute as c_int);
        call!(self, cuDeviceGetAttribute(&mut value => *mut c_int, attribute => c_int, device.0 => c_int));
        Ok(value)
    }

    /// Makes the device's primary context current. It lasts until the process exits.
    pub fn enter(&self, device: Device) -> Result<()> {
        let mut context = ptr::null_mut();
        call!(self, cuDevicePrimaryCtxRetain(&mut context => *mut *mut c_void, device.0 => c_int));
        call!(self, cuCtxSetCurrent(context => *mut c_void));
        Ok(())
    }

    /// The current context's free and total bytes.
    pub fn memory(&self) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        call!(self, cuMemGetInfo_v2(&mut free => *mut usize, &mut total => *mut usize));
        Ok((free, total))
    }

    /// Allocates in the current context, for good. `false` means out of memory.
    pub fn allocate(&self, bytes: usize) -> Result<bool> {
        let mut address = 0;
        match status!(self, cuMemAlloc_v2(&mut address => *mut u64, bytes => usize)) {
            OUT_OF_MEMORY => Ok(false),
            status => self.check("cuMemAlloc_v2", status).map(|()| true),
        }
    }

    /// Queues kernels in the current context as fast as it takes them, and waits for the last.
    pub fn run_kernels(&self, count: u64, microseconds: u32) -> Result<()> {
        let kernel = self.load_kernel()?;
        (0..count).try_for_each(|_| self.launch(kernel, microseconds))?;
        call!(self, cuCtxSynchronize());
        Ok(())
    }

    /// Queues work twice as fast as it can run, so that some is always in flight.
    pub fn run_until_error(&self) -> Result<Infallible> {
        let kernel = self.load_kernel()?;
        loop {
            self.launch(kernel, 200_000)?;
            thread::sleep(Duration::from_millis(100));
        }
    }

    fn load_kernel(&self) -> Result<usize> {
        let (mut module, mut kernel) = (0, 0);
        call!(self, cuModuleLoadData(&mut module => *mut usize, KERNEL.as_ptr() => *const u8));
        let name = c"pause".as_ptr();
        call!(self, cuModuleGetFunction(&mut kernel => *mut usize, module => usize, name => *const c_char));
        Ok(kernel)
    }

    fn launch(&self, kernel: usize, mut microseconds: u32) -> Result<()> {
        let mut arguments = [&raw mut microseconds];
        call!(self, cuLaunchKernel(
            kernel => usize,
            1 => c_uint, 1 => c_uint, 1 => c_uint,
            1 => c_uint, 1 => c_uint, 1 => c_uint,
            0 => c_uint, 0 => usize, arguments.as_mut_ptr() => *mut *mut u32, 0 => usize
        ));
        Ok(())
    }

    fn check(&self, function: &'static str, code: c_uint) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let mut text = ptr::null();
        let name = match status!(self, cuGetErrorName(code => c_uint, &mut text => *mut *const c_char))
        {
            // SAFETY: on success, CUDA has pointed `text` at a static C string.
            0 => unsafe { CStr::from_ptr(text) }
                .to_string_lossy()
                .into_owned(),
            _ => format!("error {code}"),
        };
        Err(Failure {
            function,
            code,
            name,
        }
        .into())
    }
}

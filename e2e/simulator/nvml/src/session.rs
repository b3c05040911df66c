//! The library's one connection to the driver, counted as `nvmlInit` and `nvmlShutdown` are. After
//! the driver is unloaded, every call fails until the count has fallen to zero and risen again.

use std::ffi::c_uint;
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use nvidia_sim_protocol::{Driver, Gpu, Refusal};
use nvml_wrapper_sys::bindings::nvmlDevice_t;

pub type Status = c_uint;

/// The values of `nvmlReturn_t`.
pub enum Error {
    Uninitialized = 1,
    InvalidArgument = 2,
    NotSupported = 3,
    NoPermission = 4,
    NotFound = 6,
    InsufficientSize = 7,
    DriverNotLoaded = 9,
    ArgumentVersionMismatch = 25,
    Unknown = 999,
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::NotLoaded => Self::DriverNotLoaded,
            Refusal::NoPermission => Self::NoPermission,
            Refusal::NotSupported => Self::NotSupported,
            _ => Self::Unknown,
        }
    }
}

pub struct Session {
    pub driver: Driver,
    /// The node's index of each GPU that this process sees. NVML numbers those from zero.
    visible: Vec<usize>,
    users: usize,
}

impl Session {
    pub fn gpus(&mut self) -> Result<Vec<Gpu>, Error> {
        let mut gpus = self.driver.state()?.gpus;
        gpus.retain(|gpu| self.visible.contains(&gpu.index));
        Ok(gpus)
    }

    pub fn gpu(&mut self, device: nvmlDevice_t) -> Result<Gpu, Error> {
        let gpu = self.gpus()?.into_iter().nth(position(device));
        gpu.ok_or(Error::InvalidArgument)
    }
}

/// A handle is a position plus one, so that none is null.
pub fn handle(position: usize) -> nvmlDevice_t {
    ptr::without_provenance_mut(position + 1)
}

pub fn position(device: nvmlDevice_t) -> usize {
    device.addr().wrapping_sub(1)
}

fn lock() -> MutexGuard<'static, Option<Session>> {
    static SESSION: Mutex<Option<Session>> = Mutex::new(None);
    SESSION.lock().unwrap_or_else(PoisonError::into_inner)
}

fn status(result: Result<(), Error>) -> Status {
    result.map_or_else(|error| error as Status, |()| 0)
}

fn open() -> Result<Session, Error> {
    let mut driver = Driver::open()?;
    let visible = driver.visible_gpus()?.iter().map(|gpu| gpu.index).collect();
    Ok(Session {
        driver,
        visible,
        users: 1,
    })
}

pub fn init() -> Status {
    match &mut *lock() {
        Some(session) => {
            session.users += 1;
            0
        }
        slot => status(open().map(|session| *slot = Some(session))),
    }
}

pub fn shutdown() -> Status {
    match &mut *lock() {
        None => return Error::Uninitialized as Status,
        Some(session) if session.users > 1 => session.users -= 1,
        slot => *slot = None,
    }
    0
}

pub fn with(call: impl FnOnce(&mut Session) -> Result<(), Error>) -> Status {
    status(lock().as_mut().ok_or(Error::Uninitialized).and_then(call))
}

pub fn with_gpu(device: nvmlDevice_t, call: impl FnOnce(Gpu) -> Result<(), Error>) -> Status {
    with(|session| call(session.gpu(device)?))
}

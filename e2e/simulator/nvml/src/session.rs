//! The library's connection to the driver, counted as `nvmlInit` and `nvmlShutdown` are. After
//! the driver is unloaded, every call fails until the count has fallen to zero and risen again.

use std::any::type_name;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nvidia_sim_protocol::{Device, Driver, Failure, Gpu, Request, State, access};
use nvml_wrapper_sys::bindings::nvmlDevice_t;
use serde::de::DeserializeOwned;

use crate::error::{Error, Status, status};
use crate::handle::Handle;

/// With the number of its users.
static SESSION: Mutex<Option<(Arc<Session>, usize)>> = Mutex::new(None);

pub struct Session {
    driver: Mutex<Driver>,
    /// The node's index of each GPU that this process sees. NVML numbers those from zero.
    visible: Vec<usize>,
}

impl Session {
    pub fn call<T: DeserializeOwned>(&self, request: &Request) -> Result<T, Error> {
        Ok(lock(&self.driver).call(request)?)
    }

    /// Uses a connection of its own, so that other threads' calls go on meanwhile.
    pub fn call_slowly<T: DeserializeOwned>(&self, request: &Request) -> Result<T, Error> {
        Ok(Driver::open()?.call(request)?)
    }

    /// Fails, or hangs, if `nvidia-sim nvml` has named this call.
    fn enter(&self, call: &str) -> Result<(), Status> {
        match self.call::<Option<Failure>>(&Request::EnterNvml(call.into())) {
            Ok(failure) => failure.map_or(Ok(()), |failure| Err(failure as Status)),
            Err(error) => Err(error as Status),
        }
    }

    pub fn state(&self) -> Result<State, Error> {
        self.call(&Request::State)
    }

    pub fn gpus(&self) -> Result<Vec<Gpu>, Error> {
        let mut gpus = self.state()?.gpus;
        gpus.retain(|gpu| self.visible.contains(&gpu.index));
        gpus.iter_mut().for_each(access::hide_closed_instances);
        Ok(gpus)
    }

    /// The GPU that any kind of handle is on, once any change to its MIG has been made.
    pub fn parent(&self, handle: Handle) -> Result<Gpu, Error> {
        let read = || (self.gpus()?.into_iter().nth(handle.position)).ok_or(Error::InvalidArgument);
        let mut gpu = read()?;
        if gpu.mig.changing {
            self.call_slowly::<()>(&Request::AwaitMig { gpu: gpu.index })?;
            gpu = read()?;
        }
        (!gpu.health.lost).then_some(gpu).ok_or(Error::GpuIsLost)
    }

    /// For the calls that take no MIG device.
    pub fn gpu(&self, device: nvmlDevice_t) -> Result<Gpu, Error> {
        match Handle::of(device) {
            Handle { gi: Some(_), .. } => Err(Error::NotSupported),
            handle => self.parent(handle),
        }
    }

    /// A GPU or a MIG device, with the GPU that it is on.
    pub fn device(&self, device: nvmlDevice_t) -> Result<(Gpu, Device), Error> {
        let handle = Handle::of(device);
        let gpu = self.parent(handle)?;
        let device = match handle.gi {
            Some(_) => gpu.device(Some(handle.instance()?)),
            None => Some(gpu.whole()),
        };
        Ok((gpu, device.ok_or(Error::InvalidArgument)?))
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn open() -> Result<Session, Error> {
    let mut driver = Driver::open()?;
    let visible = driver.visible_gpus()?.iter().map(|gpu| gpu.index).collect();
    let driver = Mutex::new(driver);
    Ok(Session { driver, visible })
}

pub fn init() -> Status {
    match &mut *lock(&SESSION) {
        Some((_, users)) => {
            *users += 1;
            0
        }
        slot => {
            let session = open().map_err(|error| error as Status);
            match session.and_then(|session| session.enter("nvmlInit_v2").map(|()| session)) {
                Ok(session) => *slot = Some((Arc::new(session), 1)),
                Err(status) => return status,
            }
            0
        }
    }
}

pub fn shutdown() -> Status {
    match &mut *lock(&SESSION) {
        None => return Error::Uninitialized as Status,
        Some((_, users @ 2..)) => *users -= 1,
        slot => *slot = None,
    }
    0
}

pub fn with<F: FnOnce(&Session) -> Result<(), Error>>(call: F) -> Status {
    answer(exporter::<F>(), call)
}

pub fn with_gpu<F: FnOnce(Gpu) -> Result<(), Error>>(device: nvmlDevice_t, call: F) -> Status {
    answer(exporter::<F>(), |session| call(session.gpu(device)?))
}

/// The exported function in which the closure `F` is written. A closure's type is named after it.
pub fn exporter<F>() -> &'static str {
    let mut path = type_name::<F>().rsplit("::");
    path.find(|name| name.starts_with("nvml"))
        .unwrap_or_default()
}

pub fn answer(name: &str, call: impl FnOnce(&Session) -> Result<(), Error>) -> Status {
    let Some((session, _)) = lock(&SESSION).clone() else {
        return Error::Uninitialized as Status;
    };
    let failure = session.enter(name).err();
    failure.unwrap_or_else(|| status(call(&session)))
}

pub fn require_admin() -> Result<(), Error> {
    access::is_admin().then_some(()).ok_or(Error::NoPermission)
}

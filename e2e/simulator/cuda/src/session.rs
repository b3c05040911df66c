//! What `cuInit` sets up: the GPUs this process sees, its MPS server if it has one, and its
//! contexts and allocations.

use std::collections::BTreeMap;
use std::fs::File;

use nvidia_sim_protocol::mps::{self, Admission, Role};
use nvidia_sim_protocol::{Channel, Driver, Gpu, MpsClient, Request, access};

use crate::error::Error;

/// Device pointers start here, so that none is null or looks like a small number.
const FIRST_ADDRESS: u64 = 0x7f00_0000_0000;
const ALIGNMENT: u64 = 256;

pub struct Session {
    driver: Driver,
    /// By ordinal.
    gpus: Vec<Gpu>,
    mps: Option<Mps>,
    /// How often each ordinal's primary context is retained.
    retained: BTreeMap<usize, usize>,
    /// The ordinal and size behind each device pointer.
    allocations: BTreeMap<u64, (usize, u64)>,
    next_address: u64,
}

struct Mps {
    admission: Admission,
    /// The daemon counts this process as a client while this stays open.
    _daemon: Channel,
}

impl Mps {
    /// A daemon that cannot be reached is not an error: the process runs on its own, unlimited.
    fn join() -> Result<Option<Self>, Error> {
        let Ok(mut daemon) = mps::connect(&mps::pipe_directory(), &Role::Client) else {
            return Ok(None);
        };
        let admission: Option<Admission> = daemon.receive().ok().flatten();
        let admission = admission.ok_or(Error::MpsConnectionFailed)?;
        File::open(&admission.server.shared_memory).map_err(|_| Error::MpsConnectionFailed)?;
        Ok(Some(Self {
            admission,
            _daemon: daemon,
        }))
    }
}

impl Session {
    pub fn open() -> Result<Self, Error> {
        let mut driver = Driver::open().map_err(|_| Error::NoDevice)?;
        let visible = driver.visible_gpus()?;
        if !access::can_open_uvm() {
            return Err(Error::Unknown);
        }
        // The real library fails only once it has PTX to compile, but this one never will have.
        if !access::can_load_compilers() {
            return Err(Error::JitCompilerNotFound);
        }

        let mut mps = Mps::join()?;
        let gpus = access::narrowed_by_environment(match &mps {
            Some(mps) => {
                let served = mps.admission.server.gpus.iter();
                served
                    .filter_map(|uuid| access::find(&visible, uuid).cloned())
                    .collect()
            }
            None => access::in_cuda_order(visible),
        });
        if gpus.is_empty() {
            return Err(Error::NoDevice);
        }
        if let Some(mps) = &mut mps {
            mps.admission.limits.lower_by_environment(&gpus);
        }
        Ok(Self {
            driver,
            gpus,
            mps,
            retained: BTreeMap::new(),
            allocations: BTreeMap::new(),
            next_address: FIRST_ADDRESS,
        })
    }

    pub fn gpu_count(&self) -> usize {
        self.gpus.len()
    }

    pub fn gpu(&self, ordinal: usize) -> Result<&Gpu, Error> {
        self.gpus.get(ordinal).ok_or(Error::InvalidDevice)
    }

    pub fn uses_mps(&self) -> bool {
        self.mps.is_some()
    }

    /// A thread limit shows as fewer multiprocessors, which the hardware hands out in pairs.
    pub fn multiprocessors(&self, ordinal: usize) -> Result<u32, Error> {
        let all = self.gpu(ordinal)?.model.spec().multiprocessors;
        let Some(mps) = &self.mps else { return Ok(all) };
        let allowed = f64::from(all) * mps.admission.limits.active_thread_percentage / 100.0;
        let pairs = (1..=all / 2).rfind(|pairs| f64::from(pairs * 2) <= allowed);
        Ok(pairs.unwrap_or(1) * 2)
    }

    pub fn has_context(&self, ordinal: usize) -> bool {
        self.retained.contains_key(&ordinal)
    }

    pub fn retain_context(&mut self, ordinal: usize) -> Result<(), Error> {
        if !self.has_context(ordinal) {
            let gpu = self.gpu(ordinal)?;
            let mps = self.mps.as_ref().map(|Mps { admission, .. }| MpsClient {
                server: admission.server.pid,
                memory_limit_mib: admission
                    .limits
                    .pinned_memory_limits_mib
                    .get(&gpu.uuid)
                    .copied(),
            });
            let gpu = gpu.index;
            self.driver.call::<()>(&Request::OpenContext { gpu, mps })?;
        }
        *self.retained.entry(ordinal).or_default() += 1;
        Ok(())
    }

    pub fn release_context(&mut self, ordinal: usize) -> Result<(), Error> {
        let gpu = self.gpu(ordinal)?.index;
        let count = self
            .retained
            .get_mut(&ordinal)
            .ok_or(Error::InvalidContext)?;
        *count -= 1;
        if *count == 0 {
            self.retained.remove(&ordinal);
            self.allocations.retain(|_, (owner, _)| *owner != ordinal);
            self.driver.call::<()>(&Request::CloseContext { gpu })?;
        }
        Ok(())
    }

    pub fn allocate(&mut self, ordinal: usize, bytes: u64) -> Result<u64, Error> {
        if bytes == 0 {
            return Err(Error::InvalidValue);
        }
        let gpu = self.gpu(ordinal)?.index;
        self.driver.call::<()>(&Request::Allocate { gpu, bytes })?;
        let address = self.next_address;
        self.next_address += bytes.next_multiple_of(ALIGNMENT);
        self.allocations.insert(address, (ordinal, bytes));
        Ok(address)
    }

    pub fn free(&mut self, address: u64) -> Result<(), Error> {
        let (ordinal, bytes) = self
            .allocations
            .remove(&address)
            .ok_or(Error::InvalidValue)?;
        let gpu = self.gpu(ordinal)?.index;
        Ok(self.driver.call(&Request::Free { gpu, bytes })?)
    }

    pub fn available(&mut self, ordinal: usize) -> Result<u64, Error> {
        let gpu = self.gpu(ordinal)?.index;
        Ok(self.driver.call(&Request::Available { gpu })?)
    }
}

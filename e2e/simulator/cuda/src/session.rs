//! What `cuInit` sets up: the GPUs this process sees, its MPS server if it has one, and a
//! place for what each family of calls keeps.

use std::fs::File;

use nvidia_sim_protocol::mps::{self, Admission, Role};
use nvidia_sim_protocol::{Channel, Device, Driver, Fabric, MpsClient, Request, Target, access};
use serde::de::DeserializeOwned;

use crate::error::Error;
use crate::{Handle, capture, contexts, graphs, memory, pools, streams, virtual_memory};

/// Device pointers start here, so that none is null or looks like a small number.
const FIRST_ADDRESS: u64 = 0x7f00_0000_0000;
const ALIGNMENT: u64 = 512;

pub struct Session {
    driver: Driver,
    /// By ordinal.
    gpus: Vec<Device>,
    mps: Option<Mps>,
    pub contexts: contexts::State,
    pub memory: memory::State,
    pub pools: pools::State,
    pub virtual_memory: virtual_memory::State,
    pub streams: streams::State,
    pub capture: capture::State,
    pub graphs: graphs::State,
    next_address: u64,
}

struct Mps {
    admission: Admission,
    /// The daemon counts this process as a client while this stays open.
    _daemon: Channel,
}

impl Mps {
    /// A daemon that cannot be reached is not an error: the process runs on its own, unlimited.
    fn join(driver: &mut Driver) -> Result<Option<Self>, Error> {
        let Ok(mut daemon) = mps::connect(&mps::pipe_directory(), &Role::Client) else {
            return Ok(None);
        };
        let admission: Option<Admission> = daemon.receive().ok().flatten();
        let admission = admission.ok_or(Error::MpsConnectionFailed)?;
        if let Some(file) = &admission.server.shared_memory {
            File::open(file).map_err(|_| Error::MpsConnectionFailed)?;
        }
        if driver.state()?.is_faulted(admission.server.pid) {
            return Err(Error::MpsServerNotReady);
        }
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
        if visible.iter().any(|gpu| gpu.health.fabric != Fabric::Ready) {
            return Err(Error::SystemNotReady);
        }
        let visible = access::in_cuda_order(visible);
        if !access::can_open_uvm() {
            return Err(Error::Unknown);
        }
        // The real library fails only once it has PTX to compile, but this one never will have.
        if !access::can_load_compilers() {
            return Err(Error::JitCompilerNotFound);
        }

        let mut mps = Mps::join(&mut driver)?;
        let gpus = access::narrowed_by_environment(match &mps {
            Some(mps) => {
                let served = mps.admission.server.gpus.iter();
                served
                    .filter_map(|uuid| access::find(&visible, uuid).cloned())
                    .collect()
            }
            None => visible,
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
            contexts: Default::default(),
            memory: Default::default(),
            pools: Default::default(),
            virtual_memory: Default::default(),
            streams: Default::default(),
            capture: Default::default(),
            graphs: Default::default(),
            next_address: FIRST_ADDRESS,
        })
    }

    pub fn gpu_count(&self) -> usize {
        self.gpus.len()
    }

    pub fn gpu(&self, ordinal: usize) -> Result<&Device, Error> {
        self.gpus.get(ordinal).ok_or(Error::InvalidDevice)
    }

    pub fn uses_mps(&self) -> bool {
        self.mps.is_some()
    }

    /// A thread limit shows as fewer multiprocessors, which the hardware hands out in pairs.
    pub fn multiprocessors(&self, ordinal: usize) -> Result<u32, Error> {
        let all = self.gpu(ordinal)?.multiprocessors;
        let Some(mps) = &self.mps else { return Ok(all) };
        let allowed = f64::from(all) * mps.admission.limits.active_thread_percentage / 100.0;
        let pairs = (1..=all / 2).rfind(|pairs| f64::from(pairs * 2) <= allowed);
        Ok(pairs.unwrap_or(1) * 2)
    }

    /// A number that is no other handle.
    pub fn new_handle(&mut self) -> Handle {
        self.new_address(1)
    }

    pub fn new_address(&mut self, bytes: u64) -> u64 {
        let address = self.next_address;
        self.next_address += bytes.next_multiple_of(ALIGNMENT);
        address
    }

    /// Sends the module a request about the GPU with this ordinal.
    pub fn call<T: DeserializeOwned>(
        &mut self,
        ordinal: usize,
        request: impl FnOnce(Target) -> Request,
    ) -> Result<T, Error> {
        let request = request(self.gpu(ordinal)?.target);
        Ok(self.driver.call(&request)?)
    }

    /// Fails once the MPS server has died, faulted or terminated this client.
    pub fn check_mps(&mut self, ordinal: usize) -> Result<(), Error> {
        if self.uses_mps() {
            self.call::<u64>(ordinal, |gpu| Request::Backlog { gpu })?;
        }
        Ok(())
    }

    pub fn mps_client(&self, ordinal: usize) -> Option<MpsClient> {
        let Admission { server, limits } = &self.mps.as_ref()?.admission;
        let limit = (limits.pinned_memory_limits_mib).get(&self.gpus.get(ordinal)?.uuid);
        Some(MpsClient {
            server: server.pid,
            memory_limit_mib: limit.copied(),
        })
    }
}

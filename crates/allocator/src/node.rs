//! What is booked on a node's GPUs, and the rules that no booking may break.

use aliquot_api::{Booking, Bytes, Driver, Gpu, GpuUuid, GrantedRequest, Inventory, Mode, Percent};

/// The most requests on one GPU. An MPS server takes no more clients than this.
pub(crate) const MAX_REQUESTS: u32 = 48;

/// A node's GPUs, and what is booked on each.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub(crate) driver: Option<Driver>,
    pub(crate) gpus: Vec<Gpu>,
    /// In step with `gpus`. Apart from them, so that a search copies only this.
    pub(crate) loads: Vec<Load>,
}

/// What is booked on one GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Load {
    /// `None` while the GPU is idle.
    pub mode: Option<Mode>,
    pub memory: Bytes,
    pub compute: u32,
    pub requests: u32,
}

/// Why a request cannot be added to what a node holds.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Conflict {
    #[error("the node has no GPU {0}")]
    NoSuchGpu(GpuUuid),
    #[error("{0} is in use in another mode")]
    Mode(GpuUuid),
    #[error("{gpu} has {free} free, but the claim was granted {wanted}")]
    Memory {
        gpu: GpuUuid,
        free: Bytes,
        wanted: Bytes,
    },
    #[error("{gpu} has {free}% of its compute free, but the claim was granted {wanted}%")]
    Compute {
        gpu: GpuUuid,
        free: u32,
        wanted: u32,
    },
}

impl Node {
    /// A node on which `held` is booked. What is held counts even if it breaks the rules.
    pub fn new<'a>(
        inventory: &Inventory,
        held: impl IntoIterator<Item = &'a GrantedRequest>,
    ) -> Self {
        let mut node = Self {
            driver: inventory.driver.clone(),
            gpus: inventory.gpus.clone(),
            loads: vec![Load::default(); inventory.gpus.len()],
        };
        held.into_iter().for_each(|request| node.add(request));
        node
    }

    /// Books all of `requests`, or none if that would overbook a GPU or mix its modes.
    pub fn book(&mut self, requests: &[GrantedRequest]) -> Result<(), Conflict> {
        let mut booked = self.clone();
        for request in requests {
            booked.check(request)?;
            booked.add(request);
        }
        *self = booked;
        Ok(())
    }

    pub fn gpu(&self, uuid: &GpuUuid) -> Option<&Gpu> {
        self.position(uuid).map(|at| &self.gpus[at])
    }

    pub(crate) fn position(&self, uuid: &GpuUuid) -> Option<usize> {
        self.gpus.iter().position(|gpu| gpu.uuid == *uuid)
    }

    fn check(&self, request: &GrantedRequest) -> Result<(), Conflict> {
        let mode = request.mode();
        for (uuid, booking) in &request.gpus {
            let gpu = uuid.clone();
            let Some(at) = self.position(uuid) else {
                return Err(Conflict::NoSuchGpu(gpu));
            };
            let load = &self.loads[at];
            if (load.mode.as_ref()).is_some_and(|held| *held != mode || mode == Mode::Whole) {
                return Err(Conflict::Mode(gpu));
            }
            let (free, wanted) = (load.free_memory(&self.gpus[at]), booking.memory);
            if wanted > free {
                return Err(Conflict::Memory { gpu, free, wanted });
            }
            let (free, wanted) = (load.free_compute(), booking.compute.map_or(0, Percent::get));
            if wanted > free {
                return Err(Conflict::Compute { gpu, free, wanted });
            }
        }
        Ok(())
    }

    fn add(&mut self, request: &GrantedRequest) {
        for (uuid, booking) in &request.gpus {
            if let Some(at) = self.position(uuid) {
                self.loads[at].add(request, booking);
            }
        }
    }
}

impl Load {
    pub fn add(&mut self, request: &GrantedRequest, booking: &Booking) {
        self.mode.get_or_insert_with(|| request.mode());
        self.memory = self.memory + booking.memory;
        self.compute += booking.compute.map_or(0, Percent::get);
        self.requests += 1;
    }

    pub fn free_memory(&self, gpu: &Gpu) -> Bytes {
        gpu.bookable_memory.saturating_sub(self.memory)
    }

    pub fn free_compute(&self) -> u32 {
        Percent::ALL.get().saturating_sub(self.compute)
    }
}

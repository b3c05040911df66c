//! Whether one GPU can take one request, and what the request would then hold of it.

use aliquot_api::{
    Booking, Driver, Gpu, GrantedRequest, Mode, MpsSettings, Percent, Sharing, Strategy,
};

use crate::Want;
use crate::node::{Load, MAX_REQUESTS};

/// Before Volta, MPS has no memory limit and its clients share one address space.
const FIRST_MPS_COMPUTE_CAPABILITY: u64 = 7;

/// The first driver branch that is taken to have a multi-user MPS server. 550 has none.
const FIRST_MULTI_USER_BRANCH: u64 = 570;

/// Why a GPU cannot take a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub(crate) enum Misfit {
    #[error("in MIG mode")]
    Mig,
    #[error("without MPS (it needs Volta or later, and the driver's MPS programs)")]
    NoMps,
    #[error("without multi-user MPS (it needs driver {FIRST_MULTI_USER_BRANCH} or later)")]
    NoMultiUser,
    #[error("too small")]
    TooSmall,
    #[error("on which the share is smaller than its MPS memory limit")]
    LimitAboveShare,
    #[error("already held by the same container")]
    Excluded,
    #[error("in use")]
    InUse,
    #[error("shared in another mode")]
    OtherMode,
    #[error("under an MPS daemon for another namespace, user or set of GPUs")]
    OtherDaemon,
    #[error("with the most claims that a GPU takes ({MAX_REQUESTS})")]
    Crowded,
    #[error("short of memory")]
    Memory,
    #[error("short of compute")]
    Compute,
}

/// A request, ready to be tried on many GPUs.
pub(crate) struct Fitting<'a> {
    pub want: &'a Want,
    sharing: Sharing,
}

impl<'a> Fitting<'a> {
    pub fn new(want: &'a Want) -> Self {
        let sharing = want.sharing();
        Self { want, sharing }
    }

    pub fn mps(&self) -> Option<&'a MpsSettings> {
        match &self.want.demand.strategy {
            Strategy::Mps(settings) => Some(settings),
            Strategy::TimeSlicing(_) => None,
        }
    }

    /// Whether the request could be added to `load`.
    pub fn fits(&self, driver: Option<&Driver>, gpu: &Gpu, load: &Load) -> Result<(), Misfit> {
        self.suits(driver, gpu)?;
        let Some(share) = self.want.demand.share else {
            return ensure(load.mode.is_none(), Misfit::InUse);
        };
        let memory = share.memory.on(gpu.bookable_memory);
        ensure(memory <= gpu.bookable_memory, Misfit::TooSmall)?;
        let limit = self.mps().and_then(|mps| mps.memory_limit);
        ensure(
            limit.is_none_or(|limit| limit <= memory) || self.has_own_limits(),
            Misfit::LimitAboveShare,
        )?;

        let Some(mode) = &load.mode else {
            return Ok(());
        };
        self.joins(mode)?;
        ensure(share.compute != Some(Percent::ALL), Misfit::InUse)?;
        ensure(load.requests < MAX_REQUESTS, Misfit::Crowded)?;
        ensure(memory <= load.free_memory(gpu), Misfit::Memory)?;
        // A share that books no compute still needs some to be left.
        let compute = share.compute.map_or(1, Percent::get);
        ensure(compute <= load.free_compute(), Misfit::Compute)
    }

    /// Whether the request sets a memory limit for some GPU in particular.
    pub fn has_own_limits(&self) -> bool {
        self.mps().is_some_and(|mps| {
            !mps.memory_limit_by_index.is_empty() || !mps.memory_limit_by_uuid.is_empty()
        })
    }

    /// The request on `gpus`. `None` if they lack one that it names, or do not suit its limits.
    pub fn grant(&self, mut gpus: Vec<&Gpu>) -> Option<GrantedRequest> {
        gpus.sort_by_key(|gpu| &gpu.uuid);
        let mut named = self
            .mps()
            .into_iter()
            .flat_map(|mps| mps.memory_limit_by_uuid.keys());
        if !named.all(|uuid| gpus.iter().any(|gpu| gpu.uuid == *uuid)) {
            return None;
        }
        let bookings = gpus
            .iter()
            .enumerate()
            .map(|(index, gpu)| Some((gpu.uuid.clone(), self.booking(index, gpu)?)));
        Some(GrantedRequest {
            name: self.want.name.clone(),
            admin: false,
            owner: None,
            whole: self.want.demand.share.is_none(),
            sharing: self.sharing.clone(),
            gpus: bookings.collect::<Option<_>>()?,
        })
    }

    fn booking(&self, index: usize, gpu: &Gpu) -> Option<Booking> {
        let share = self.want.demand.share;
        let size = share.map(|share| share.memory.on(gpu.bookable_memory));
        let booking = Booking {
            memory: size.unwrap_or(gpu.bookable_memory),
            compute: share.map_or(Some(Percent::ALL), |share| share.compute),
            process_memory_limit: (self.mps())
                .and_then(|mps| mps.memory_limit_on(index, &gpu.uuid).or(size)),
        };
        (booking.process_memory_limit <= Some(booking.memory)).then_some(booking)
    }

    /// What depends on the GPU alone, whatever is booked on it.
    fn suits(&self, driver: Option<&Driver>, gpu: &Gpu) -> Result<(), Misfit> {
        ensure(!gpu.mig_enabled, Misfit::Mig)?;
        ensure(!self.want.excluded.contains(&gpu.uuid), Misfit::Excluded)?;
        let Some(mps) = self.mps() else {
            return Ok(());
        };
        let driver = driver.filter(|driver| driver.mps).ok_or(Misfit::NoMps)?;
        let [capability, ..] = gpu.cuda_compute_capability.parts();
        ensure(capability >= FIRST_MPS_COMPUTE_CAPABILITY, Misfit::NoMps)?;
        let multi_user = || driver.version.parts()[0] >= FIRST_MULTI_USER_BRANCH;
        ensure(!mps.multi_user || multi_user(), Misfit::NoMultiUser)
    }

    fn joins(&self, mode: &Mode) -> Result<(), Misfit> {
        match (mode, &self.sharing) {
            (Mode::Whole, _) => Err(Misfit::InUse),
            (Mode::TimeSliced(held), Sharing::TimeSlicing { interval }) if held == interval => {
                Ok(())
            }
            (Mode::Mps { audience, gpus }, Sharing::Mps(client)) => ensure(
                *audience == client.audience && gpus.len() == self.want.count,
                Misfit::OtherDaemon,
            ),
            _ => Err(Misfit::OtherMode),
        }
    }
}

fn ensure(holds: bool, otherwise: Misfit) -> Result<(), Misfit> {
    if holds { Ok(()) } else { Err(otherwise) }
}

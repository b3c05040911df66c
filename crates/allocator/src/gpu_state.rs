//! One GPU, reduced to what decides whether a request fits on it. GPUs in equal states are
//! interchangeable.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use aliquot_api::{
    Audience, Booking, Bytes, Driver, Gpu, MigMode, MigPlacement, Percent, Share, Strategies,
};

use crate::filter_reason::FilterReason;
use crate::fingerprint::fingerprint;
use crate::gpu_set::GpuSet;
use crate::mig::{Geometry, Layout};

/// One GPU's capacity, in the unit in which policies count.
pub(crate) const WHOLE: i64 = 1 << 20;

/// Before Volta, MPS has no memory limit and its clients share one address space.
const FIRST_MPS_COMPUTE_CAPABILITY: u64 = 7;

/// The first driver branch that is assumed to have a multi-user MPS server. Branch 550 has none.
pub(crate) const FIRST_MULTI_USER_BRANCH: u64 = 570;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GpuState {
    pub kind: GpuKind,
    /// `None` on a GPU without MIG.
    pub geometry: Option<Arc<Geometry>>,
    /// `None` while the GPU is idle.
    pub mode: Option<Mode>,
    pub free: Amount,
    pub requests: u32,
}

/// What a GPU can do, whatever is booked on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct GpuKind {
    /// The [`fingerprint`] of its product name.
    model: u64,
    pub bookable: Bytes,
    /// One MiB as a part of [`WHOLE`], times `WHOLE`. It saves a division for every GPU that is
    /// scored.
    per_mib: i64,
    pub can_mig: bool,
    pub mig_only: bool,
    pub mps: bool,
    pub multi_user: bool,
    pub can_set_interval: bool,
    /// The strategies that its node allows.
    pub strategies: Strategies,
    /// Why it takes no new claims.
    pub closed: Option<FilterReason>,
}

/// An amount of one GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Amount {
    pub memory: Bytes,
    pub compute: u32,
}

/// A GPU's mode, in a form that is cheap to copy and compare.
pub(crate) type Mode = aliquot_api::Mode<Daemon, Layout>;

/// What tells one MPS daemon from another.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Daemon {
    pub audience: Arc<Audience>,
    pub gpus: GpuSet,
    /// How many GPUs it serves. That is more than `gpus` has if one has left the inventory.
    pub count: usize,
}

/// Only the two fields that nearly always tell kinds apart are hashed, since this runs for every GPU
/// that is scored.
impl Hash for GpuKind {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.model ^ self.bookable.as_mib());
    }
}

impl GpuKind {
    pub fn new(driver: Option<&Driver>, gpu: &Gpu) -> Self {
        let [capability, ..] = gpu.cuda_compute_capability.parts();
        let mig = gpu.mig.as_ref().map(|mig| mig.mode);
        let unhealthy = gpu.unhealthy.as_ref().map(|_| FilterReason::Unhealthy);
        Self {
            model: fingerprint(&gpu.product_name),
            bookable: gpu.bookable_memory,
            per_mib: (WHOLE * WHOLE)
                .cast_unsigned()
                .div_ceil(gpu.bookable_memory.as_mib().max(1))
                .cast_signed(),
            can_mig: mig.is_some_and(|mode| mode != MigMode::Off),
            mig_only: mig == Some(MigMode::On),
            strategies: Strategies::default(),
            closed: unhealthy
                .or(gpu
                    .used_from_outside
                    .then_some(FilterReason::UsedFromOutside))
                .or(gpu.mps_failure.as_ref().map(|_| FilterReason::MpsFailure)),
            mps: driver.is_some_and(|d| d.mps)
                && gpu.no_mps.is_none()
                && capability >= FIRST_MPS_COMPUTE_CAPABILITY,
            multi_user: driver.is_some_and(|d| d.version.parts()[0] >= FIRST_MULTI_USER_BRANCH),
            can_set_interval: gpu.no_interval.is_none(),
        }
    }

    pub fn whole(self) -> Amount {
        Amount {
            memory: self.bookable,
            compute: Percent::ALL.get(),
        }
    }

    /// What `share` books of such a GPU. `None` books all of it.
    pub fn books(self, share: Option<Share>) -> Amount {
        share.map_or(self.whole(), |share| Amount {
            memory: share.real_memory(self.bookable),
            compute: share.compute.map_or(0, Percent::get),
        })
    }

    /// `memory` as a part of [`WHOLE`].
    pub fn part(self, memory: Bytes) -> i64 {
        (memory.min(self.bookable).as_mib().cast_signed() * self.per_mib) >> WHOLE.ilog2()
    }

    /// The capacity that free `room` provides, which is the lesser of its memory and its compute.
    pub fn least_part(self, room: Amount) -> i64 {
        self.part(room.memory).min(room.compute_part())
    }

    /// The capacity that booking `room` takes, which is the greater of its memory and its compute.
    pub fn greatest_part(self, room: Amount) -> i64 {
        self.part(room.memory).max(room.compute_part())
    }
}

impl From<&Booking> for Amount {
    fn from(booking: &Booking) -> Self {
        Self {
            memory: booking.memory,
            compute: booking.compute.map_or(0, Percent::get),
        }
    }
}

impl Amount {
    fn compute_part(self) -> i64 {
        i64::from(self.compute) * WHOLE / i64::from(Percent::ALL.get())
    }

    pub fn less(self, other: Self) -> Self {
        Self {
            memory: self.memory.saturating_sub(other.memory),
            compute: self.compute.saturating_sub(other.compute),
        }
    }
}

impl GpuState {
    pub fn idle(kind: GpuKind, geometry: Option<Arc<Geometry>>) -> Self {
        Self {
            kind,
            geometry,
            mode: None,
            free: kind.whole(),
            requests: 0,
        }
    }

    pub fn vacated(&self) -> Self {
        Self::idle(self.kind, self.geometry.clone())
    }

    /// `None` if it has no MIG, or is in another mode.
    #[inline]
    pub fn layout(&self) -> Option<Layout> {
        match self.mode {
            None => self.geometry.as_deref().map(Geometry::idle),
            Some(Mode::Mig(layout)) => Some(layout),
            Some(_) => None,
        }
    }

    /// Takes an instance's slices out of the layout. [`Self::add`] books the rest.
    pub fn cut(&mut self, placement: &MigPlacement) {
        // An MPS daemon that fails in one MIG instance does not affect the GPU's other instances.
        self.kind
            .closed
            .take_if(|why| *why == FilterReason::MpsFailure);
        if let Some((geometry, layout)) = self.geometry.as_ref().zip(self.layout()) {
            self.mode = Some(Mode::Mig(geometry.take_granted(layout, placement)));
        }
    }

    pub fn has_hardware_of(&self, other: &Self) -> bool {
        self.kind == other.kind && self.geometry == other.geometry
    }

    pub fn is_idle(&self) -> bool {
        self.mode.is_none()
    }

    pub fn add(&mut self, mode: &Mode, booked: Amount) {
        self.mode.get_or_insert_with(|| mode.clone());
        self.free = self.free.less(booked);
        self.requests += 1;
    }

    pub fn spare(&self) -> i64 {
        if self.is_idle() {
            WHOLE
        } else {
            self.kind.least_part(self.free)
        }
    }

    pub fn booked(&self) -> i64 {
        self.kind.greatest_part(self.kind.whole().less(self.free))
    }

    /// Whether no request at all could join.
    pub fn is_full(&self) -> bool {
        match self.mode {
            _ if self.kind.closed.is_some() => true,
            Some(Mode::Whole) => true,
            Some(Mode::Mig(layout)) => layout.open.is_empty(),
            _ => self.free.memory == Bytes::ZERO || self.free.compute == 0,
        }
    }
}

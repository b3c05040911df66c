//! What one request holds of one GPU, as the commands show it.

use aliquot_api::{Booking, Bytes, GrantedRequest, MigPlacement, Mode, Percent};
use serde::Serialize;

use crate::output::{or_dash, size};

/// What the commands print for a [`Mode`], without its settings, or for admin access, which has none.
#[derive(Clone, Copy, PartialEq, Serialize)]
pub enum ModeLabel {
    Whole,
    TimeSlicing,
    #[serde(rename = "MPS")]
    Mps,
    #[serde(rename = "MIG")]
    Mig,
    Managed,
    /// Admin access, which books nothing and leaves the GPU's mode alone.
    Admin,
}

impl ModeLabel {
    pub fn word(self) -> &'static str {
        match self {
            Self::Whole => "whole",
            Self::TimeSlicing => "sliced",
            Self::Mps => "MPS",
            Self::Mig => "MIG",
            Self::Managed => "managed",
            Self::Admin => "admin",
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Share {
    pub request: String,
    pub mode: ModeLabel,
    /// Real memory.
    pub memory_bytes: u64,
    /// All that it may allocate, if its memory pages.
    pub managed_memory_bytes: Option<u64>,
    pub compute_percent: Option<u32>,
    pub mig: Option<MigPlacement>,
}

impl Share {
    pub fn new(request: &GrantedRequest, booking: &Booking) -> Self {
        let (memory, compute) = (booking.memory, booking.compute);
        let (mode, memory, compute) = match request.mode() {
            _ if request.admin => (ModeLabel::Admin, Bytes::ZERO, None),
            Mode::Whole => (ModeLabel::Whole, memory, Some(Percent::ALL)),
            Mode::TimeSliced(_) => (ModeLabel::TimeSlicing, memory, compute),
            Mode::Mps(_) => (ModeLabel::Mps, memory, compute),
            Mode::Mig(()) => (ModeLabel::Mig, memory, compute),
            Mode::Managed(_) => (ModeLabel::Managed, memory, compute),
        };
        Self {
            request: request.name.clone(),
            mode,
            memory_bytes: bytes(memory),
            managed_memory_bytes: booking.managed.map(|managed| bytes(managed.memory)),
            compute_percent: compute.map(Percent::get),
            mig: booking.mig.clone(),
        }
    }

    /// Its mode, or its MIG profile.
    pub fn mode(&self) -> &str {
        self.mig
            .as_ref()
            .map_or(self.mode.word(), |mig| &mig.profile)
    }

    /// The most that its processes can allocate without borrowing.
    pub fn memory(&self) -> String {
        let limit = self.managed_memory_bytes.unwrap_or(self.memory_bytes);
        or_dash((limit > 0).then(|| size(limit)))
    }
}

pub fn bytes(size: Bytes) -> u64 {
    size.as_mib() << 20
}

//! What a MIG instance costs a GPU, beyond the capacity that it takes.

use aliquot_api::MigMode;

use crate::fit::Fitting;
use crate::slot::{Room, Slot, WHOLE};

/// An H100 is worth 31 slices: eight in each of four sizes, less one that no `1g` can use.
const PER_SLICE: i64 = WHOLE / 32;

/// The instance that a request would get of one GPU.
#[derive(Clone, Copy)]
pub(crate) struct Partition {
    pub books: Room,
    /// What could no longer be cut out of the GPU, or no longer be done with it.
    pub waste: i64,
    /// For an admin's instance that is larger than needed. It is the last resort of every policy.
    pub excess: i64,
}

impl Partition {
    /// `None` if the request does not fit.
    pub fn new(fitting: &Fitting<'_>, slot: &Slot) -> Option<Self> {
        let (geometry, layout) = (slot.geometry.as_deref()?, slot.layout()?);
        let (smallest, _) = geometry.candidates(fitting.mig?).next()?;
        let (profile, spots) = fitting.instances(slot).next()?;

        let after = (spots.iter()).map(|spot| geometry.worth(geometry.take(layout, spot)));
        let lost = geometry.worth(layout) - after.max()?;
        let opening = match geometry.mode {
            _ if lost == 0 || !slot.is_idle() => 0,
            MigMode::OnDemand => WHOLE,
            MigMode::On | MigMode::Off => WHOLE / 2,
        };
        let books = profile.room();
        let is_oversized = books != smallest.room();
        Some(Self {
            books,
            waste: opening + lost * PER_SLICE,
            excess: i64::from(is_oversized) * (4 * WHOLE + slot.card.greatest_part(books)),
        })
    }
}

//! What a MIG instance costs a GPU, beyond the capacity that it takes.

use aliquot_api::MigMode;

use crate::filter::GpuFilter;
use crate::gpu_state::{Amount, GpuState, WHOLE};

/// The capacity of one slice of [`worth`](crate::mig::Geometry::worth). An idle H100 is worth 31
/// slices: eight in each of four sizes, less one that no `1g` can use.
const PER_SLICE: i64 = WHOLE / 32;

/// The instance that a request would get of one GPU.
#[derive(Clone, Copy)]
pub(crate) struct Partition {
    pub books: Amount,
    /// The instances that the GPU could no longer have, plus the cost of committing an idle GPU to
    /// MIG.
    pub waste: i64,
    /// A penalty for an admin's instance that is larger than needed, which makes it every policy's
    /// last resort.
    pub excess: i64,
}

impl Partition {
    /// `None` if the request does not fit.
    pub fn new(filter: &GpuFilter<'_>, state: &GpuState) -> Option<Self> {
        let (geometry, layout) = (state.geometry.as_deref()?, state.layout()?);
        let (smallest, _) = geometry.candidates(filter.mig?).next()?;
        let (profile, spots) = filter.instances(state).next()?;

        let after = (spots.iter()).map(|spot| geometry.worth(geometry.take(layout, spot)));
        let lost = geometry.worth(layout) - after.max()?;
        let opening = match geometry.mode {
            _ if lost == 0 || !state.is_idle() => 0,
            MigMode::OnDemand => WHOLE,
            MigMode::On | MigMode::Off => WHOLE / 2,
        };
        let books = profile.room();
        let is_oversized = books != smallest.room();
        Some(Self {
            books,
            waste: opening + lost * PER_SLICE,
            excess: i64::from(is_oversized) * (4 * WHOLE + state.kind.greatest_part(books)),
        })
    }
}

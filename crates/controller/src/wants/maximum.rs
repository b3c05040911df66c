//! A class's maximum for each pod, as it bears on claims that are allocated already.

use aliquot_api::{Charge, Measure};

use super::Offer;
use crate::objects::{Allocation, Claim, Class};

#[derive(Debug, thiserror::Error)]
#[error("DeviceClass {class} allows {most} for each pod, but this pod asks for {units}")]
pub struct OverMaximum {
    pub class: String,
    pub most: u64,
    pub units: u64,
}

/// What those of `claims` hold that are allocated.
pub fn held<'a>(claims: impl IntoIterator<Item = &'a Claim>) -> Charge {
    let allocations = claims.into_iter().filter_map(Claim::allocation);
    let grants = allocations.map(Allocation::grant);
    Charge::of(&Vec::from_iter(grants.flat_map(|grant| grant.requests)))
}

impl Offer {
    /// Whether one pod may have all that is `held`.
    pub fn check_maximums(&self, held: &Charge) -> Result<(), OverMaximum> {
        for (measure, units) in held.iter() {
            if let Measure::Class(class) = measure
                && let Some(Class::Ours(Ok(terms))) = self.classes.get(&class)
                && let Some(most) = terms.listing.max_per_pod.filter(|most| units > *most)
            {
                return Err(OverMaximum { class, most, units });
            }
        }
        Ok(())
    }
}

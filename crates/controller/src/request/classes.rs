use std::cell::RefCell;
use std::collections::HashMap;

use aliquot_api::{Charge, ClusterDefaults, Measure};
use aliquot_selector::Selectors;
use k8s_openapi::api::resource::v1::DeviceClaim;

use crate::model::{Allocation, Claim, ClaimState, Class, ExtendedNames, OwnClass};

const STEPS_PER_CEL_BYTE: usize = 300;

/// The DeviceClasses, and the defaults that an admin has set for all of them.
#[derive(Default)]
pub struct Classes {
    pub by_name: HashMap<String, Class>,
    pub extended_names: ExtendedNames,
    pub defaults: ClusterDefaults,
    /// Claims' selectors are compiled once, and kept here.
    pub(super) selectors: RefCell<Selectors>,
}

#[derive(Debug, thiserror::Error)]
#[error("DeviceClass {class} allows {most} for each pod, but this pod asks for {units}")]
pub struct OverMaximum {
    pub class: String,
    pub most: u64,
    pub units: u64,
}

/// What the allocated ones among `claims` hold.
pub fn allocated<'a>(claims: impl IntoIterator<Item = &'a Claim>) -> Charge {
    let allocations = claims.into_iter().filter_map(Claim::allocation);
    let grants = allocations.map(Allocation::grant);
    Charge::of(&Vec::from_iter(grants.flat_map(|grant| grant.requests)))
}

impl Classes {
    /// Whether a class of that name exists, and is Aliquot's.
    pub fn is_ours(&self, name: &str) -> bool {
        self.by_name.get(name).is_some_and(Class::is_ours)
    }

    /// The class of that name, if it is Aliquot's and can be used.
    pub fn valid(&self, name: &str) -> Option<&OwnClass> {
        match self.by_name.get(name)? {
            Class::Ours(own) => own.as_deref().ok(),
            Class::Foreign => None,
        }
    }

    /// What compiling selectors has cost since the last call, in the allocator's steps.
    pub fn take_compiling_steps(&mut self) -> usize {
        self.selectors.get_mut().take_compiled_bytes() * STEPS_PER_CEL_BYTE
    }

    /// Whether a claim is ours to allocate, or allocated by us.
    pub fn covers(&self, claim: &Claim) -> bool {
        match &claim.state {
            ClaimState::Allocated(_) => true,
            ClaimState::Foreign(_) => false,
            ClaimState::Pending(spec) => class_names(spec).any(|name| self.is_ours(name)),
        }
    }

    /// Whether one pod may have all that is `allocated`.
    pub fn check_maximums(&self, allocated: &Charge) -> Result<(), OverMaximum> {
        for (measure, units) in allocated.iter() {
            if let Measure::Class(class) = measure
                && let Some(own) = self.valid(&class)
                && let Some(most) = own.listing.max_per_pod.filter(|most| units > *most)
            {
                return Err(OverMaximum { class, most, units });
            }
        }
        Ok(())
    }
}

pub fn class_names(spec: &DeviceClaim) -> impl Iterator<Item = &String> {
    spec.requests.iter().flatten().flat_map(|request| {
        let exact = request.exactly.iter().map(|it| &it.device_class_name);
        let alternatives = request.first_available.iter().flatten();
        exact.chain(alternatives.map(|it| &it.device_class_name))
    })
}

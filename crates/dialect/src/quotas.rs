//! What a ResourceQuota's key means, once the limits that it would count have become a claim.

use aliquot_api::{Bytes, Measure};

use crate::ask::profile_named;
use crate::{Dialect, Dialects};

/// What a resource name counts, over all of a container's GPUs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Counts {
    /// GPUs and shares, one for each.
    Devices,
    /// MIG instances of this profile.
    Instances(String),
    /// In this unit, or else in bytes.
    Memory(Option<Bytes>),
    /// Percent of a GPU.
    Percentage,
    Compute,
}

impl Counts {
    /// `amount` of the resource in its budget's [`Measure`], rounded down.
    pub fn in_measure(&self, amount: u64) -> u64 {
        match self {
            Self::Memory(None) => Bytes::floor(amount).as_mib(),
            Self::Memory(Some(unit)) => amount.saturating_mul(unit.as_mib()),
            Self::Percentage => amount.saturating_mul(Measure::ONE_GPU / 100),
            Self::Devices | Self::Instances(_) | Self::Compute => amount,
        }
    }

    /// The reverse, for people.
    pub fn show(&self, amount: u64) -> String {
        match self {
            Self::Memory(_) => Bytes::mib(amount).to_string(),
            Self::Percentage => amount.div_ceil(Measure::ONE_GPU / 100).to_string(),
            Self::Devices | Self::Instances(_) | Self::Compute => amount.to_string(),
        }
    }
}

impl Dialect {
    fn counts(&self, resource: &str) -> Option<Counts> {
        let named = [
            (&self.count, Counts::Devices),
            (&self.replica, Counts::Devices),
            (&self.memory, Counts::Memory(self.memory_unit)),
            (&self.memory_percentage, Counts::Percentage),
            (&self.compute, Counts::Compute),
        ];
        let mut named = named.into_iter();
        let found = named.find(|(name, _)| name.as_deref() == Some(resource));
        let instances = || {
            Some(Counts::Instances(profile_named(
                self.mig_profile(resource)?,
            )))
        };
        found.map(|(_, counts)| counts).or_else(instances)
    }
}

impl Dialects {
    /// `None` unless it is some dialect's name for a part of a GPU.
    pub fn counts(&self, resource: &str) -> Option<Counts> {
        self.iter().find_map(|(_, one)| one.counts(resource))
    }

    /// Whether one dialect has both names.
    pub fn have_dialect_in_common(&self, one: &str, other: &str) -> bool {
        (self.iter()).any(|(_, dialect)| dialect.has_name(one) && dialect.has_name(other))
    }
}

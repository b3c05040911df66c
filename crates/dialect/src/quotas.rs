//! What a ResourceQuota's key means, once the limits that it would count have become a claim.

use aliquot_api::{Bytes, Measure, Memory};

use crate::gpu_request::{GpuRequest, profile_named};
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

    /// The reverse of [`Self::in_measure`], as text for messages.
    pub fn show(&self, amount: u64) -> String {
        match self {
            Self::Memory(_) => Bytes::mib(amount).to_string(),
            Self::Percentage => amount.div_ceil(Measure::ONE_GPU / 100).to_string(),
            Self::Devices | Self::Instances(_) | Self::Compute => amount.to_string(),
        }
    }

    pub(crate) fn is_memory(&self) -> bool {
        matches!(self, Self::Memory(_) | Self::Percentage)
    }

    /// The limit that a container with these `gpu_requests` would have written for the resource, rounded up.
    /// Memory and compute are those on each GPU. `None` if it depends on the GPU.
    pub(crate) fn in_limits(&self, gpu_requests: &[GpuRequest]) -> Option<u64> {
        let each = gpu_requests.iter().map(|gpu_request| {
            let profile = gpu_request
                .config
                .get("mig")
                .and_then(|mig| mig["profile"].as_str());
            Some(match (self, profile, gpu_request.memory) {
                (Self::Devices, None, _) => gpu_request.count,
                (Self::Instances(own), Some(profile), _) if own == profile => gpu_request.count,
                (Self::Devices | Self::Instances(_), ..) => 0,
                (Self::Memory(None), _, Some(Memory::Size(size))) => size.as_mib() << 20,
                (Self::Memory(Some(unit)), _, Some(Memory::Size(size))) => {
                    size.as_mib().div_ceil(unit.as_mib())
                }
                (Self::Percentage, _, Some(Memory::Part(part))) => part.div_ceil(100).into(),
                (Self::Percentage | Self::Compute, None, None) => 100,
                (Self::Compute, None, Some(_)) => {
                    gpu_request.compute.map_or(0, |part| part.get().into())
                }
                _ => return None,
            })
        });
        let each = each.collect::<Option<Vec<u64>>>()?.into_iter();
        Some(match self {
            Self::Devices | Self::Instances(_) => each.sum(),
            _ => each.max().unwrap_or(0),
        })
    }
}

impl Dialect {
    pub(crate) fn counts(&self, resource: &str) -> Option<Counts> {
        if self.classes.contains_key(resource) {
            return Some(Counts::Devices);
        }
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

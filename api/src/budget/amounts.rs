//! What grants cost, and how much more a pod may take.

use std::collections::BTreeMap;
use std::fmt;

use crate::{Booking, Bytes, GrantedRequest, Percent};

/// Something that a budget can limit.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Measure {
    /// In MiB.
    Memory,
    /// In percent of a GPU.
    Compute,
    /// In parts of [`Self::ONE_GPU`].
    Gpus,
    /// In units, each of which is one GPU of one request.
    Class(String),
}

impl Measure {
    pub const ONE_GPU: u64 = 1_000_000;

    /// Formats an `amount` of this measure for messages.
    pub fn show(&self, amount: u64) -> String {
        match self {
            Self::Memory => Bytes::mib(amount).to_string(),
            Self::Gpus => ((amount as f64 / Self::ONE_GPU as f64 * 1e3).round() / 1e3).to_string(),
            Self::Compute | Self::Class(_) => amount.to_string(),
        }
    }
}

/// A measure displays as its field under `spec.limits`.
impl fmt::Display for Measure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Memory => f.write_str("memory"),
            Self::Compute => f.write_str("compute"),
            Self::Gpus => f.write_str("gpus"),
            Self::Class(name) => write!(f, "classes.{name}"),
        }
    }
}

impl Booking {
    /// What the booking costs in each measure. It also costs one unit of its class.
    ///
    /// In GPUs, it counts as the larger of its fractions of the GPU's memory and compute. That is
    /// rounded down, so that shares which fit on one GPU also fit a budget of one GPU.
    pub fn cost(&self) -> [(Measure, u64); 3] {
        let usable = self.managed.map_or(self.memory, |managed| managed.memory);
        let compute = u64::from(self.compute.map_or(0, Percent::get));
        let bookable = self.bookable.unwrap_or(self.memory).as_mib().max(1);
        let part = (self.memory.as_mib() * Measure::ONE_GPU / bookable)
            .max(compute * Measure::ONE_GPU / u64::from(Percent::ALL.get()));
        [
            (Measure::Memory, usable.as_mib()),
            (Measure::Compute, compute),
            (Measure::Gpus, part),
        ]
    }
}

/// What some requests cost. A measure in which they cost nothing is left out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Charge(BTreeMap<Measure, u64>);

impl Charge {
    /// Admin access costs nothing.
    pub fn of<'a>(requests: impl IntoIterator<Item = &'a GrantedRequest>) -> Self {
        let booked = requests.into_iter().filter(|request| !request.admin);
        let costs = booked.flat_map(|request| {
            let units = (
                Measure::Class(request.class.clone()),
                request.gpus.len() as u64,
            );
            request.gpus.values().flat_map(Booking::cost).chain([units])
        });
        costs.collect()
    }

    pub fn get(&self, measure: &Measure) -> u64 {
        self.0.get(measure).copied().unwrap_or(0)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Measure, u64)> {
        self.0
            .iter()
            .map(|(measure, amount)| (measure.clone(), *amount))
    }

    pub fn subtract(&mut self, other: &Self) {
        self.0.retain(|measure, amount| {
            *amount = amount.saturating_sub(other.get(measure));
            *amount > 0
        });
    }
}

/// Each cost is added to its measure's total.
impl Extend<(Measure, u64)> for Charge {
    fn extend<I: IntoIterator<Item = (Measure, u64)>>(&mut self, costs: I) {
        for (measure, amount) in costs.into_iter().filter(|(_, amount)| *amount > 0) {
            *self.0.entry(measure).or_default() += amount;
        }
    }
}

impl FromIterator<(Measure, u64)> for Charge {
    fn from_iter<I: IntoIterator<Item = (Measure, u64)>>(costs: I) -> Self {
        let mut charge = Self::default();
        charge.extend(costs);
        charge
    }
}

/// The most that may be taken. A measure that it does not list has no limit.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Allowance(BTreeMap<Measure, u64>);

impl Allowance {
    pub fn get(&self, measure: &Measure) -> Option<u64> {
        self.0.get(measure).copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Measure, u64)> {
        self.0
            .iter()
            .map(|(measure, most)| (measure.clone(), *most))
    }

    /// The names of the classes that it limits.
    pub fn classes(&self) -> impl Iterator<Item = &str> {
        self.0.keys().filter_map(|measure| match measure {
            Measure::Class(name) => Some(name.as_str()),
            Measure::Memory | Measure::Compute | Measure::Gpus => None,
        })
    }

    pub fn is_unlimited(&self) -> bool {
        self.0.is_empty()
    }

    pub fn covers(&self, charge: &Charge) -> bool {
        (self.0.iter()).all(|(measure, most)| charge.get(measure) <= *most)
    }

    /// Whether it allows nothing that `other` does not.
    pub fn is_within(&self, other: &Self) -> bool {
        (other.0.iter()).all(|(measure, most)| self.get(measure).is_some_and(|own| own <= *most))
    }
}

/// If a measure occurs twice, the lower limit is kept.
impl FromIterator<(Measure, u64)> for Allowance {
    fn from_iter<I: IntoIterator<Item = (Measure, u64)>>(limits: I) -> Self {
        let mut least = BTreeMap::new();
        for (measure, most) in limits {
            let kept = least.entry(measure).or_insert(most);
            *kept = most.min(*kept);
        }
        Self(least)
    }
}

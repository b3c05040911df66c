//! Managed memory: the cluster's setting, and what a request keeps of it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Bytes, InvalidValue};

/// Lets claims' memory page to host RAM, so that a GPU can be oversubscribed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ManagedMemory {
    /// Whether a time-sliced share has managed memory, unless its claim or its class says otherwise.
    pub enabled: bool,
    /// How many times over such claims may book a GPU's memory.
    #[schemars(with = "f64", range(min = 1, max = 10))]
    pub ratio: Ratio,
    /// How long each claim's turn on the GPU lasts, when their memory does not fit on it together.
    #[schemars(with = "i32", range(min = 1, max = 3600))]
    pub quantum_seconds: u32,
}

impl Default for ManagedMemory {
    fn default() -> Self {
        Self {
            enabled: false,
            ratio: Ratio(200),
            // Paging a large GPU's memory in takes seconds, and each turn begins with that.
            quantum_seconds: 30,
        }
    }
}

/// The cluster's settings for managed memory, as they were when a request was resolved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Paging {
    pub ratio: Ratio,
    pub quantum_seconds: u32,
}

/// From 1 to 10, kept in hundredths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "f64", into = "f64")]
pub struct Ratio(u16);

impl Ratio {
    pub const ONE: Self = Self(100);

    /// Rounded down.
    pub fn times(self, size: Bytes) -> Bytes {
        Bytes::mib(size.as_mib() * u64::from(self.0) / 100)
    }

    /// Rounded down.
    pub(crate) fn divide(self, size: Bytes) -> Bytes {
        Bytes::mib(size.as_mib() * 100 / u64::from(self.0))
    }

    pub(crate) fn divide_rounding_up(self, size: Bytes) -> Bytes {
        Bytes::mib((size.as_mib() * 100).div_ceil(self.0.into()))
    }
}

impl TryFrom<f64> for Ratio {
    type Error = InvalidValue;

    #[expect(clippy::cast_possible_truncation, reason = "the range is checked")]
    fn try_from(ratio: f64) -> Result<Self, InvalidValue> {
        if !(1.0..=10.0).contains(&ratio) {
            return Err(InvalidValue::new(&ratio.to_string(), "is not from 1 to 10"));
        }
        Ok(Self((ratio * 100.0).round() as u16))
    }
}

impl From<Ratio> for f64 {
    fn from(ratio: Ratio) -> Self {
        Self::from(ratio.0) / 100.0
    }
}

//! Sizes and percentages, in the spellings that people use for them.

use std::fmt;
use std::iter::Sum;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::Serialize;

use crate::Quantity;

/// A value that does not suit its field.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{value:?} {problem}")]
pub struct InvalidValue {
    value: String,
    problem: String,
}

impl InvalidValue {
    pub(crate) fn new(value: &str, problem: impl ToString) -> Self {
        Self {
            // The value ends up in an event, whose size is limited.
            value: value.chars().take(64).collect(),
            problem: problem.to_string(),
        }
    }
}

/// Reads a type from its text, whether YAML made a string or a number of it.
macro_rules! from_scalar {
    ($($name:ty),*) => {$(
        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                match serde::Deserialize::deserialize(from)? {
                    serde_json::Value::String(text) => text.trim().parse(),
                    other => other.to_string().parse(),
                }
                .map_err(serde::de::Error::custom)
            }
        }
    )*};
}
pub(crate) use from_scalar;

from_scalar!(Bytes, Percent, Memory);

/// An amount of memory, in whole MiB: the finest step that MPS limits have.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, JsonSchema,
)]
#[serde(into = "String")]
#[schemars(with = "String")]
pub struct Bytes {
    mib: u64,
}

impl Bytes {
    pub const ZERO: Self = Self::mib(0);

    /// The largest size. It is far above any GPU or tmpfs, and low enough that sums cannot overflow.
    const MAX: Self = Self::gib(1 << 20);

    pub const fn mib(mib: u64) -> Self {
        Self { mib }
    }

    pub const fn gib(gib: u64) -> Self {
        Self::mib(gib << 10)
    }

    /// The whole MiB in `bytes`.
    pub const fn floor(bytes: u64) -> Self {
        Self::mib(bytes >> 20)
    }

    pub const fn as_mib(self) -> u64 {
        self.mib
    }

    pub const fn saturating_sub(self, other: Self) -> Self {
        Self::mib(self.mib.saturating_sub(other.mib))
    }
}

impl std::ops::Add for Bytes {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self::mib(self.mib + other.mib)
    }
}

impl Sum for Bytes {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::ZERO, |sum, size| sum + size)
    }
}

impl FromStr for Bytes {
    type Err = InvalidValue;

    /// Rounds down, as NVIDIA's driver does, so that a limit is never above what was written.
    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let invalid = |problem: &str| InvalidValue::new(text, problem);
        let quantity: Quantity = text.parse().map_err(|e| InvalidValue::new(text, e))?;
        if quantity < Quantity::from(1 << 20) {
            return Err(invalid(
                "is less than 1Mi; write a size such as 512Mi or 10Gi",
            ));
        }
        let size = quantity.units().map(Self::floor);
        size.filter(|size| *size <= Self::MAX)
            .ok_or_else(|| invalid("is more than 1Pi"))
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.mib {
            0 => f.write_str("0"),
            mib if mib % 1024 == 0 => write!(f, "{}Gi", mib / 1024),
            mib => write!(f, "{mib}Mi"),
        }
    }
}

impl From<Bytes> for String {
    fn from(size: Bytes) -> Self {
        size.to_string()
    }
}

/// A whole percentage from 1 to 100.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, JsonSchema)]
pub struct Percent(#[schemars(with = "i32", range(min = 1, max = 100))] u8);

impl Percent {
    pub const ALL: Self = Self(100);

    pub fn new(percent: u8) -> Option<Self> {
        (1..=100).contains(&percent).then_some(Self(percent))
    }

    pub fn get(self) -> u32 {
        self.0.into()
    }
}

impl FromStr for Percent {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let number = text.strip_suffix('%').unwrap_or(text).trim_end();
        let percent = number.parse().ok().and_then(Self::new);
        percent.ok_or_else(|| InvalidValue::new(text, "is not a whole percentage from 1 to 100"))
    }
}

impl fmt::Display for Percent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", self.0)
    }
}

/// Memory on each GPU: a size, or a part of whichever GPU is picked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(into = "String")]
pub enum Memory {
    Size(Bytes),
    /// In hundredths of a percent, so that an eighth can be written.
    Part(u16),
}

impl Memory {
    pub(crate) const WHOLE: u16 = 10_000;

    /// The size on a GPU with `bookable` memory. Rounding down lets parts that add up to 100% fit.
    pub fn on(self, bookable: Bytes) -> Bytes {
        match self {
            Self::Size(size) => size,
            Self::Part(part) => {
                Bytes::mib((bookable.mib * u64::from(part) / u64::from(Self::WHOLE)).max(1))
            }
        }
    }
}

impl From<Percent> for Memory {
    fn from(percent: Percent) -> Self {
        Self::Part(u16::from(percent.0) * 100)
    }
}

impl FromStr for Memory {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let Some(number) = text.strip_suffix('%').map(str::trim_end) else {
            return text.parse().map(Self::Size);
        };
        Some(number)
            .filter(|number| number.chars().all(|c| c.is_ascii_digit() || c == '.'))
            .and_then(|number| number.parse::<Quantity>().ok()?.millis())
            .and_then(|millis| u16::try_from(millis / 10).ok())
            .filter(|part| (1..=Self::WHOLE).contains(part))
            .map(Self::Part)
            .ok_or_else(|| InvalidValue::new(text, "is not a percentage from 0.01% to 100%"))
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Size(size) => size.fmt(f),
            Self::Part(part) => write!(f, "{}%", f64::from(*part) / 100.0),
        }
    }
}

impl From<Memory> for String {
    fn from(memory: Memory) -> Self {
        memory.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_h100(memory: &str) -> u64 {
        memory.parse::<Memory>().unwrap().on(Bytes::mib(80_999)).mib
    }

    #[test]
    fn parts_that_make_a_whole_fit_in_it() {
        assert_eq!(on_h100("25%"), 20_249);
        assert_eq!(on_h100("12.5 %"), 10_124);
        assert_eq!(on_h100("100%"), 80_999);
    }

    #[test]
    fn the_smallest_part_of_a_small_gpu_is_not_zero() {
        assert_eq!(Memory::Part(1).on(Bytes::gib(4)), Bytes::mib(1));
    }

    #[test]
    fn decimal_sizes_round_down_to_mib() {
        assert_eq!(on_h100("1G"), 953);
        assert_eq!(on_h100("10M"), 9);
    }

    #[test]
    fn sizes_and_parts_out_of_range_are_refused() {
        for text in [
            "1M", "4096", "0.25", "-4Gi", "2Pi", "0%", "101%", "1k%", "%",
        ] {
            assert!(text.parse::<Memory>().is_err(), "{text}");
        }
    }

    #[test]
    fn what_is_printed_reads_back() {
        for text in ["10Gi", "1536Mi", "12.5%", "33.33%", "100%"] {
            assert_eq!(text.parse::<Memory>().unwrap().to_string(), text);
        }
    }
}

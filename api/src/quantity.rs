//! Kubernetes quantities (`10Gi`, `250m`, `1e3`), read exactly.

use std::str::FromStr;

/// A Kubernetes quantity, held as a whole number of billionths, as Kubernetes holds it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Quantity(i128);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidQuantity {
    #[error("is not a number with an optional unit, such as 10Gi")]
    Malformed,
    #[error("has a unit that Kubernetes does not know; use Mi or Gi (or the decimal M or G)")]
    Unit,
    #[error("is too large")]
    TooLarge,
}

const NANO_DIGITS: i32 = 9;
const ONE: i128 = 1_000_000_000;

impl Quantity {
    pub const fn from_nanos(nanos: i128) -> Self {
        Self(nanos)
    }

    pub const fn nanos(self) -> i128 {
        self.0
    }

    /// In whole units, rounded up. `None` if negative or beyond 64 bits.
    pub fn units(self) -> Option<u64> {
        self.in_steps_of(ONE)
    }

    /// In thousandths, rounded up. `None` if negative or beyond 64 bits.
    pub fn millis(self) -> Option<u64> {
        self.in_steps_of(ONE / 1000)
    }

    fn in_steps_of(self, nanos: i128) -> Option<u64> {
        let value = u128::try_from(self.0).ok()?;
        value.div_ceil(nanos.unsigned_abs()).try_into().ok()
    }
}

impl From<i64> for Quantity {
    fn from(units: i64) -> Self {
        Self(i128::from(units) * ONE)
    }
}

impl FromStr for Quantity {
    type Err = InvalidQuantity;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        use InvalidQuantity::{Malformed, TooLarge};

        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
        let unit = unsigned.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
        let number = &unsigned[..unsigned.len() - unit.len()];
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if fraction.contains('.') || whole.len() + fraction.len() == 0 {
            return Err(Malformed);
        }
        let (factor, exponent) = scale(unit)?;

        let digits: u128 = [whole, fraction].concat().parse().or(Err(TooLarge))?;
        let digits = digits.checked_mul(factor).ok_or(TooLarge)?;
        let decimals = i32::try_from(fraction.len()).or(Err(TooLarge))?;
        let shift = exponent + NANO_DIGITS - decimals;
        let power = 10_u128.checked_pow(shift.unsigned_abs());
        let nanos = if shift >= 0 {
            power.and_then(|p| digits.checked_mul(p)).ok_or(TooLarge)?
        } else {
            digits.div_ceil(power.unwrap_or(u128::MAX))
        };
        let nanos = i128::try_from(nanos).or(Err(TooLarge))?;
        Ok(Self(if text.starts_with('-') { -nanos } else { nanos }))
    }
}

/// A unit as a binary factor and a decimal exponent.
fn scale(unit: &str) -> Result<(u128, i32), InvalidQuantity> {
    const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
    const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];

    let binary = BINARY.iter().zip(1..).find(|(name, _)| **name == unit);
    let decimal = DECIMAL.iter().zip(-3..).find(|(name, _)| **name == unit);
    let exponent = unit.strip_prefix(['e', 'E']).map(str::parse::<i16>);
    match (binary, decimal, exponent) {
        (Some((_, step)), ..) => Ok((1 << (10 * step), 0)),
        (_, Some((_, step)), _) => Ok((1, 3 * step)),
        (.., Some(Ok(exponent))) => Ok((1, exponent.into())),
        _ if unit.trim().chars().all(char::is_alphabetic) => Err(InvalidQuantity::Unit),
        _ => Err(InvalidQuantity::Malformed),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn parse(text: &str) -> Result<Quantity, InvalidQuantity> {
        text.parse()
    }

    #[test]
    fn every_notation_is_exact() {
        for (text, units) in [
            ("10Gi", 10 << 30),
            ("1.5Gi", 3 << 29),
            ("1G", 1_000_000_000),
            ("+2e3", 2000),
            ("1E", 1_000_000_000_000_000_000),
            (".5k", 500),
            ("9007199254740993", 9_007_199_254_740_993),
        ] {
            assert_eq!(parse(text).unwrap().units(), Some(units), "{text}");
        }
    }

    #[test]
    fn fractions_round_up() {
        assert_eq!(parse("1500m").unwrap().units(), Some(2));
        assert_eq!(parse("0.0001").unwrap().millis(), Some(1));
        assert_eq!(parse("1e-300").unwrap().nanos(), 1);
    }

    #[test]
    fn a_negative_quantity_has_no_size() {
        assert_eq!(parse("-1Gi").unwrap().units(), None);
    }

    #[test]
    fn each_mistake_has_its_own_error() {
        for text in ["", "Gi", "1.2.3", "1,5Gi", "--1"] {
            assert_eq!(parse(text), Err(InvalidQuantity::Malformed), "{text}");
        }
        for text in ["4GB", "4gi", "4K", "4 Gi"] {
            assert_eq!(parse(text), Err(InvalidQuantity::Unit), "{text}");
        }
        assert_eq!(parse("1e400"), Err(InvalidQuantity::TooLarge));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_point_shifts_like_an_exponent(whole: u32, thousandths in 0..1000_u32) {
            prop_assert_eq!(
                parse(&format!("{whole}.{thousandths:03}k")).unwrap().units(),
                Some(u64::from(whole) * 1000 + u64::from(thousandths))
            );
        }
    }
}

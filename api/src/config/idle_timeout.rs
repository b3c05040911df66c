//! `idleTimeout`, in the spellings that people use for a duration.

use std::str::FromStr;

use jiff::{SignedDuration, Span, SpanRelativeTo};
use serde::Serialize;

use crate::InvalidValue;
use crate::units::from_scalar;

/// The plugin samples the GPUs every few seconds, so a shorter time would prove nothing.
const SHORTEST: u32 = 10;

const LONGEST: u32 = 365 * 24 * 60 * 60;

/// For how long a pod may leave its GPUs unused before it gives way to a pod that waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(into = "String")]
pub struct IdleTimeout {
    seconds: u32,
}

from_scalar!(IdleTimeout);

impl IdleTimeout {
    pub fn as_secs(self) -> u32 {
        self.seconds
    }
}

impl FromStr for IdleTimeout {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let invalid = |problem| InvalidValue::new(text, problem);
        let duration = (text.to_ascii_lowercase().parse::<Span>())
            .and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()))
            .map_err(|_| invalid("is not a duration with a unit, such as 90s, 30m, 2h or 1d"))?;
        let seconds = u32::try_from(duration.as_secs()).ok();
        let seconds = seconds.filter(|seconds| (SHORTEST..=LONGEST).contains(seconds));
        let seconds = seconds.ok_or_else(|| invalid("is not from 10s to 365d"))?;
        Ok(Self { seconds })
    }
}

impl From<IdleTimeout> for String {
    fn from(timeout: IdleTimeout) -> Self {
        format!("{:#}", SignedDuration::from_secs(timeout.seconds.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_is_read_and_survives_being_written() {
        for (text, seconds) in [
            ("10s", 10),
            ("90m", 5400),
            ("1h30m", 5400),
            ("1.5h", 5400),
            ("2H", 7200),
            ("2 hours", 7200),
            ("1d", 86_400),
            ("365d", LONGEST),
        ] {
            let timeout: IdleTimeout = text.parse().unwrap();
            assert_eq!(timeout.as_secs(), seconds, "{text}");
            assert_eq!(String::from(timeout).parse(), Ok(timeout));
        }
    }

    #[test]
    fn a_bad_duration_is_refused_with_its_cause() {
        for (text, cause) in [
            ("600", "with a unit"),
            ("", "with a unit"),
            ("soon", "with a unit"),
            ("1mo", "with a unit"),
            ("9s", "from 10s"),
            ("-1h", "from 10s"),
            ("366d", "to 365d"),
        ] {
            let error = text.parse::<IdleTimeout>().unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}

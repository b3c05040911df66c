//! A container's own limits, for when it uses the same share as other containers of its pod.
//!
//! The kubelet gives every container that names a request the same files, so these come from a
//! variable, which the webhook sets. They apply on top of the share's, and so can only lower them.

use core::ffi::CStr;

use crate::contract::Limits;
use crate::cuda::NOT_PERMITTED;
use crate::ffi::Result;
use crate::sys;

const VARIABLE: &CStr = c"ALIQUOT_CONTAINER_LIMITS";

const MIB: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Container {
    /// This marks the container's slots in the ledger. With `None`, all of the share's processes count.
    pub id: Option<u64>,
    /// The most bytes for all of the container's processes together, borrowed or not.
    pub memory: u64,
    /// Under MPS, the percentage of the GPU's threads for each process.
    pub threads: Option<u64>,
}

impl Container {
    /// This process's container, within a share that has `limits`.
    pub fn within(limits: &Limits) -> Result<Self> {
        let text = sys::variable(VARIABLE).unwrap_or_default();
        Self::parse(&text, limits).ok_or_else(|| {
            NOT_PERMITTED.because(format_args!(
                "ALIQUOT_CONTAINER_LIMITS is {text:?}, which is not valid; leave it as it was set"
            ))
        })
    }

    /// Reads `key=number` entries between commas. Unknown keys are ignored, as in [`Limits`].
    fn parse(text: &str, limits: &Limits) -> Option<Self> {
        let mut own = Self {
            id: None,
            memory: u64::MAX,
            threads: limits.mps.and_then(|mps| mps.threads),
        };
        for entry in text.split_terminator(',') {
            let (key, number) = entry.split_once('=')?;
            let number: u64 = number.parse().ok()?;
            match key {
                "container" => own.id = Some(number),
                "memory-mib" => own.memory = own.memory.min(number.checked_mul(MIB)?),
                "memory-basis-points" => {
                    let mib = (limits.bookable? / MIB).checked_mul(number)? / 10_000;
                    own.memory = own.memory.min(mib.max(1).checked_mul(MIB)?);
                }
                "compute" => own.threads = own.threads.map(|most| most.min(number.max(1))),
                _ => {}
            }
        }
        Some(own)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::contract::Mps;

    #[test]
    fn a_container_can_only_lower_its_shares_limits() {
        let limits = Limits {
            memory: 4000 * MIB,
            bookable: Some(10_000 * MIB),
            mps: Some(Mps {
                threads: Some(50),
                ..Mps::default()
            }),
            ..Limits::default()
        };
        for (text, expected) in [
            ("", Some((4000, 50))),
            ("memory-mib=1000,compute=20,later=1", Some((1000, 20))),
            ("memory-mib=9000,compute=90", Some((4000, 50))),
            ("memory-basis-points=1250,compute=0", Some((1250, 1))),
            ("memory-basis-points=9000", Some((4000, 50))),
            ("memory-mib=1Gi", None),
            ("memory-mib=18446744073709551615", None),
        ] {
            let own = Container::parse(text, &limits);
            let own = own.map(|own| (own.memory.min(limits.cap()) / MIB, own.threads.unwrap()));
            assert_eq!(own, expected, "{text}");
        }
    }
}

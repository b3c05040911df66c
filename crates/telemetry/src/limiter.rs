//! Limits the reviews that each address can cause with tokens that turn out to be no good.
//!
//! A review is charged before it starts and refunded if it succeeds. So a flood from one pod
//! neither loads the API server nor keeps another caller out.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

/// An address may fail this many times at once, and then once in each `INTERVAL`.
const BURST: u32 = 10;
const INTERVAL: Duration = Duration::from_secs(10);

const MOST_ADDRESSES: usize = 1024;

/// When each address will have its whole burst again.
#[derive(Default)]
pub struct Limiter(HashMap<IpAddr, Instant>);

impl Limiter {
    /// Returns whether the review may be made.
    pub fn charge(&mut self, address: IpAddr, now: Instant) -> bool {
        if !self.0.contains_key(&address) {
            self.0.retain(|_, refilled| *refilled > now);
            if self.0.len() >= MOST_ADDRESSES {
                return false;
            }
        }
        let refilled = self.0.entry(address).or_insert(now);
        let charged = now.max(*refilled) + INTERVAL;
        let is_within = charged <= now + INTERVAL * BURST;
        if is_within {
            *refilled = charged;
        }
        is_within
    }

    pub fn refund(&mut self, address: IpAddr) {
        if let Some(refilled) = self.0.get_mut(&address) {
            *refilled -= INTERVAL;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;

    fn address(n: usize) -> IpAddr {
        Ipv6Addr::from_bits(n as u128).into()
    }

    #[test]
    fn an_address_that_keeps_failing_slows_only_itself() {
        let (mut limiter, start) = (Limiter::default(), Instant::now());
        let mut flood = |now| (0..100).filter(|_| limiter.charge(address(1), now)).count();
        assert_eq!([flood(start), flood(start + INTERVAL)], [10, 1]);
        for _ in 0..100 {
            assert!(limiter.charge(address(2), start + INTERVAL));
            limiter.refund(address(2));
        }
    }

    #[test]
    fn only_so_many_addresses_are_remembered() {
        let (mut limiter, start) = (Limiter::default(), Instant::now());
        let admitted = (0..2 * MOST_ADDRESSES).filter(|n| limiter.charge(address(*n), start));
        assert_eq!(admitted.count(), MOST_ADDRESSES);
        assert!(limiter.charge(address(usize::MAX), start + INTERVAL));
    }
}

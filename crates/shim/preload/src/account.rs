//! What one process has charged to a share.
//!
//! Memory is charged before the driver is asked for it and refunded after the driver has freed it,
//! so the ledger never shows less than the process holds.

use alloc::format;

use crate::container::Container;
use crate::contract::{GPUS_DIR, LIMITS, Limits};
use crate::cuda::OUT_OF_MEMORY;
use crate::ffi::Result;
use crate::ledger::{Ledger, Usage};
use crate::limits::Current;
use crate::mutex::Mutex;
use crate::neighbours::Neighbours;
use crate::sys;

/// How often a charge is tried, since two processes that want the last of the memory can make each
/// other fail.
const ATTEMPTS: u64 = 8;
/// A process waits this long at most, by chance, so that the two do not collide again.
const BACKOFF: u64 = sys::MILLISECOND;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Resident,
    /// Managed memory.
    Pageable,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Balance {
    pub usage: Usage,
    /// This count tells a balance that has not changed from one that is back at the same figures.
    changes: u64,
}

pub struct Account {
    pub ledger: Ledger,
    pub container: Container,
    pub limits: Current,
    pub neighbours: Neighbours,
    process_limit: u64,
    balance: Mutex<Balance>,
}

impl Account {
    pub fn new(ledger: Ledger, uuid: &str, limits: Limits, container: Container) -> Self {
        let process_limit = limits.mps.and_then(|mps| mps.process_memory);
        Self {
            limits: Current::new(format!("{GPUS_DIR}/{uuid}/{LIMITS}"), ledger.page, limits),
            neighbours: Neighbours::on(uuid),
            ledger,
            container,
            process_limit: process_limit.unwrap_or(u64::MAX),
            balance: Mutex::default(),
        }
    }

    /// The most that the container can ever hold.
    pub fn total(&self) -> u64 {
        self.limits.get().cap().min(self.container.memory)
    }

    pub fn balance(&self) -> Balance {
        *self.balance.lock()
    }

    /// The bytes that this process could still be charged.
    pub fn available(&self) -> u64 {
        self.ledger.reap();
        let used = self.ledger.page.usage().total;
        let own = self.balance().usage.total;
        let in_container = self.ledger.page.total_of(self.container.id);
        (self.neighbours.room(&self.limits.get(), used))
            .min(self.container.memory.saturating_sub(in_container))
            .min(self.process_limit.saturating_sub(own))
    }

    /// Whether that many more bytes would fit without borrowing, even if they cannot page. Memory of dead processes
    /// that have not been reaped counts as used.
    pub fn has_room_for(&self, bytes: u64) -> bool {
        let more = Usage {
            total: bytes,
            resident: bytes,
        };
        self.fits(more).is_some()
            && self.balance().usage.total.saturating_add(bytes) <= self.process_limit
    }

    /// What the share would hold with `more` beside what the ledger shows, if the guarantee and the
    /// container have room for that.
    fn fits(&self, more: Usage) -> Option<u64> {
        self.fits_within(self.limits.guarantee(), more)
    }

    #[inline]
    fn fits_within(&self, limit: Usage, more: Usage) -> Option<u64> {
        let page = self.ledger.page;
        let used = page.usage();
        // Few containers have an ID, and the others are spared a second pass over the slots.
        let in_container = (self.container.id).map_or(used.total, |id| page.total_of(Some(id)));
        let wanted = used.plus(more);
        (wanted.is_within(limit)
            && in_container.saturating_add(more.total) <= self.container.memory)
            .then_some(wanted.total)
    }

    /// Like [`Self::fits`], but with the dead reaped, with the newest limits, and by borrowing.
    #[cold]
    fn fits_after_all(&self, more: Usage) -> Option<u64> {
        self.ledger.reap();
        let limits = self.limits.get();
        self.fits(more).or_else(|| {
            let cap = Usage {
                total: limits.max_memory.filter(|_| self.ledger.is_guarded())?,
                resident: u64::MAX,
            };
            let total = self.fits_within(cap, more)?;
            (self.neighbours.lendable(&limits)? >= more.total).then_some(total)
        })
    }

    /// Writes the balance again, in case something has overwritten it.
    pub fn republish(&self) {
        let balance = self.balance.lock();
        self.ledger.publish(balance.usage);
        self.ledger.note_peak(self.ledger.page.usage().total);
    }

    pub fn mark_guarded(&self) {
        self.ledger.mark_guarded();
        self.republish();
    }

    pub fn empty_charge(&'static self, kind: Kind) -> Charge {
        Charge {
            account: self,
            kind,
            bytes: 0,
        }
    }

    pub fn charge(&'static self, kind: Kind, bytes: u64) -> Result<Charge> {
        let mut charge = self.empty_charge(kind);
        charge.resize(bytes).map(|()| charge)
    }

    /// Publishes the new usage before it sums all slots, so of two processes at least one sees the
    /// other. The same goes for two shares that borrow, and for a resize.
    fn admit(&self, now: Usage, more: Usage) -> Result {
        let wanted = now.plus(more);
        if wanted.total > self.process_limit {
            return Err(OUT_OF_MEMORY);
        }
        let fits = |more| self.fits(more).or_else(|| self.fits_after_all(more));
        for _ in 0..ATTEMPTS {
            fits(more).ok_or(OUT_OF_MEMORY)?;
            self.ledger.publish(wanted);
            if !self.limits.is_stale()
                && let Some(total) = fits(Usage::default())
            {
                self.ledger.note_peak(total);
                return Ok(());
            }
            self.ledger.publish(now);
            self.limits.get();
            sys::sleep(sys::now() % BACKOFF);
        }
        Err(OUT_OF_MEMORY)
    }
}

/// Bytes that count against the share until this is dropped.
pub struct Charge {
    account: &'static Account,
    kind: Kind,
    bytes: u64,
}

impl Charge {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Fails, changing nothing, if the share has no room to grow by that much.
    pub fn resize(&mut self, bytes: u64) -> Result {
        let mut balance = self.account.balance.lock();
        if bytes > self.bytes {
            let more = self.as_usage(bytes - self.bytes);
            self.account.admit(balance.usage, more)?;
        }
        self.record(&mut balance, bytes);
        Ok(())
    }

    /// Sets the charge even if there is no room, for memory that the driver has taken already.
    pub fn set(&mut self, bytes: u64) {
        self.record(&mut self.account.balance.lock(), bytes);
    }

    fn record(&mut self, balance: &mut Balance, bytes: u64) {
        if bytes == self.bytes {
            return;
        }
        let old = self.as_usage(self.bytes);
        let others = Usage {
            total: balance.usage.total.saturating_sub(old.total),
            resident: balance.usage.resident.saturating_sub(old.resident),
        };
        balance.usage = others.plus(self.as_usage(bytes));
        balance.changes += 1;
        self.bytes = bytes;
        self.account.ledger.publish(balance.usage);
    }

    fn as_usage(&self, total: u64) -> Usage {
        let resident = if self.kind == Kind::Resident {
            total
        } else {
            0
        };
        Usage { total, resident }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

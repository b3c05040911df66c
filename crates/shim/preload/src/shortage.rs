//! Keeps the guarantee: a call that is within its share's `memory`, and that the driver refuses, waits
//! while borrowers make room.
//!
//! Nothing here runs unless the driver refuses. The call's charge is in the ledger already, which is
//! how the borrowers' [guards](crate::guard) learn of it. Where the charges do not explain the refusal,
//! as for a graph or loaded code, whose size only the driver knows, this lowers the GPU's ceiling.

use core::sync::atomic::Ordering::SeqCst;

use crate::account::Account;
use crate::cuda::OUT_OF_MEMORY;
use crate::ffi::Result;
use crate::lending::{Survey, Tenant};
use crate::nvml;
use crate::snapshot::Note;
use crate::sys::{self, MILLISECOND, SECOND};

const RETRY_PERIOD: u64 = 50 * MILLISECOND;
/// How long the driver gets to free an ended process's memory, before a further process is ended.
const SETTLE_TIME: u64 = SECOND;
/// How long a call is tried after the last borrower that could help has gone.
const PATIENCE: u64 = 3 * SECOND;
/// Three times what the guarantee allows, because a late success is better than a failure.
const LONGEST_WAIT: u64 = 15 * SECOND;
/// The driver rounds sizes up, and a pool grows in steps.
const ROUNDING: u64 = 64 << 20;

/// Makes a call that takes `bytes` from the driver, or an unknown amount.
#[inline]
pub fn insist<T>(account: &Account, bytes: Option<u64>, call: impl Fn() -> Result<T>) -> Result<T> {
    match call() {
        Err(OUT_OF_MEMORY) => retry(account, bytes, call),
        outcome => outcome,
    }
}

/// The same, once the driver has refused.
#[cold]
#[inline(never)]
pub fn retry<T>(account: &Account, bytes: Option<u64>, call: impl Fn() -> Result<T>) -> Result<T> {
    let now = sys::now();
    let mut shortage = Shortage {
        account,
        bytes,
        began: now,
        last_reclaim: now,
        ceiling: None,
        steps: 0,
    };
    while shortage.wait() {
        match call() {
            Err(OUT_OF_MEMORY) => {}
            outcome => return outcome,
        }
    }
    Err(OUT_OF_MEMORY)
}

struct Shortage<'a> {
    account: &'a Account,
    bytes: Option<u64>,
    began: u64,
    /// When some process was last due to end.
    last_reclaim: u64,
    ceiling: Option<u64>,
    /// How often the ceiling has been lowered.
    steps: u32,
}

impl Shortage<'_> {
    /// Returns whether to try again.
    fn wait(&mut self) -> bool {
        let (survey, now) = (self.account.neighbours.survey(), sys::now());
        let id = self.account.limits.get().id;
        let mut tenants = survey.tenants.iter();
        let own = tenants.clone().find(|tenant| tenant.limits.id == id);
        let Some(own) = own.filter(|own| own.borrowed() == 0) else {
            return false;
        };
        if self.account.neighbours.wake_victims(&survey) {
            self.last_reclaim = now;
        } else if now - self.last_reclaim > SETTLE_TIME && self.lower_ceiling(&survey, own) {
            self.last_reclaim = now;
        }
        if tenants.all(|tenant| tenant.limits.max_memory.is_none())
            && self.last_reclaim == self.began
            || now - self.last_reclaim > PATIENCE
            || now - self.began > LONGEST_WAIT
        {
            return false;
        }
        if let Some(ceiling) = self.ceiling {
            let page = self.account.ledger.page;
            page.note(Note::Ceiling).store(ceiling, SeqCst);
            page.note(Note::CeilingSet).store(survey.time, SeqCst);
        }
        sys::sleep(RETRY_PERIOD);
        true
    }

    /// Asks for one more process, then for a quarter of what the call can lack, and then for all of it.
    /// Returns false if borrowers are not what is in the way.
    fn lower_ceiling(&mut self, survey: &Survey, own: &Tenant) -> bool {
        if survey.tenants.iter().all(|tenant| tenant.borrowed() == 0) {
            return false;
        }
        let unused = own.limits.memory.saturating_sub(own.ledger.used());
        let most = (self.bytes).map_or(unused, |bytes| bytes.saturating_add(ROUNDING));
        let free = nvml::Device::open(&self.account.neighbours.uuid).and_then(nvml::Device::free);
        let lacking = most.saturating_sub(free.unwrap_or(0));
        if lacking == 0 {
            return false;
        }
        let step = match self.steps {
            0 => 1,
            1 => lacking.div_ceil(4),
            _ => lacking,
        };
        self.steps += 1;
        self.ceiling = Some(survey.used().saturating_sub(step));
        true
    }
}

impl Drop for Shortage<'_> {
    /// The ceiling goes before the call's memory is charged, or that would end yet more processes.
    fn drop(&mut self) {
        if self.ceiling.is_some() {
            (self.account.ledger.page.note(Note::CeilingSet)).store(0, SeqCst);
        }
    }
}

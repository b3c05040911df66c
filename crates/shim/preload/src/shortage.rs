//! Keeps the guarantee: a call that is within its share's `memory`, and that the driver refuses, waits
//! while borrowers make room.
//!
//! Nothing here runs unless the driver refuses. The call's charge is in the ledger already, which is
//! how the borrowers' [guards](crate::guard) learn of it. Where the charges do not explain the refusal,
//! as for a graph or loaded code, whose size only the driver knows, this lowers the GPU's ceiling.

use alloc::vec::Vec;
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
/// By now a process has ended itself, or the plugin has killed it, unless neither can.
const OVERDUE: u64 = 3 * SECOND;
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
        is_guaranteed: false,
        last_reclaim: now,
        due: Vec::new(),
        ceiling: None,
        has_asked: false,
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
    /// The share was within its `memory` when the wait began. Its other processes may borrow since.
    is_guaranteed: bool,
    /// When some process was last due to end.
    last_reclaim: u64,
    /// Since when each process has been due to end, by its share's ID and its slot.
    due: Vec<((u64, usize), u64)>,
    ceiling: Option<u64>,
    has_asked: bool,
}

impl Shortage<'_> {
    /// Returns whether to try again.
    fn wait(&mut self) -> bool {
        let (survey, now) = (self.account.neighbours.survey(), sys::now());
        let id = self.account.limits.get().id;
        let mut tenants = survey.tenants.iter();
        let own = tenants.clone().find(|tenant| tenant.limits.id == id);
        let Some(own) = own.filter(|own| self.is_guaranteed || own.borrowed() == 0) else {
            return false;
        };
        self.is_guaranteed = true;
        self.account.neighbours.wake_borrowers(&survey);
        if self.awaits_victims(&survey, now)
            || now - self.last_reclaim > SETTLE_TIME && self.lower_ceiling(&survey, own)
        {
            self.last_reclaim = now;
        }
        if tenants.all(|tenant| tenant.limits.max_memory.is_none())
            && self.last_reclaim == self.began
            || now - self.last_reclaim > PATIENCE
            || now - self.began > LONGEST_WAIT
        {
            return false;
        }
        let stuck = self.stuck_bytes(&survey, now);
        if let Some(ceiling) = (self.ceiling).or((stuck > 0).then(|| survey.usual_ceiling())) {
            // Another of the share's processes may be asking for less.
            let asked = own.ceiling(survey.time).unwrap_or(u64::MAX);
            let page = self.account.ledger.page;
            (page.note(Note::Ceiling)).store(ceiling.saturating_sub(stuck).min(asked), SeqCst);
            page.note(Note::CeilingSet).store(survey.time, SeqCst);
            self.has_asked = true;
        }
        sys::sleep(RETRY_PERIOD);
        true
    }

    /// Notes which processes are due to end. Returns whether any of them is still expected to.
    fn awaits_victims(&mut self, survey: &Survey, now: u64) -> bool {
        let victims = survey.victims().into_iter();
        let victims = Vec::from_iter(victims.map(|(it, holder)| (it.limits.id, holder.slot)));
        (self.due).retain(|(process, since)| victims.contains(process) || now - since > OVERDUE);
        for victim in victims {
            if self.due.iter().all(|(process, _)| *process != victim) {
                self.due.push((victim, now));
            }
        }
        self.due.iter().any(|(_, since)| now - since <= OVERDUE)
    }

    /// What is held by the processes that should have ended. Others must end in their place.
    fn stuck_bytes(&self, survey: &Survey, now: u64) -> u64 {
        let overdue = self.due.iter().filter(|(_, since)| now - since > OVERDUE);
        let held = overdue.filter_map(|((id, slot), _)| {
            let tenant = survey.tenants.iter().find(|it| it.limits.id == *id)?;
            let mut holders = tenant.ledger.holders.iter();
            Some(holders.find(|it| it.slot == *slot)?.bytes)
        });
        held.fold(0, u64::saturating_add)
    }

    /// Asks for all that the call can lack. If its size is not known, this first asks for just one
    /// process, and the guarantee leaves no time for a third step. Returns false if borrowers are not
    /// what is in the way.
    fn lower_ceiling(&mut self, survey: &Survey, own: &Tenant) -> bool {
        if survey.tenants.iter().all(|tenant| tenant.borrowed() == 0) {
            return false;
        }
        let free = nvml::Device::open(&self.account.neighbours.uuid).and_then(nvml::Device::free);
        let lacking = match self.bytes {
            Some(bytes) => (bytes.saturating_add(ROUNDING)).saturating_sub(free.unwrap_or(0)),
            None => {
                let free = free.unwrap_or(survey.usual_ceiling().saturating_sub(survey.used()));
                let unused = own.limits.memory.saturating_sub(own.ledger.used());
                let most = if self.ceiling.is_none() { 1 } else { u64::MAX };
                unused.saturating_sub(free).min(most)
            }
        };
        if lacking > 0 {
            self.ceiling = Some(survey.used().saturating_sub(lacking));
        }
        lacking > 0
    }
}

impl Drop for Shortage<'_> {
    /// The ceiling goes before the call's memory is charged, or that would end yet more processes.
    fn drop(&mut self) {
        if self.has_asked {
            (self.account.ledger.page.note(Note::CeilingSet)).store(0, SeqCst);
        }
    }
}

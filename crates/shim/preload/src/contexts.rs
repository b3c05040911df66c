//! A process's contexts on one GPU, and the memory that no hook sees: the contexts' own, loaded
//! code, kernel stacks and the driver's rounding.
//!
//! NVML knows each process's total, less managed memory. Older drivers list it by its PID on the
//! host, which a container cannot learn. There, this process is taken to be among those that
//! appeared or grew while it made its first context.

use alloc::vec::Vec;

use crate::account::{Account, Charge, Kind};
use crate::cuda::{self, Context, Device, DeviceAttribute};
use crate::ffi::Result;
use crate::{nvml, shortage, sys};

/// This much is charged while a context is made, since its size is known only afterwards.
const SMALLEST_CONTEXT: u64 = 64 << 20;
/// No context is known to take this much.
pub const LARGEST_CONTEXT: u64 = 1 << 30;
/// Without NVML, a context is taken to need this for each thread that the GPU can run: twice the
/// default stack. That comes to 80 MiB on a T4 and 528 MiB on an H100.
const ESTIMATE_PER_THREAD: u64 = 2 << 10;

struct Live {
    context: Context,
    is_primary: bool,
    charge: Charge,
}

pub struct Contexts {
    account: &'static Account,
    device: Device,
    is_mps: bool,
    nvml: Option<nvml::Device>,
    /// PIDs as NVML lists them, one of which is this process's.
    candidates: Vec<u32>,
    live: Vec<Live>,
    /// The charge for whatever NVML shows beyond every other charge.
    unseen: Charge,
}

impl Contexts {
    pub fn new(account: &'static Account, device: Device, is_mps: bool) -> Self {
        Self {
            account,
            device,
            is_mps,
            nvml: None,
            candidates: Vec::new(),
            live: Vec::new(),
            unseen: account.empty_charge(Kind::Resident),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.live.is_empty()
    }

    pub fn has(&self, context: Context) -> bool {
        self.live.iter().any(|live| live.context == context)
    }

    pub fn primary(&self) -> Option<Context> {
        let primary = self.live.iter().find(|live| live.is_primary);
        primary.map(|live| live.context)
    }

    /// Charges for the context that `create` makes. If it turns out not to fit, `destroy` gets it.
    pub fn add(
        &mut self,
        is_primary: bool,
        create: impl Fn() -> Result<Context>,
        destroy: impl FnOnce(Context) -> Result,
    ) -> Result {
        let mut charge = self.account.charge(Kind::Resident, SMALLEST_CONTEXT)?;
        if self.nvml.is_none() {
            // Only a privileged process may list those of a whole GPU that is in MIG mode.
            let uuid = cuda::instance_uuid(self.device).map_or_else(|| cuda::uuid(self.device), Ok);
            self.nvml = uuid.and_then(|uuid| nvml::Device::open(&uuid)).ok();
        }
        let before = self.live.is_empty().then(|| self.processes());
        let context = shortage::insist(self.account, Some(LARGEST_CONTEXT), create)?;
        let after = self.processes();
        if let Some(before) = before {
            self.candidates = candidates(&before, &after, sys::getpid());
        }
        let measured = (self.excess(&after, &charge)).filter(|bytes| *bytes >= SMALLEST_CONTEXT);
        if let Err(error) = charge.resize(measured.unwrap_or_else(|| self.estimate())) {
            return destroy(context).and(Err(error));
        }
        self.live.push(Live {
            context,
            is_primary,
            charge,
        });
        Ok(())
    }

    /// Charges for a context that was made without passing a hook, as a green context's parent is.
    pub fn adopt(&mut self, context: Context) {
        let mut charge = self.account.empty_charge(Kind::Resident);
        charge.set(self.estimate());
        self.live.push(Live {
            context,
            is_primary: cuda::has_primary_context(self.device) == Ok(true),
            charge,
        });
    }

    pub fn remove(&mut self, context: Context) {
        for live in self.live.extract_if(.., |live| live.context == context) {
            drop(live.charge);
        }
        // The unseen memory may have been this context's. The next audit charges what is left.
        self.unseen.set(0);
    }

    /// Brings the charges into line with what NVML shows.
    pub fn audit(&mut self) {
        if self.live.is_empty() {
            return;
        }
        let balance = self.account.balance();
        let processes = self.processes();
        if let Some(excess) = self.excess(&processes, &self.unseen)
            && self.account.balance() == balance
        {
            self.unseen.set(excess);
        }
    }

    /// How much more this process holds than it is charged for, leaving `except` aside. Of several
    /// candidate PIDs, the one whose figure is closest to the charge is taken for this process.
    fn excess(&self, processes: &[nvml::Process], except: &Charge) -> Option<u64> {
        let usage = self.account.balance().usage;
        let charged = usage.resident.saturating_sub(except.bytes());
        let candidates = processes
            .iter()
            .filter(|p| self.candidates.contains(&p.pid));
        let own = candidates.min_by_key(|process| process.bytes.abs_diff(charged))?;
        Some(own.bytes.saturating_sub(charged))
    }

    fn processes(&self) -> Vec<nvml::Process> {
        let processes = self.nvml.and_then(|nvml| nvml.processes(self.is_mps).ok());
        processes.unwrap_or_default()
    }

    fn estimate(&self) -> u64 {
        let get = |attribute| cuda::attribute(self.device, attribute).unwrap_or(0);
        let threads =
            get(DeviceAttribute::Multiprocessors) * get(DeviceAttribute::ThreadsPerMultiprocessor);
        (threads * ESTIMATE_PER_THREAD).max(SMALLEST_CONTEXT)
    }
}

/// The PIDs that can be this process's, from NVML's lists before and after its first context.
fn candidates(before: &[nvml::Process], after: &[nvml::Process], own: u32) -> Vec<u32> {
    // This process may have been listed already, as an MPS client or for an earlier context.
    let grew = |now: &&nvml::Process| {
        (before.iter()).all(|then| then.pid != now.pid || then.bytes < now.bytes)
    };
    let grown: Vec<_> = after.iter().filter(grew).map(|now| now.pid).collect();
    match grown.contains(&own) {
        true => [own].into(),
        false => grown,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list<const N: usize>(processes: [(u32, u64); N]) -> [nvml::Process; N] {
        processes.map(|(pid, bytes)| nvml::Process {
            pid,
            bytes,
            ..nvml::Process::default()
        })
    }

    #[test]
    fn a_process_knows_itself_by_its_pid_only_if_that_one_grew() {
        let before = list([(1, 500), (2, 500)]);
        let after = list([(1, 500), (2, 900), (3, 500)]);
        assert_eq!(candidates(&before, &after, 3), [3]);
        // The host has given that number to another process.
        assert_eq!(candidates(&before, &after, 1), [2, 3]);
    }
}

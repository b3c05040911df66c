//! One process's use of its share of one GPU.

use alloc::boxed::Box;
use alloc::format;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64};

use crate::account::{Account, Charge, Kind};
use crate::container::Container;
use crate::contexts::Contexts;
use crate::contract::{GPUS_DIR, LEDGER, LIMITS, Limits, WHOLE};
use crate::cuda::{self, Context, Device, NOT_PERMITTED, OPERATING_SYSTEM, OUT_OF_MEMORY};
use crate::ffi::{Result, output};
use crate::ledger::Ledger;
use crate::mutex::Mutex;
use crate::pools::Pools;
use crate::snapshot::SLOTS;
use crate::sys::{self, File, MILLISECOND};
use crate::turns::Gate;
use crate::{guard, limits};

/// How old NVML's figure may be when something depends on it. Asking again takes 0.3 ms.
const FRESH: u64 = 50 * MILLISECOND;
/// This is more than a program loads between two audits. With less than this left, an allocation
/// could take room that loaded code has taken already.
const NEARLY_FULL: u64 = 1 << 30;

/// What the container's claims allow on a GPU.
#[derive(Clone, Copy)]
pub enum Access<T> {
    /// No claim covers the GPU. A privileged container can see such GPUs.
    Unclaimed,
    Whole,
    Share(T),
}

impl Access<Limits> {
    pub fn read(uuid: &str) -> Result<Self> {
        let path = format!("{GPUS_DIR}/{uuid}/{LIMITS}");
        match File::open(&path) {
            Some(file) => limits::read(&file)
                .map(Self::Share)
                .ok_or_else(|| NOT_PERMITTED.because(format_args!("{path} is not valid"))),
            None if File::open(&format!("{GPUS_DIR}/{uuid}/{WHOLE}")).is_some() => Ok(Self::Whole),
            None => Ok(Self::Unclaimed),
        }
    }
}

pub struct Share {
    pub device: Device,
    pub is_managed: bool,
    pub account: &'static Account,
    /// This lock is taken before that of `pools`.
    contexts: Mutex<Contexts>,
    pub pools: Mutex<Pools>,
    /// There is no gate under MPS, where processes run side by side.
    pub gate: Option<Gate>,
    /// This flag spares allocations the lock on `contexts`.
    has_context: AtomicBool,
    /// When [`Self::catch_up`] last asked NVML.
    caught_up: AtomicU64,
    /// Whether starting the guard has been tried.
    has_guard: Mutex<bool>,
}

impl Share {
    pub fn join(device: Device, uuid: &str, limits: Limits) -> Result<Self> {
        let path = format!("{GPUS_DIR}/{uuid}/{LEDGER}");
        let container = Container::within(&limits)?;
        let ledger = Ledger::join(path.clone(), container.id).ok_or_else(|| {
            OPERATING_SYSTEM.because(format_args!(
                "cannot use {path}: it is damaged, or {SLOTS} processes use this claim already"
            ))
        })?;
        let account = &*Box::leak(Box::new(Account::new(ledger, uuid, limits, container)));
        let card_memory = output(|out| cuda::cuDeviceTotalMem_v2(out, device))?;
        let gate = || Gate::new(account, card_memory);
        Ok(Self {
            device,
            is_managed: limits.managed.is_some(),
            account,
            contexts: Mutex::new(Contexts::new(account, device, limits.mps.is_some())),
            pools: Mutex::new(Pools::new(account, device)),
            gate: limits.mps.is_none().then(gate),
            has_context: AtomicBool::new(false),
            caught_up: AtomicU64::new(0),
            has_guard: Mutex::new(false),
        })
    }

    /// Starts the guard once the share may borrow, which a resize can bring about. A process whose
    /// guard does not start has been told why, and keeps to `memory`.
    pub fn prepare_to_borrow(&self) {
        let mut has_guard = self.has_guard.lock();
        if !*has_guard && self.account.limits.get().max_memory.is_some() {
            *has_guard = true;
            let _ = guard::start(self.account);
        }
    }

    /// Makes sure that a context that is being used has been charged for.
    pub fn notice(&self, context: Context) {
        // This thread may hold the lock already, in a tool's callback from the call that makes the
        // context.
        if !self.has_context.load(Relaxed)
            && let Some(mut contexts) = self.contexts.try_lock()
        {
            if contexts.is_empty() {
                contexts.adopt(context);
            }
            self.has_context.store(true, Relaxed);
        }
    }

    pub fn with_contexts<T>(&self, change: impl FnOnce(&mut Contexts) -> T) -> T {
        let mut contexts = self.contexts.lock();
        let value = change(&mut contexts);
        self.has_context.store(!contexts.is_empty(), Relaxed);
        value
    }

    pub fn has_context(&self) -> bool {
        self.has_context.load(Relaxed)
    }

    pub fn charge(&self, kind: Kind, bytes: u64) -> Result<Charge> {
        self.expect(bytes);
        self.with_room(|| self.account.charge(kind, bytes))
    }

    /// Brings the charges up to date if an allocation of that size would nearly fill the share.
    pub fn expect(&self, bytes: u64) {
        if self.is_stale() && !self.account.has_room_for(bytes.saturating_add(NEARLY_FULL)) {
            self.catch_up();
        }
    }

    /// Charges for code that has been loaded since the last audit.
    pub fn catch_up(&self) {
        // As in `notice`, this thread may hold the lock already.
        if self.is_stale()
            && let Some(mut contexts) = self.contexts.try_lock()
        {
            contexts.audit();
            self.caught_up.store(sys::now(), Relaxed);
        }
    }

    fn is_stale(&self) -> bool {
        sys::now().saturating_sub(self.caught_up.load(Relaxed)) > FRESH
    }

    /// If `attempt` runs out of memory, frees what can be freed and lets it try once more.
    pub fn with_room<T>(&self, attempt: impl Fn() -> Result<T>) -> Result<T> {
        attempt().or_else(|error| {
            if error != OUT_OF_MEMORY {
                return Err(error);
            }
            self.pools.lock().trim();
            self.audit();
            attempt()
        })
    }

    /// Catches up with what the driver has taken or freed on its own.
    pub fn audit(&self) {
        self.prepare_to_borrow();
        self.account.republish();
        let mut contexts = self.contexts.lock();
        if !contexts.is_empty() {
            cuda::despite_capture(|| self.pools.lock().audit());
            contexts.audit();
        }
    }
}

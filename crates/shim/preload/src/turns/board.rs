//! What the shares of one GPU tell each other, through their ledgers.
//!
//! A share's weight and size come from its limits, which only the plugin writes. Its ledger counts only
//! while a process keeps writing a [`Pulse`], so a share that is killed or stopped soon drops out.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::mem;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::policy::{Contender, Regime, Standing};
use crate::account::Account;
use crate::contract::Limits;
use crate::ledger::{Ledger, Page};
use crate::snapshot::Note;
use crate::sys::{self, File, MILLISECOND};

/// How long a pulse counts. This is several times as long as a CPU limit can pause a container.
const PULSE_LIFE: u64 = 500 * MILLISECOND;
/// How often to look for neighbours. This is less than a new container takes to start.
const RESCAN_PERIOD: u64 = 250 * MILLISECOND;

/// A heartbeat that says what a process is doing. The flags are stored in the low bits of its time.
#[derive(Clone, Copy)]
pub struct Pulse {
    pub busy: bool,
    pub waiting: bool,
    /// The process has used the GPU lately, and so is likely to again.
    pub active: bool,
}

impl Pulse {
    fn encode(self, now: u64) -> u64 {
        now & !7 | u64::from(self.busy) | u64::from(self.waiting) << 1 | u64::from(self.active) << 2
    }

    fn decode(word: u64, now: u64) -> Option<Self> {
        (now.abs_diff(word) < PULSE_LIFE).then_some(Self {
            busy: word & 1 != 0,
            waiting: word & 2 != 0,
            active: word & 4 != 0,
        })
    }
}

/// One share, as its ledger shows it.
struct Sighting {
    contender: Contender,
    is_active: bool,
    /// The bytes that the share needs on the GPU. An idle process's managed memory can be paged out.
    working_set: u64,
}

impl Sighting {
    fn of(page: &Page, limits: &Limits, now: u64) -> Self {
        let [updated, credit, last_busy, waiting_since, holding_since] =
            page.standing.each_ref().map(|word| word.load(SeqCst));
        let mut contender = Contender {
            id: limits.id,
            compute: limits.compute,
            busy: 0,
            waiting: false,
            standing: Standing {
                updated,
                credit: credit.cast_signed(),
                last_busy,
                waiting_since,
                holding_since,
            },
        };
        let (mut is_active, mut bytes) = (false, 0_u64);
        for slot in page.slots() {
            if let Some(pulse) = Pulse::decode(slot.pulse.load(Relaxed), now) {
                contender.busy += u64::from(pulse.busy);
                contender.waiting |= pulse.waiting;
                is_active |= pulse.active;
                let usage = slot.usage();
                bytes = bytes.saturating_add(if pulse.active {
                    usage.total
                } else {
                    usage.resident
                });
            }
        }
        Self {
            contender,
            is_active,
            working_set: bytes.min(limits.memory),
        }
    }
}

pub struct Board {
    account: &'static Account,
    ledger: &'static Ledger,
    limits: Limits,
    card_memory: u64,
    neighbours: Vec<(Limits, File)>,
    scanned: u64,
    own_bytes: u64,
    copy: Box<Page>,
}

impl Board {
    pub fn new(account: &'static Account, card_memory: u64) -> Self {
        Self {
            account,
            ledger: &account.ledger,
            limits: account.limits.get(),
            card_memory,
            neighbours: Vec::new(),
            scanned: 0,
            own_bytes: 0,
            copy: Page::blank(),
        }
    }

    /// Whether this process holds more than when this was last asked.
    pub fn has_allocated(&mut self) -> bool {
        let bytes = self.ledger.slot().usage().total;
        bytes > mem::replace(&mut self.own_bytes, bytes)
    }

    pub fn publish_pulse(&self, pulse: Pulse, now: u64) {
        self.ledger.slot().pulse.store(pulse.encode(now), Relaxed);
    }

    pub fn publish_launch(&self) {
        (self.ledger.page.note(Note::LastLaunch)).store(sys::date(), Relaxed);
    }

    /// Any of the share's processes may write this. Each writes a whole standing that was true a
    /// moment ago, so it matters little which of them does so last.
    pub fn publish_standing(&self, standing: Standing) {
        let words = [
            standing.updated,
            standing.credit.cast_unsigned(),
            standing.last_busy,
            standing.waiting_since,
            standing.holding_since,
        ];
        for (place, word) in self.ledger.page.standing.iter().zip(words) {
            place.store(word, SeqCst);
        }
    }

    /// The regime, this share and its active neighbours.
    pub fn read(&mut self, now: u64) -> (Regime, Contender, Vec<Contender>) {
        if now - self.scanned > RESCAN_PERIOD {
            self.scanned = now;
            self.scan();
        }
        let me = Sighting::of(self.ledger.page, &self.limits, now);
        // This share is counted as if it were active, since a launch would make it so.
        let mut bytes = match me.is_active {
            true => me.working_set,
            false => self.ledger.page.usage().total.min(self.limits.memory),
        };
        let mut others = Vec::new();
        // Shares may have been granted different quanta, so all of them use the longest.
        let mut quantum_ms = self.limits.managed.map(|managed| managed.quantum_ms);
        for (limits, file) in &self.neighbours {
            self.copy.copy_from(file);
            let other = Sighting::of(&self.copy, limits, now);
            bytes = bytes.saturating_add(other.working_set);
            if other.is_active {
                others.push(other.contender);
                quantum_ms = quantum_ms.max(limits.managed.map(|managed| managed.quantum_ms));
            }
        }
        let is_booked = (others.iter().chain([&me.contender])).any(|c| c.compute.is_some());
        let regime = match quantum_ms {
            _ if others.is_empty() => Regime::Free,
            Some(quantum_ms) if bytes > self.card_memory => Regime::Turns {
                quantum: quantum_ms.saturating_mul(MILLISECOND),
            },
            _ if is_booked => Regime::Shares,
            _ => Regime::Free,
        };
        (regime, me.contender, others)
    }

    /// This share's limits come from the same listing, because a resize can change its `compute`.
    fn scan(&mut self) {
        self.neighbours.clear();
        for (_, limits, ledger) in self.account.neighbours.open().flatten() {
            match limits.id == self.limits.id {
                true => self.limits = limits,
                false => self.neighbours.push((limits, ledger)),
            }
        }
    }
}

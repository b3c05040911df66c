//! Holds one process's launches on one GPU back while it is not the share's turn.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use super::board::{Board, Pulse};
use super::markers::Markers;
use super::policy::{self, Regime};
use crate::account::Account;
use crate::cuda::{Context, Stream};
use crate::ffi::Result;
use crate::mutex::Mutex;
use crate::sys::{self, MILLISECOND, SECOND};
use crate::thread;

/// How long after its last launch or allocation a process still counts as using the GPU. Launches are
/// tracked only beside an active neighbour, so this must outlast any work that was queued untracked.
const ACTIVE_TIME: u64 = 10 * SECOND;
/// How often a launch looks for room in the queue.
const QUEUE_POLL: u64 = MILLISECOND / 5;
/// The longest that a launch is held back. Without this limit, a process whose running kernel waits
/// for its next launch would never get out of debt.
const LONGEST_PAUSE: u64 = 10 * SECOND;

/// The state is a `bool`, widened so that threads can sleep on it.
const CLOSED: u32 = 0;

pub struct Gate {
    state: AtomicU32,
    is_contended: AtomicBool,
    takes_turns: AtomicBool,
    waiters: AtomicU32,
    /// Whether work has passed since the last tick.
    was_used: AtomicBool,
    last_active: AtomicU64,
    pub(super) markers: Mutex<Markers>,
    board: Mutex<Board>,
}

/// What a tick found.
#[derive(Clone, Copy, Default)]
pub struct Tick {
    pub is_contended: bool,
    /// The process has work running or waiting, so the next tick should come soon.
    pub is_engaged: bool,
}

impl Gate {
    /// The gate is closed until its first tick.
    pub fn new(account: &'static Account, card_memory: u64) -> Self {
        Self {
            state: AtomicU32::new(CLOSED),
            is_contended: AtomicBool::new(true),
            takes_turns: AtomicBool::new(false),
            waiters: AtomicU32::new(0),
            was_used: AtomicBool::new(false),
            last_active: AtomicU64::new(0),
            markers: Mutex::default(),
            board: Mutex::new(Board::new(account, card_memory)),
        }
    }

    pub(super) fn launch(
        &self,
        context: Context,
        stream: Stream,
        real: &dyn Fn() -> Result,
    ) -> Result {
        if !self.is_contended.load(Relaxed) {
            self.was_used.store(true, Relaxed);
            return real();
        }
        self.wait_for_room();
        self.pass();
        real()?;
        self.markers.lock().mark(context, stream, sys::now());
        Ok(())
    }

    /// Copies have engines of their own, so they wait only when they would make the GPU page.
    pub(super) fn transfer(&self) {
        if self.takes_turns.load(Relaxed) {
            self.pass();
        }
    }

    fn wait_for_room(&self) {
        while !self.markers.lock().has_room(sys::now()) {
            sys::sleep(QUEUE_POLL);
            self.markers.lock().poll(sys::now());
        }
    }

    fn pass(&self) {
        if self.state.load(Relaxed) == CLOSED {
            // `SeqCst` ensures that either the next tick sees this waiter, or `hurry` sees that the
            // tick has begun. Only x86 keeps that order by default.
            self.waiters.fetch_add(1, SeqCst);
            super::hurry();
            let began = sys::now();
            // When shares take turns, the policy sets a deadline of its own.
            let may_wait = || self.takes_turns.load(Relaxed) || sys::now() - began < LONGEST_PAUSE;
            while self.state.load(Relaxed) == CLOSED && may_wait() && !thread::is_exiting() {
                sys::wait(&self.state, CLOSED, SECOND);
            }
            self.waiters.fetch_sub(1, Relaxed);
        }
        self.was_used.store(true, Relaxed);
        super::hurry();
    }

    /// Tells the neighbours what this process is doing, and opens or closes the gate by what they do.
    pub(super) fn tick(&self, launched_unseen: bool) -> Tick {
        let mut markers = self.markers.lock();
        markers.poll(sys::now());
        let is_queued = !markers.is_empty();
        drop(markers);
        let was_used = self.was_used.swap(false, Relaxed) || launched_unseen;
        // Under compute shares, only what is queued at this instant counts, or a process that launches
        // many short kernels would pay for the idle time between them. Copies leave no markers.
        let is_sampled = self.is_contended.load(Relaxed) && !self.takes_turns.load(Relaxed);
        let busy = is_queued || (was_used && !is_sampled);

        let now = sys::now();
        let waiting = self.waiters.load(SeqCst) > 0;
        let mut board = self.board.lock();
        // An allocation counts as activity, because it warns the neighbours that launches will follow.
        let is_working = was_used || busy || waiting;
        if board.has_allocated() || is_working {
            self.last_active.store(now, Relaxed);
        }
        if is_working {
            board.publish_launch();
        }
        let last_active = self.last_active.load(Relaxed);
        let active = last_active != 0 && now - last_active < ACTIVE_TIME;

        let pulse = Pulse {
            busy,
            waiting,
            active,
        };
        board.publish_pulse(pulse, now);
        let (regime, me, others) = board.read(now);
        // The clock is read again, so that it is later than any time that another process just wrote.
        let (standing, is_open) = policy::decide(regime, me, &others, sys::now());
        board.publish_standing(standing);

        let is_contended = regime != Regime::Free;
        self.is_contended.store(is_contended, Relaxed);
        (self.takes_turns).store(matches!(regime, Regime::Turns { .. }), Relaxed);
        if self.state.swap(is_open.into(), Relaxed) == CLOSED && is_open {
            sys::wake(&self.state, i32::MAX);
        }
        Tick {
            is_contended,
            is_engaged: is_contended && is_working,
        }
    }
}

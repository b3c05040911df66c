//! Divides a time-sliced GPU's time between its shares.
//!
//! One mechanism serves compute shares and managed memory's turns: work waits at a [`gate`], which
//! a thread opens and closes by the [`policy`], from what the shares post on the [`board`].
//! [`markers`] tell it whether this process has work on the GPU. With no neighbour to make way for,
//! a launch goes straight through.

mod board;
mod gate;
mod markers;
mod policy;

use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicU8, AtomicU32};

pub use self::gate::Gate;
use self::gate::Tick;
use self::policy::TICK;
use crate::cuda::Stream;
use crate::ffi::Result;
use crate::sys::{self, MILLISECOND};
use crate::{launched, process, thread};

/// The time between ticks for a process that is idle or alone. It bounds how long a new neighbour
/// goes unnoticed.
const SLOW_TICK: u64 = 50 * MILLISECOND;

/// Why launches cannot go straight to the driver, as bits, so that a launch tests only one byte.
static DETOURS: AtomicU8 = AtomicU8::new(0);
/// One of the process's GPUs has a neighbour that it must make way for.
const CONTENDED: u8 = 1;
/// One has a share that may borrow the memory that a launch needs for code or stacks.
const BORROWERS: u8 = 2;
/// Nonzero while the thread is in a slow tick.
static DOZING: AtomicU32 = AtomicU32::new(0);

pub fn start() -> Result {
    // Launches go through their gates until the first tick has looked for neighbours.
    set_detour(CONTENDED, true);
    thread::spawn(run, &())
}

pub fn stop() {
    DETOURS.store(0, Relaxed);
}

pub fn expect_borrowers(is_on: bool) {
    set_detour(BORROWERS, is_on);
}

fn set_detour(bit: u8, is_on: bool) {
    match is_on {
        true => DETOURS.fetch_or(bit, Relaxed),
        false => DETOURS.fetch_and(!bit, Relaxed),
    };
}

fn is_contended() -> bool {
    DETOURS.load(Relaxed) & CONTENDED != 0
}

#[inline]
pub fn launch(stream: Stream, real: impl Fn() -> Result) -> Result {
    if DETOURS.load(Relaxed) != 0 {
        return launch_by_detour(stream, &real);
    }
    launch_at_once(real)
}

#[inline]
fn launch_at_once(real: impl Fn() -> Result) -> Result {
    launched::set();
    real()
}

#[inline(never)]
fn launch_by_detour(stream: Stream, real: &dyn Fn() -> Result) -> Result {
    let real = &|| process::insist(real);
    if !is_contended() {
        return launch_at_once(real);
    }
    // A captured launch runs, and counts, when its graph is launched.
    if stream.is_capturing() {
        return real();
    }
    match process::current() {
        Ok(Some((share, context))) if let Some(gate) = &share.gate => {
            gate.launch(context, stream, real)
        }
        _ => launch_at_once(real),
    }
}

#[inline]
pub fn transfer(real: impl Fn() -> Result) -> Result {
    if is_contended()
        && let Ok(Some((share, _))) = process::current()
        && let Some(gate) = &share.gate
    {
        gate.transfer();
    }
    real()
}

/// Runs a call that may end a context, and with it the markers' events.
pub fn without_markers(real: impl Fn() -> Result) -> Result {
    let gates = process::shares().filter_map(|share| share.gate.as_ref());
    let mut held: Vec<_> = gates.map(|gate| gate.markers.lock()).collect();
    held.iter_mut().for_each(|markers| markers.clear());
    real()
}

/// Cuts a slow tick short.
fn hurry() {
    if DOZING.load(SeqCst) != 0 && DOZING.swap(0, SeqCst) != 0 {
        sys::wake(&DOZING, 1);
    }
}

extern "C" fn run(_: &()) -> ! {
    thread::repeat(c"aliquot-turns", tick, |is_engaged| match is_engaged {
        true => {
            DOZING.store(0, SeqCst);
            sys::sleep(TICK);
        }
        false => sys::wait(&DOZING, 1, SLOW_TICK),
    })
}

/// Returns whether the next tick should come soon.
fn tick() -> bool {
    // This is set before the gates are checked, so that work that arrives meanwhile ends the sleep.
    DOZING.store(1, SeqCst);
    let launched = launched::take();
    let ticks = process::shares()
        .filter_map(|share| Some(share.gate.as_ref()?.tick(launched && share.has_context())));
    let all = ticks.reduce(|a, b| Tick {
        is_contended: a.is_contended || b.is_contended,
        is_engaged: a.is_engaged || b.is_engaged,
    });
    // There are no gates until `cuInit` has finished.
    all.is_none_or(|all| {
        set_detour(CONTENDED, all.is_contended);
        all.is_engaged
    })
}

//! Notes in the ledgers that the process is at work, so that the node can tell an idle share. Under MPS
//! the driver cannot, since it counts all work as the server's.

use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::Relaxed;

use crate::ffi::Result;
use crate::snapshot::Note;
use crate::{process, sys};

/// Since what there has been a launch, as bits. A launch sets them all, so it tests only one byte.
static SINCE: AtomicU8 = AtomicU8::new(0);
/// Since the last [`take`].
const TAKEN: u8 = 1;
/// Since the last synchronisation began.
const WAIT_BEGAN: u8 = 2;
/// Since the beginning of the last synchronisation that has ended. A kernel may still be running.
const WAIT_ENDED: u8 = 4;
const ALL: u8 = TAKEN | WAIT_BEGAN | WAIT_ENDED;

#[inline]
pub fn set() {
    // The bits are read first, so that threads do not fight over the cache line.
    if SINCE.load(Relaxed) != ALL {
        set_anew();
    }
}

/// The first launch after a pause is noted at once, since the process may exit before its next audit.
#[cold]
fn set_anew() {
    if SINCE.swap(ALL, Relaxed) & TAKEN == 0 {
        note(Note::LastLaunch);
    }
}

/// Whether there has been a launch since the last call.
pub fn take() -> bool {
    SINCE.fetch_and(!TAKEN, Relaxed) & TAKEN != 0
}

/// Runs a call that waits for launches to finish.
pub fn synchronize(real: impl Fn() -> Result) -> Result {
    SINCE.fetch_and(!WAIT_BEGAN, Relaxed);
    real()?;
    // Another thread's launch meanwhile may not have been waited for.
    let finish = |since| (since & WAIT_BEGAN == 0).then_some(since & !WAIT_ENDED);
    let _ = SINCE.fetch_update(Relaxed, Relaxed, finish);
    Ok(())
}

/// Brings the notes up to date. Shares that have a gate note their launches at its ticks.
pub fn audit() {
    if process::shares().any(|share| share.gate.is_none()) && take() {
        note(Note::LastLaunch);
    }
    if SINCE.load(Relaxed) & WAIT_ENDED != 0 {
        note(Note::LastUnsynchronized);
    }
}

fn note(note: Note) {
    for share in process::shares().filter(|share| share.has_context()) {
        (share.account.ledger.page.note(note)).store(sys::date(), Relaxed);
    }
}

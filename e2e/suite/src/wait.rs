//! Waiting, always with a deadline.

use std::thread;
use std::time::{Duration, Instant};

/// Many times what anything takes on a busy machine, but less than the kubelet's pause after a
/// failed prepare, so that no test passes on the second try.
pub(crate) const PATIENCE: Duration = Duration::from_secs(55);

const POLL: Duration = Duration::from_millis(200);

/// Polls until `check` gives a value. `what` completes "waiting for ...".
#[track_caller]
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    within(PATIENCE, || {
        check().ok_or_else(|| format!("still waiting for {what}"))
    })
}

/// Polls until `check` holds.
#[track_caller]
pub fn until(what: &str, mut check: impl FnMut() -> bool) {
    eventually(what, || check().then_some(()));
}

/// Polls until `check` succeeds, and fails with its last complaint.
#[track_caller]
pub fn within<T>(limit: Duration, mut check: impl FnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + limit;
    loop {
        match check() {
            Ok(value) => return value,
            Err(complaint) if Instant::now() > deadline => panic!("after {limit:?}, {complaint}"),
            Err(_) => thread::sleep(POLL),
        }
    }
}

//! Putting things back, whether the test passes or fails.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

/// Reverses a change when dropped.
#[must_use = "dropping this reverses the change"]
pub struct Undo<'a>(Option<Box<dyn FnOnce() + 'a>>);

impl<'a> Undo<'a> {
    pub fn new(undo: impl FnOnce() + 'a) -> Self {
        Self(Some(Box::new(undo)))
    }
}

impl Drop for Undo<'_> {
    fn drop(&mut self) {
        if let Some(undo) = self.0.take() {
            clean_up(undo);
        }
    }
}

/// Runs a step of a `Drop`. If it fails, so does the test, but it never aborts the other tests.
pub(crate) fn clean_up(step: impl FnOnce()) {
    if thread::panicking() {
        // The panic hook has printed the reason.
        let _ = catch_unwind(AssertUnwindSafe(step));
    } else {
        step();
    }
}

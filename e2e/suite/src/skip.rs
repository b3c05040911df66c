//! Tests that the cluster cannot run.

use std::io::{self, Write};
use std::thread;

/// Says that the calling test is skipped, and why. The test should then return.
///
/// Rust's harness cannot skip a test that has begun, and hides what a passing one prints. So this
/// writes to the process's standard error, which the harness does not capture.
pub fn skip(why: &str) {
    let test = thread::current();
    let line = format!("SKIPPED {}: {why}\n", test.name().unwrap_or_default());
    let written = io::stderr().write_all(line.as_bytes());
    written.expect("standard error is open");
}

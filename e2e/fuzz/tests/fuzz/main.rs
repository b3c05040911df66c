//! No input makes a parser panic, and what one accepts means the same when it is written back.
//!
//! The CSV reader and the shim's files are fuzzed in their own crates.
#![cfg(test)]

#[expect(dead_code, reason = "the allocator's tests use more of them")]
#[path = "../../../../crates/allocator/tests/allocator/cluster.rs"]
mod builders;
mod config;
mod convert;
mod dialects;
mod inventory;
mod selectors;
mod values;

use serde_json::Value;

fn yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap()
}

/// A node with two H100s, of which an admin has partitioned one.
fn inventory() -> Value {
    yaml(include_str!("inventory.yaml"))
}

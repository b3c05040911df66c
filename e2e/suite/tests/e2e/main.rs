//! Real pods, started by real kubelets, on simulated GPUs. `make e2e` runs these.
//!
//! Every test also ends with an audit of its nodes, and checks that they are as it found them. No
//! test assumes which of several suitable GPUs is picked.

mod admission;
mod binding;
mod borrowing;
mod budgets;
mod claims;
mod cli;
mod cluster_faults;
mod conformance;
mod convert;
mod docs;
mod driver;
mod examples;
mod explain;
mod health;
mod helm;
mod hold;
mod host_drivers;
mod idle;
mod images;
mod kueue;
mod limits;
mod managed_memory;
mod metrics;
mod mig;
mod modes;
mod mps;
mod mps_faults;
mod mps_mounts;
mod node_faults;
mod placement;
mod platform;
mod policies;
mod preemption;
mod queue;
mod refusals;
mod requests;
mod resizing;
mod restarts;
mod restrictions;
mod scheduling;
mod security;
mod shm;
mod soak;
mod survivors;
mod taints;
mod tenants;
mod time_slicing;

/// Fails, showing `text`, unless it has all the `parts`.
#[track_caller]
fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in {text:?}");
    }
}

//! Loads the shim into C programs as the plugin would, in a mount namespace of their own. The tests
//! need x86-64, root, a C compiler, `make tools` and `cargo build --workspace`.
//!
//! Those in [`any_gpu`] use the machine's first GPU if `ALIQUOT_REAL_GPU` is set.

#![cfg(test)]

mod any_gpu;
mod bench;
mod borrowing;
mod cards;
mod check;
mod container;
mod failing_closed;
mod files;
mod frameworks;
mod fuzz;
mod gpu;
mod guarantee;
mod loading;
mod order;
mod orders;
mod programs;
mod resizing;
mod sharing;
mod turns;
mod workloads;

//! The library that holds a container to its share of a GPU. `docs/limits.md` says what it promises.
//!
//! The loader puts it into every process of the container, so it runs nothing until a program calls
//! `dlsym` or CUDA, and imports only what `libc.so.6` had in glibc 2.17.
//!
//! - [`lookup`] steers programs to the [`hooks`], however they find CUDA's functions.
//! - `cuInit` sets up the [`process`], with a [`share`] for each limited GPU.
//! - Hooks charge memory to an [`account`], which is one slot of the share's [`ledger`].
//! - Launches wait for their [`turns`].
#![cfg_attr(not(test), no_std)]
#![expect(non_snake_case, reason = "the names are CUDA's")]

extern crate alloc;

mod account;
mod contexts;
#[path = "../../src/contract.rs"]
mod contract;
mod cuda;
mod elf;
mod ffi;
mod hooks;
mod ledger;
// It would replace `dlsym` for the test harness too.
#[cfg_attr(test, expect(dead_code))]
mod lookup;
mod mps;
mod mutex;
mod nvml;
mod pools;
mod process;
#[cfg(all(panic = "abort", not(test)))]
mod runtime;
mod share;
mod sys;
mod thread;
mod turns;

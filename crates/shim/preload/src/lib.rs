//! The library that holds a container to its share of a GPU. `docs/limits.md` says what it promises.
//!
//! The loader puts it into every process of the container, so it does next to nothing until a
//! program calls CUDA, and imports only what `libc.so.6` had in glibc 2.17.
//!
//! - [`lookup`] steers programs to the [`hooks`], however they find CUDA's functions, and [`order`]
//!   however they load them.
//! - `cuInit` sets up the [`process`], with a [`share`] for each limited GPU.
//! - Hooks charge memory to an [`account`], which is one slot of the share's [`ledger`]. A
//!   [`container`] may have a lower limit than its share.
//! - A share may borrow what its [`neighbours`] do not use, by the rules of [`lending`]. One that needs
//!   its memory back waits out the [`shortage`], while a borrower's [`guard`] ends its own process.
//! - Launches wait for their [`turns`], and the ledger shows when the share last [`launched`].
#![cfg_attr(not(test), no_std)]
#![expect(non_snake_case, reason = "the names are CUDA's")]

extern crate alloc;

mod account;
mod container;
mod contexts;
#[path = "../../src/contract.rs"]
mod contract;
mod cuda;
mod elf;
mod ffi;
mod guard;
mod hooks;
mod launched;
mod ledger;
#[path = "../../src/lending.rs"]
mod lending;
mod limits;
mod loader;
// Tests leave this and `order` out, since they would replace the loader's functions for the harness.
#[cfg_attr(test, expect(dead_code))]
mod lookup;
mod mps;
mod mutex;
mod neighbours;
mod nvml;
#[cfg_attr(test, expect(dead_code))]
mod order;
mod pools;
mod process;
#[cfg(all(panic = "abort", not(test)))]
mod runtime;
mod share;
mod shortage;
mod signals;
#[path = "../../src/snapshot.rs"]
#[expect(dead_code, reason = "only the plugin reports reclaims")]
mod snapshot;
mod sys;
mod thread;
mod turns;

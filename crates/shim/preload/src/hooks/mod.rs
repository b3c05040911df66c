//! The functions that stand in for NVIDIA's, by family.
//!
//! Imports of another process's memory have no hook, because that process pays for it.

mod allocations;
mod arrays;
mod code;
mod contexts;
mod graphs;
mod launches;
mod linear;
mod pools;
mod reports;
mod virtual_memory;

//! What docs/security.md promises.
#![cfg(test)]

mod accounts;
mod controller;
mod input;
mod nodes;
mod tenants;

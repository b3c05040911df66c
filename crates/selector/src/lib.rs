//! CEL device selectors, with the meaning that Kubernetes gives them.
//!
//! The API server has type-checked a selector before we see it, so there is no type checker here.
//! What this crate lacks is refused by name, and every evaluation has a budget.
#![forbid(unsafe_code)]

mod cache;
mod check;
mod cost;
mod device;
mod error;
mod library;
mod memo;
mod program;
mod rewrite;
mod selector;
mod tree;

pub use cache::Selectors;
pub use error::{EvalError, InvalidSelector};
pub use selector::Selector;

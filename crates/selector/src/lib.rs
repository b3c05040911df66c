//! CEL device selectors, with the meaning that Kubernetes gives them.
//!
//! There is no type checker here. The API server has checked a request's or a class's selector, but
//! not one in a GpuConfig, where a wrong type is an error when the selector is evaluated.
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

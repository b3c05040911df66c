//! NVIDIA's CEL selectors, rewritten through their syntax trees.

mod scope;
mod syntax;
mod terms;

use aliquot_api::DRIVER;
pub use aliquot_dialect::{attribute, literal as quote};
use aliquot_selector::Selector;
use serde_json::{Value, json};

pub use self::terms::Terms;
use crate::report::{Outcome, Remark};

/// How a selector reads a GPU's memory.
pub fn memory() -> String {
    format!("device.capacity[{DRIVER:?}].memory")
}

/// An entry for a list of selectors, once Aliquot has accepted its expression.
pub fn selector(expression: &str) -> Outcome<Value> {
    Selector::compile(expression).map_err(|error| Remark::new("", error))?;
    Ok(json!({"cel": {"expression": expression}}))
}

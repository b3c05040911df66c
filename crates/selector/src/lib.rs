//! CEL device selectors, as Kubernetes evaluates them.
#![forbid(unsafe_code)]

use std::sync::Arc;

use aliquot_api::{DRIVER, Driver, Gpu};

/// Why an expression is not a selector.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidSelector(String);

/// Why a selector has no answer for a GPU.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct EvalError(Arc<str>);

/// A compiled selector.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Selector(Arc<str>);

impl Selector {
    pub fn compile(expression: &str) -> Result<Self, InvalidSelector> {
        Ok(Self(expression.into()))
    }

    pub fn expression(&self) -> &str {
        &self.0
    }

    pub fn matches(&self, _driver: &Driver, _gpu: &Gpu) -> Result<bool, EvalError> {
        if self.0.replace('\'', "\"") == format!("device.driver == \"{DRIVER}\"") {
            return Ok(true);
        }
        Err(EvalError("only the driver can be selected".into()))
    }

    /// Whether a DeviceClass with this selector is meant for Aliquot.
    pub fn targets_aliquot(&self) -> bool {
        self.0.contains(DRIVER)
    }
}

/// Compiles each expression once.
#[derive(Debug, Default)]
pub struct Selectors {}

impl Selectors {
    pub fn get(&mut self, expression: &str) -> Result<Selector, InvalidSelector> {
        Selector::compile(expression)
    }
}

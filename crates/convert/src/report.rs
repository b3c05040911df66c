//! What the user is told: problems, which stop the conversion, and warnings.

use std::fmt::{self, Display};

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::object::Object;

/// A problem or a warning about one field. Each caller adds its own part to the front of the path.
#[derive(Clone, Debug)]
pub struct Remark {
    field: String,
    message: String,
}

pub type Outcome<T = ()> = Result<T, Remark>;

impl Remark {
    pub fn new(field: impl Display, message: impl Display) -> Self {
        Self {
            field: field.to_string(),
            message: message.to_string(),
        }
    }

    pub fn under(self, parent: impl Display) -> Self {
        let field = format!("{parent}.{}", self.field).trim_matches('.').into();
        Self { field, ..self }
    }
}

impl Display for Remark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.field.as_str() {
            "" => f.write_str(&self.message),
            field => write!(f, "{field}: {}", self.message),
        }
    }
}

pub fn refuse<T>(field: impl Display, message: impl Display) -> Outcome<T> {
    Err(Remark::new(field, message))
}

pub trait Under {
    /// Puts the remark's field under `parent`.
    fn under(self, parent: impl Display) -> Self;
}

impl<T> Under for Outcome<T> {
    fn under(self, parent: impl Display) -> Self {
        self.map_err(|remark| remark.under(parent))
    }
}

/// Reads `value` as a `T`, or names the field that does not fit.
pub fn typed<T: DeserializeOwned>(value: &Value) -> Outcome<T> {
    serde_path_to_error::deserialize(value).map_err(|e| Remark::new(e.path(), e.inner()))
}

#[derive(Default)]
pub struct Report {
    pub problems: Vec<String>,
    pub warnings: Vec<String>,
}

impl Report {
    pub fn problem(&mut self, object: &Object, remark: &Remark) {
        self.problems.push(format!("{object}: {remark}"));
    }

    pub fn warn(&mut self, object: &Object, remark: &Remark) {
        self.warnings.push(format!("{object}: {remark}"));
    }

    /// Notes a failure as a problem of `object`.
    pub fn check<T>(&mut self, object: &Object, outcome: Outcome<T>) -> Option<T> {
        outcome.inspect_err(|r| self.problem(object, r)).ok()
    }
}

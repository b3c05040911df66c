//! The findings of `kubectl aliquot doctor`. The plugin serves the checks that only it can make.

use serde::{Deserialize, Serialize};

/// One finding. It names no node, so that the same finding on many nodes is equal.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Check {
    pub name: String,
    pub outcome: Outcome,
    pub detail: String,
    /// What to do about it. Only a check that has passed has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Outcome {
    Passed,
    /// Claims work, but not all of them, or not everywhere.
    Warning,
    Failed,
    /// The check was not made, because the user lacks a permission.
    Skipped,
}

impl Check {
    /// The plugin answers with a list of checks at `<PATH>/<runtime>/<major version>`, as in
    /// the Node's `containerRuntimeVersion`.
    pub const PATH: &str = "/checks";

    pub fn passed(name: &str, detail: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            outcome: Outcome::Passed,
            detail: detail.into(),
            fix: None,
        }
    }

    pub fn warning(name: &str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            outcome: Outcome::Warning,
            ..Self::failed(name, detail, fix)
        }
    }

    pub fn skipped(name: &str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            outcome: Outcome::Skipped,
            ..Self::failed(name, detail, fix)
        }
    }

    pub fn failed(name: &str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            outcome: Outcome::Failed,
            fix: Some(fix.into()),
            ..Self::passed(name, detail)
        }
    }
}

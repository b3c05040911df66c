//! What every review is given, and what it returns.

use anyhow::Context;
use json_patch::Patch;
use k8s_openapi::api::resource::v1::DeviceClaim;
use serde::Deserialize;
use serde_json::Value;

/// What is under review.
pub struct Subject {
    pub namespace: String,
    pub object: Value,
    /// This is null, unless the review is of an update.
    pub old: Value,
    /// The dialect that the review's path names, or else the short form.
    pub dialect: String,
}

impl Subject {
    /// The value at a path such as `spec.devices`.
    pub fn at(&self, path: &str) -> &Value {
        path.split('.').fold(&self.object, |outer, key| &outer[key])
    }

    /// The devices that a claim or a template asks for, with their path in it.
    pub fn devices(&self) -> anyhow::Result<(&'static str, DeviceClaim)> {
        let path = match self.object["kind"].as_str() {
            Some("ResourceClaimTemplate") => "spec.spec.devices",
            _ => "spec.devices",
        };
        Ok((path, DeviceClaim::deserialize(self.at(path)).context(path)?))
    }
}

/// An error refuses the object, and is shown to its author.
pub type Verdict = anyhow::Result<Admitted>;

/// An object is let in, with these changes.
#[derive(Default)]
pub struct Admitted {
    pub patch: Patch,
    pub warnings: Vec<String>,
}

impl Admitted {
    pub fn changed(before: &Value, after: &Value) -> Self {
        let (patch, warnings) = (json_patch::diff(before, after), Vec::new());
        Self { patch, warnings }
    }

    pub fn warning(mut self, warnings: impl IntoIterator<Item = String>) -> Self {
        self.warnings.extend(warnings);
        self
    }
}

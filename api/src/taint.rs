//! Kubernetes' device taints: the rules that set them, and the tolerations that get past them.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

/// One of a request's `tolerations`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Toleration {
    /// Empty for any key.
    pub key: String,
    pub operator: String,
    pub value: String,
    /// Empty for any effect.
    pub effect: String,
    /// Only Kubernetes' eviction reads it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub toleration_seconds: Option<i64>,
}

/// The `spec` of a DeviceTaintRule, in any version of its API.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TaintRule {
    /// `None` selects no device, and an empty one selects all.
    pub device_selector: Option<TaintSelector>,
    pub taint: Taint,
}

/// A device must match each field that is set.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TaintSelector {
    pub driver: Option<String>,
    /// Aliquot's pools are named after their nodes.
    pub pool: Option<String>,
    /// As in [`crate::Gpu::device_name`].
    pub device: Option<String>,
    /// Kubernetes 1.35 removed this field.
    pub device_class_name: Option<String>,
    /// Kubernetes 1.35 removed this field.
    pub selectors: Vec<CelSelector>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum CelSelector {
    Cel { expression: String },
}

impl Taint {
    /// Whether it keeps off the requests that do not tolerate it. Kubernetes has every consumer
    /// treat an unknown effect as `None`.
    pub fn has_effect(&self) -> bool {
        matches!(&*self.effect, "NoSchedule" | "NoExecute")
    }

    pub fn is_tolerated_by(&self, tolerations: &[Toleration]) -> bool {
        tolerations.iter().any(|toleration| {
            ["", &self.key].contains(&&*toleration.key)
                && ["", &self.effect].contains(&&*toleration.effect)
                && match &*toleration.operator {
                    "" | "Equal" => toleration.value == self.value,
                    operator => operator == "Exists",
                }
        })
    }
}

/// A taint displays as kubectl writes a node's.
impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key, value, effect } = self;
        let equals = if value.is_empty() { "" } else { "=" };
        write!(f, "{key}{equals}{value}:{effect}")
    }
}

#[cfg(feature = "crd")]
mod kubernetes {
    use k8s_openapi::api::resource::v1::{DeviceTaintRule, DeviceToleration};
    use kube::api::{ApiResource, DynamicObject};
    use serde::Deserialize;

    use super::{TaintRule, Toleration};

    impl TaintRule {
        /// The versions in which an API server may serve the rules, newest first: those of
        /// Kubernetes 1.37, of 1.36, and of earlier ones. Before 1.37 none is served by default.
        pub fn apis() -> [ApiResource; 3] {
            let newest = ApiResource::erase::<DeviceTaintRule>(&());
            ["v1", "v1beta2", "v1alpha3"].map(|version| ApiResource {
                version: version.into(),
                api_version: format!("{}/{version}", newest.group),
                ..newest.clone()
            })
        }
    }

    /// A rule that cannot be read selects no device.
    impl From<DynamicObject> for TaintRule {
        fn from(rule: DynamicObject) -> Self {
            Self::deserialize(&rule.data["spec"]).unwrap_or_default()
        }
    }

    impl From<DeviceToleration> for Toleration {
        fn from(toleration: DeviceToleration) -> Self {
            Self {
                key: toleration.key.unwrap_or_default(),
                operator: toleration.operator.unwrap_or_else(|| "Equal".into()),
                value: toleration.value.unwrap_or_default(),
                effect: toleration.effect.unwrap_or_default(),
                toleration_seconds: toleration.toleration_seconds,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_toleration_must_match_in_each_field_that_it_sets() {
        let taint = Taint {
            key: "a".into(),
            value: "1".into(),
            effect: "NoExecute".into(),
        };
        for (fields, tolerates) in [
            (["", "Exists", "", ""], true),
            (["a", "Exists", "", "NoExecute"], true),
            (["a", "Equal", "1", ""], true),
            (["a", "Equal", "", ""], false),
            (["b", "Exists", "", ""], false),
            (["a", "Exists", "", "NoSchedule"], false),
            (["a", "Gt", "1", ""], false),
        ] {
            let [key, operator, value, effect] = fields.map(String::from);
            let toleration = Toleration {
                key,
                operator,
                value,
                effect,
                toleration_seconds: Some(0),
            };
            assert_eq!(
                taint.is_tolerated_by(&[toleration]),
                tolerates,
                "{fields:?}"
            );
        }
    }
}

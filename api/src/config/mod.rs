//! `GpuConfig` as users write it.

mod alternatives;
mod combine;
mod idle_timeout;
mod keywords;
mod resolve;

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use self::alternatives::DeviceSelector;

pub use self::idle_timeout::IdleTimeout;
pub use self::keywords::{Interval, Policy, Scope};
use crate::{API_VERSION, Bytes, InvalidValue, Memory, Percent, ProfileName, ShareSize, Strategy};

const HEADER: [(&str, &str); 2] = [("apiVersion", API_VERSION), ("kind", "GpuConfig")];

/// Why a config cannot be used. Each message names the field.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidConfig {
    #[error("the parameters must start with apiVersion: {API_VERSION} and kind: GpuConfig")]
    NotAGpuConfig,
    #[error("{field}: {problem}")]
    Field { field: String, problem: String },
}

impl InvalidConfig {
    pub(crate) fn field(field: impl ToString, problem: impl ToString) -> Self {
        Self::Field {
            field: field.to_string(),
            problem: problem.to_string(),
        }
    }
}

/// The opaque parameters of a claim or a DeviceClass. Every field is optional.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct GpuConfig {
    memory: Option<Memory>,
    max_memory: Option<Memory>,
    compute: Option<Percent>,
    idle_timeout: Option<IdleTimeout>,
    sharing: Option<SharingConfig>,
    mig: Option<MigConfig>,
    placement: Option<Policies>,
    managed_memory: Option<bool>,
    // Configs are merged through their JSON, but these two have rules of their own.
    #[serde(skip_serializing)]
    selectors: Option<Vec<DeviceSelector>>,
    #[serde(skip_serializing)]
    first_available: Option<Vec<GpuConfig>>,
}

/// How to choose among the places where a request fits. One that is unset is the cluster's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a map, such as {gpu: Spread}"
)]
pub struct Policies {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<Policy>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<Policy>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[serde(expecting = "a map, such as {strategy: MPS}")]
struct SharingConfig {
    #[serde(deserialize_with = "time_slicing_or_mps")]
    strategy: Option<Strategy>,
    time_slicing_config: Option<TimeSlicingConfig>,
    mps_config: Option<MpsConfig>,
}

/// Reads `sharing.strategy`, in any letter case. A config chooses `Whole` and `MIG` by other fields.
fn time_slicing_or_mps<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Strategy>, D::Error> {
    let text = match Value::deserialize(from)? {
        Value::Null => return Ok(None),
        Value::String(text) => text.trim().to_owned(),
        other => other.to_string(),
    };
    let mut allowed = [Strategy::TimeSlicing, Strategy::Mps].into_iter();
    let found = allowed.find(|it| it.name().eq_ignore_ascii_case(&text));
    let unknown = || Error::custom(InvalidValue::new(&text, "is not one of TimeSlicing, MPS"));
    found.map(Some).ok_or_else(unknown)
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a map, such as {interval: Long}"
)]
struct TimeSlicingConfig {
    interval: Option<Interval>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[serde(expecting = "a map, such as {shmSize: 16Gi}")]
struct MpsConfig {
    default_active_thread_percentage: Option<Percent>,
    default_pinned_device_memory_limit: Option<Bytes>,
    default_per_device_pinned_memory_limit: Option<BTreeMap<String, Bytes>>,
    multi_user: Option<bool>,
    shm_size: Option<Bytes>,
    scope: Option<Scope>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[serde(expecting = "a map, such as {profile: 1g.10gb} or {}")]
struct MigConfig {
    profile: Option<ProfileName>,
}

impl GpuConfig {
    /// Reads opaque parameters. Unknown fields are refused.
    pub fn parse(parameters: &Value) -> Result<Self, InvalidConfig> {
        let mut fields = parameters.as_object().cloned().unwrap_or_default();
        for (key, value) in HEADER {
            if fields.remove(key) != Some(value.into()) {
                return Err(InvalidConfig::NotAGpuConfig);
            }
        }
        Self::from_fields(fields)
    }

    /// The opaque parameters that have these fields, which are not checked.
    pub fn parameters(fields: Map<String, Value>) -> Value {
        let header = HEADER.map(|(key, value)| (key.to_owned(), Value::from(value)));
        header.into_iter().chain(fields).collect()
    }

    /// This config, with another `memory` and `compute`.
    #[must_use]
    pub fn with_share(self, memory: Memory, compute: Option<Percent>) -> Self {
        Self {
            memory: Some(memory),
            compute,
            ..self
        }
    }

    /// The config that sets nothing but what `size` does.
    pub fn of_size(ShareSize { memory, compute }: ShareSize) -> Self {
        Self {
            memory,
            compute,
            ..Self::default()
        }
    }

    pub fn max_memory(&self) -> Option<Memory> {
        self.max_memory
    }

    /// This config, with a MIG profile in place of its size.
    #[must_use]
    pub fn with_profile(self, profile: ProfileName) -> Self {
        Self {
            memory: None,
            compute: None,
            mig: Some(MigConfig {
                profile: Some(profile),
            }),
            ..self
        }
    }

    fn from_fields(fields: Map<String, Value>) -> Result<Self, InvalidConfig> {
        serde_path_to_error::deserialize(Value::Object(fields))
            .map_err(|error| InvalidConfig::field(error.path(), error.inner()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(yaml: &str) -> Result<GpuConfig, InvalidConfig> {
        let header = format!("apiVersion: {API_VERSION}\nkind: GpuConfig\n");
        GpuConfig::parse(&serde_saphyr::from_str(&(header + yaml)).unwrap())
    }

    pub(super) fn config(yaml: &str) -> GpuConfig {
        parse(yaml).unwrap()
    }

    #[test]
    fn other_spellings_mean_the_same() {
        assert_eq!(
            config("memory: 1073741824\ncompute: 25%\nsharing: {strategy: mps, mpsConfig: null}"),
            config("memory: 1Gi\ncompute: 25\nsharing: {strategy: MPS}")
        );
    }

    #[test]
    fn a_profile_is_read_as_any_of_nvidias_tools_write_it() {
        for name in ["MIG 1g.10gb+me", "mig-1g.10gb+me", "' 1G.10GB+ME'"] {
            let written = config(&format!("mig: {{profile: {name}}}"));
            assert_eq!(written, config("mig: {profile: 1g.10gb+me}"));
        }
    }

    #[test]
    fn an_error_names_the_field_and_the_value() {
        for (yaml, start) in [
            ("memory: 4GB", r#"memory: "4GB" has a unit that"#),
            (
                "compute: 0.5",
                r#"compute: "0.5" is not a whole percentage"#,
            ),
            (
                "idleTimeout: 600",
                r#"idleTimeout: "600" is not a duration"#,
            ),
            ("mig: {profile: 1g}", r#"mig.profile: "1g" is not a MIG"#),
            (
                "mig: true",
                "mig: invalid type: boolean `true`, expected a map",
            ),
            ("memroy: 4Gi", "memroy: unknown field `memroy`, expected"),
            (
                "sharing: MPS",
                r#"sharing: invalid type: string "MPS", expected a map"#,
            ),
            (
                "sharing: {strategy: Fast}",
                r#"sharing.strategy: "Fast" is not one of TimeSlicing, MPS"#,
            ),
            (
                "sharing: {strategy: MIG}",
                r#"sharing.strategy: "MIG" is not one of TimeSlicing, MPS"#,
            ),
        ] {
            let error = parse(yaml).unwrap_err().to_string();
            assert!(error.starts_with(start), "{error}");
        }
    }

    #[test]
    fn another_kind_is_refused() {
        let nvidia =
            serde_json::json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig"});
        assert_eq!(GpuConfig::parse(&nvidia), Err(InvalidConfig::NotAGpuConfig));
    }
}

//! Dialects as the chart writes them, checked when they are read.

use std::collections::BTreeMap;

use aliquot_api::{Bytes, GpuConfig, Memory};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::InvalidPod;
use crate::classes::Classes;
use crate::variables::Variable;

/// The name of the dialect that is read in every pod.
pub const SHORT_FORM: &str = "aliquot";

/// The other systems' domains, in which they have more names for GPUs than any dialect knows.
const DOMAINS: [&str; 4] = ["nvidia.com/", "volcano.sh/", "aliyun.com/", "nvshare.com/"];

const BUILT_IN: &str = include_str!("../../../deploy/helm/aliquot/dialects.yaml");

#[derive(Debug, thiserror::Error)]
#[error("dialects.{field}: {problem}")]
pub struct InvalidDialect {
    field: String,
    problem: String,
}

/// One system's vocabulary. `docs/admission.md` describes each field.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Dialect {
    pub(crate) count: Option<String>,
    pub(crate) memory: Option<String>,
    /// The unit of `memory` and `max_memory`. Without one, they are in bytes.
    pub(crate) memory_unit: Option<Bytes>,
    pub(crate) memory_percentage: Option<String>,
    pub(crate) max_memory: Option<String>,
    pub(crate) when_both: Option<Winner>,
    pub(crate) default_memory: Option<Memory>,
    pub(crate) compute: Option<String>,
    pub(crate) clamp_compute: bool,
    pub(crate) mig_prefix: Option<String>,
    pub(crate) replica: Option<String>,
    /// How many of `replica` make a GPU.
    pub(crate) replicas: Option<u16>,
    pub(crate) ignored: Vec<String>,
    pub(crate) one_gpu: bool,
    pub(crate) config: Map<String, Value>,
    pub(crate) device_class: Option<String>,
    pub(crate) schedulers: Vec<String>,
    pub(crate) variables: BTreeMap<String, Variable>,
    pub(crate) use_models: Option<String>,
    pub(crate) avoid_models: Option<String>,
    pub(crate) use_silences_avoid: bool,
    pub(crate) use_uuids: Option<String>,
    pub(crate) avoid_uuids: Option<String>,
    pub(crate) same_numa_node: Option<String>,
    /// The annotation that names a `sharing.strategy`.
    pub(crate) strategy: Option<String>,
    /// By annotation and then by its value, the fields of a GpuConfig.
    pub(crate) settings: BTreeMap<String, BTreeMap<String, Map<String, Value>>>,
    /// See [`Dialects::with_classes`].
    #[serde(skip)]
    pub(crate) classes: Classes,
}

/// Which amount applies when a container gives its memory both as a size and as a percentage.
#[derive(Clone, Copy, Debug, Deserialize)]
pub(crate) enum Winner {
    Memory,
    Percentage,
}

impl Dialect {
    /// Whether `resource` is one of its resource names.
    pub fn has_name(&self, resource: &str) -> bool {
        self.names().any(|name| name == resource)
            || self.mig_profile(resource).is_some()
            || self.classes.contains_key(resource)
    }

    /// The dialect's resource names, except those of MIG profiles and classes.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        let names = [
            &self.count,
            &self.memory,
            &self.memory_percentage,
            &self.max_memory,
            &self.compute,
            &self.replica,
        ];
        let names = names.into_iter().flatten().chain(&self.ignored);
        names.map(String::as_str)
    }

    /// The name that counts memory in a unit of the dialect's own, and that unit.
    pub fn memory_unit(&self) -> Option<(&str, Bytes)> {
        self.memory.as_deref().zip(self.memory_unit)
    }

    /// The annotations that it reads.
    pub fn annotations(&self) -> impl Iterator<Item = &String> {
        let named = [
            &self.use_models,
            &self.avoid_models,
            &self.use_uuids,
            &self.avoid_uuids,
            &self.same_numa_node,
            &self.strategy,
        ];
        named.into_iter().flatten().chain(self.settings.keys())
    }

    pub fn has_scheduler(&self, name: &str) -> bool {
        self.schedulers.iter().any(|own| own == name)
    }

    pub(crate) fn mig_profile<'a>(&self, resource: &'a str) -> Option<&'a str> {
        resource.strip_prefix(self.mig_prefix.as_deref()?)
    }

    fn check(&self) -> Result<(), (&'static str, String)> {
        let is_plain = |unit| unit == Bytes::mib(1) || unit == Bytes::gib(1);
        if !self.variables.is_empty() && !self.memory_unit.is_some_and(is_plain) {
            return Err(("memoryUnit", "must be 1Mi or 1Gi beside variables".into()));
        }
        if self.replicas.is_some_and(|n| !(1..=100).contains(&n)) {
            return Err(("replicas", "must be from 1 to 100".into()));
        }
        let parse = |fields: &Map<_, _>| GpuConfig::parse(&GpuConfig::parameters(fields.clone()));
        parse(&self.config).map_err(|error| ("config", error.to_string()))?;
        for fields in self.settings.values().flat_map(BTreeMap::values) {
            parse(fields).map_err(|error| ("settings", error.to_string()))?;
        }
        Ok(())
    }
}

/// Whether a resource name is in the domain of one of the systems that the dialects are for.
pub fn is_other_systems(resource: &str) -> bool {
    DOMAINS.iter().any(|domain| resource.starts_with(domain))
}

/// Every dialect, by name.
#[derive(Clone, Debug)]
pub struct Dialects(BTreeMap<String, Dialect>);

impl Dialects {
    pub fn built_in() -> Self {
        Self::new(&Map::new().into()).expect("the built-in dialects are valid")
    }

    /// The built-in dialects, with `overrides` as a JSON merge patch.
    pub fn new(overrides: &Value) -> Result<Self, InvalidDialect> {
        let invalid = |field: String, problem: String| InvalidDialect { field, problem };
        let mut all: Value = serde_saphyr::from_str(BUILT_IN).expect("the file is YAML");
        json_patch::merge(&mut all, overrides);
        let all: BTreeMap<String, Dialect> = serde_path_to_error::deserialize(all)
            .map_err(|error| invalid(error.path().to_string(), error.inner().to_string()))?;
        for (name, dialect) in &all {
            let checked = dialect.check();
            checked.map_err(|(field, problem)| invalid(format!("{name}.{field}"), problem))?;
        }
        Ok(Self(all))
    }

    pub fn get(&self, name: &str) -> Option<&Dialect> {
        self.0.get(name)
    }

    pub(crate) fn get_mut(&mut self, name: &str) -> Option<&mut Dialect> {
        self.0.get_mut(name)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Dialect)> {
        self.0.iter().map(|(name, dialect)| (&**name, dialect))
    }

    /// The dialects that are read in a pod that has `chosen` enabled. `chosen` comes first.
    pub(crate) fn spoken(&self, chosen: Option<&str>) -> Result<Vec<(&str, &Dialect)>, InvalidPod> {
        let find = |wanted| self.iter().find(|(name, _)| *name == wanted);
        let chosen = chosen.filter(|name| *name != SHORT_FORM).map(|name| {
            find(name).ok_or_else(|| InvalidPod::NoDialect {
                name: name.into(),
                known: Vec::from_iter(self.0.keys().map(String::as_str)).join(", "),
            })
        });
        Ok(Vec::from_iter(
            chosen.transpose()?.into_iter().chain(find(SHORT_FORM)),
        ))
    }
}

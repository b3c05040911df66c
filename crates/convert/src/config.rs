//! The two kinds of device that NVIDIA's drivers hand out, and the `GpuConfig` that asks for each.

use aliquot_api::{Attribute, Bytes, DRIVER, GpuConfig, MAX_DEVICES, ManagedMemory};
use serde_json::{Map, Value, json};

use crate::report::{Outcome, Remark};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Device {
    #[default]
    Gpu,
    Mig,
}

impl Device {
    /// Aliquot's name for one of NVIDIA's attributes of such a device.
    pub fn attribute(self, name: &str) -> Result<&str, String> {
        match (self, name) {
            (Self::Mig, "parentUUID") => Ok("uuid"),
            (Self::Mig, "parentIndex") => Ok("index"),
            (Self::Mig, "uuid" | "index") => Err(format!(
                "Aliquot makes MIG instances on demand, so none has a {name} to ask for; \
                 name its profile, and its GPU by parentUUID"
            )),
            (Self::Mig, "profile") => Err("Aliquot needs the profile by name: \
                 write profile == '...' or profile in [...], joined to the rest by &&"
                .into()),
            _ if Attribute::find(&format!("{DRIVER}/{name}")).is_some() => Ok(name),
            _ => Err(format!("Aliquot's GPUs have no attribute {name:?}")),
        }
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct Config {
    pub device: Device,
    pub profile: Option<String>,
    /// The least that a MIG instance must have.
    pub memory: Option<Bytes>,
    /// As NVIDIA's current driver spells it, which is Aliquot's spelling too.
    pub sharing: Option<Value>,
}

impl Config {
    fn parameters(&self) -> Value {
        let mut fields = Map::new();
        if let Some(memory) = self.memory {
            fields.insert("memory".into(), json!(memory));
        }
        if self.device == Device::Mig {
            let named = self.profile.iter().map(|name| ("profile", name.as_str()));
            fields.insert("mig".into(), named.collect());
        }
        // NVIDIA accepts time-slicing for MIG but ignores it, so the setting is dropped.
        let is_idle =
            |s: &Value| self.device == Device::Mig && *s == json!({"strategy": "TimeSlicing"});
        if let Some(sharing) = self.sharing.as_ref().filter(|sharing| !is_idle(sharing)) {
            fields.insert("sharing".into(), sharing.clone());
        }
        GpuConfig::parameters(fields)
    }

    /// Whether it asks for nothing but a whole GPU.
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Reads it as the controller will, for a request for `count` GPUs.
    pub fn check(&self, count: usize) -> Outcome<GpuConfig> {
        let checked = GpuConfig::parse(&self.parameters()).and_then(|config| {
            config
                .resolve(count, ManagedMemory::default())
                .map(|_| config)
        });
        checked.map_err(|error| Remark::new("", error))
    }

    /// Checks the config as a class's, for the largest count that it could serve. Under MPS, a MIG
    /// request has a count of one.
    pub fn check_for_class(&self) -> Outcome<GpuConfig> {
        self.check(match self.device {
            Device::Gpu => MAX_DEVICES,
            Device::Mig => 1,
        })
    }

    /// As an entry of a class's or a claim's `config`. With no `requests`, it applies to all.
    fn entry(&self, requests: &[&str]) -> Value {
        let opaque = json!({"driver": DRIVER, "parameters": self.parameters()});
        match requests {
            [] => json!({"opaque": opaque}),
            _ => json!({"requests": requests, "opaque": opaque}),
        }
    }
}

/// A claim's entries for all its requests' configs: one for each config that differs.
pub fn entries(configs: &[(&str, &Config)]) -> Vec<Value> {
    let mut groups = Vec::<(&Config, Vec<&str>)>::new();
    for (request, config) in configs.iter().filter(|(_, config)| !config.is_empty()) {
        match groups.iter_mut().find(|(other, _)| other == config) {
            Some((_, requests)) => requests.push(request),
            None => groups.push((config, vec![request])),
        }
    }
    let entry = |(config, requests): &(&Config, Vec<&str>)| {
        config.entry(if requests.len() == configs.len() {
            &[]
        } else {
            requests
        })
    };
    groups.iter().map(entry).collect()
}

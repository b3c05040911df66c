//! What tests ask for: requests, the claims that hold them, and classes.

use aliquot_api::{API_VERSION, DRIVER};
use k8s_openapi::api::resource::v1 as resource;
use serde_json::{Value, json};

use crate::cluster::unique_name;
use crate::manifest::{merge, push};
use crate::{Undo, create_global, yaml};

/// One request of a claim.
#[derive(Clone)]
pub struct Request {
    name: String,
    exactly: Value,
    config: String,
}

/// A request for one GPU, with the fields of a `GpuConfig` in YAML. `{}` is the whole GPU.
pub fn gpu(config: &str) -> Request {
    Request {
        name: "gpu".into(),
        exactly: json!({"deviceClassName": DRIVER, "selectors": []}),
        config: config.into(),
    }
}

impl Request {
    pub fn named(mut self, name: &str) -> Self {
        self.name = name.into();
        self
    }

    pub fn count(mut self, count: usize) -> Self {
        self.exactly["count"] = count.into();
        self
    }

    pub fn class(mut self, class: &DeviceClass) -> Self {
        self.exactly["deviceClassName"] = json!(class.name);
        self
    }

    pub fn selecting(mut self, expression: &str) -> Self {
        let selector = json!({"cel": {"expression": expression}});
        push(&mut self.exactly["selectors"], selector);
        self
    }

    /// Takes this GPU or none.
    pub fn on(self, uuid: &str) -> Self {
        self.selecting(&format!("device.attributes['{DRIVER}'].uuid == '{uuid}'"))
    }

    /// Merges YAML into its `exactly`.
    pub fn with(mut self, fields: &str) -> Self {
        merge(&mut self.exactly, yaml(fields));
        self
    }
}

impl From<&str> for Request {
    fn from(config: &str) -> Self {
        gpu(config)
    }
}

/// The `spec.devices` of a ResourceClaim.
pub(crate) fn devices(requests: &[Request]) -> Value {
    let exact = requests
        .iter()
        .map(|r| json!({"name": r.name, "exactly": r.exactly}));
    let configured = requests.iter().filter(|request| request.config != "{}");
    let config = configured.map(|r| json!({"requests": [r.name], "opaque": opaque(&r.config)}));
    json!({"requests": exact.collect::<Value>(), "config": config.collect::<Value>()})
}

/// The `opaque` of a claim's or a class's config, with these fields of a `GpuConfig`.
pub fn opaque(config: &str) -> Value {
    let mut parameters = yaml(config);
    parameters["apiVersion"] = API_VERSION.into();
    parameters["kind"] = "GpuConfig".into();
    json!({"driver": DRIVER, "parameters": parameters})
}

/// A ResourceClaim or a ResourceClaimTemplate, for pods to name.
#[derive(Clone)]
pub struct Claim {
    pub(crate) name: String,
    /// The field by which a pod names it.
    pub(crate) field: &'static str,
}

impl Claim {
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What a container lists in order to get the whole claim.
    pub fn all(&self) -> Value {
        json!({"name": self.name})
    }

    /// What a container lists in order to get one request.
    pub fn request(&self, request: &str) -> Value {
        json!({"name": self.name, "request": request})
    }
}

/// An admin's class, which is deleted when dropped.
pub struct DeviceClass {
    name: String,
    _delete: Undo<'static>,
}

impl DeviceClass {
    /// A class that fixes the given fields of a `GpuConfig`.
    pub fn new(config: &str) -> Self {
        Self::from_manifest(json!({
            "metadata": {"name": unique_name("e2e")},
            "spec": {"selectors": selectors(DRIVER), "config": [{"opaque": opaque(config)}]},
        }))
    }

    /// The class of all of another driver's devices, under the driver's name.
    pub fn of_driver(driver: &str) -> Self {
        let spec = json!({"selectors": selectors(driver)});
        Self::from_manifest(json!({"metadata": {"name": driver}, "spec": spec}))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn from_manifest(manifest: Value) -> Self {
        let name = manifest["metadata"]["name"].as_str();
        Self {
            name: name.expect("a class has a name").into(),
            _delete: create_global::<resource::DeviceClass>(manifest),
        }
    }
}

fn selectors(driver: &str) -> Value {
    json!([{"cel": {"expression": format!("device.driver == {driver:?}")}}])
}

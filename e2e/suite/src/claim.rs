//! What tests ask for: requests, the claims that hold them, and classes.

use aliquot_api::{API_VERSION, DRIVER};
use k8s_openapi::api::resource::v1 as resource;
use kube::Api;
use kube::api::DeleteParams;
use serde_json::{Value, json};

use crate::cluster::{call, create, unique_name};
use crate::undo::clean_up;
use crate::{client, yaml};

/// One request of a claim.
#[derive(Clone)]
pub struct Request {
    name: String,
    class: String,
    count: usize,
    config: String,
}

/// A request for one GPU, with the fields of a `GpuConfig` in YAML. `{}` is the whole GPU.
pub fn gpu(config: &str) -> Request {
    Request {
        name: "gpu".into(),
        class: DRIVER.into(),
        count: 1,
        config: config.into(),
    }
}

impl Request {
    pub fn named(mut self, name: &str) -> Self {
        self.name = name.into();
        self
    }

    pub fn count(mut self, count: usize) -> Self {
        self.count = count;
        self
    }

    pub fn class(mut self, class: &DeviceClass) -> Self {
        self.class.clone_from(&class.name);
        self
    }
}

impl From<&str> for Request {
    fn from(config: &str) -> Self {
        gpu(config)
    }
}

/// The `spec` of a ResourceClaim.
pub(crate) fn spec(requests: &[Request]) -> Value {
    let exact = requests.iter().map(|request| {
        let exactly = json!({"deviceClassName": request.class, "count": request.count});
        json!({"name": request.name, "exactly": exactly})
    });
    let configured = requests.iter().filter(|request| request.config != "{}");
    let config = configured.map(|r| json!({"requests": [r.name], "opaque": opaque(&r.config)}));
    json!({"devices": {"requests": exact.collect::<Value>(), "config": config.collect::<Value>()}})
}

fn opaque(config: &str) -> Value {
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
}

impl DeviceClass {
    /// A class that fixes the given fields of a `GpuConfig`.
    pub fn new(config: &str) -> Self {
        let selector = json!({"cel": {"expression": format!("device.driver == {DRIVER:?}")}});
        Self::from_manifest(json!({
            "metadata": {"name": unique_name("e2e")},
            "spec": {"selectors": [selector], "config": [{"opaque": opaque(config)}]},
        }))
    }

    pub fn from_manifest(manifest: Value) -> Self {
        let name = create(&Self::api(), manifest).metadata.name;
        let name = name.expect("a stored object has a name");
        Self { name }
    }

    fn api() -> Api<resource::DeviceClass> {
        Api::all(client())
    }
}

impl Drop for DeviceClass {
    fn drop(&mut self) {
        clean_up(|| {
            call(Self::api().delete_opt(&self.name, &DeleteParams::default()));
        });
    }
}

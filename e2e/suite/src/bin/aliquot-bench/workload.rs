//! The nodes, pods and claims of the benchmarks, in each allocator's terms.

use std::ops::Range;

use aliquot_api::{API_VERSION, Bytes, DRIVER};
use aliquot_e2e::{FakeNode, IMAGE};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use nvidia_sim_protocol::Model;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::etcd::admit;
use crate::share::Share;

pub const GPUS: usize = 8;

/// The driver and the class whose devices kube-scheduler allocates.
const SLICE_DRIVER: &str = "gpu.example.com";

pub const FINALIZER: &str = "resource.kubernetes.io/delete-protection";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Allocator {
    /// The pods have no claims.
    Nobody,
    /// kube-scheduler, from ResourceSlices with consumable capacity.
    Scheduler,
    Aliquot,
}

/// A pod that runs before anything is measured.
pub struct Resident {
    pub namespace: String,
    pub gpus: Range<usize>,
    pub share: Share,
}

impl Allocator {
    fn driver(self) -> &'static str {
        match self {
            Self::Scheduler => SLICE_DRIVER,
            Self::Nobody | Self::Aliquot => DRIVER,
        }
    }

    /// The `spec` of a claim for `share` of each of `count` GPUs.
    pub fn claim_spec(self, count: usize, share: &Share) -> Value {
        let driver = self.driver();
        let mut exactly = json!({"deviceClassName": driver, "count": count});
        if share.selects_model {
            let name = share.model.spec().name;
            let expression = format!("device.attributes[{driver:?}].productName == {name:?}");
            exactly["selectors"] = json!([{"cel": {"expression": expression}}]);
        }
        let mut config = Vec::new();
        if self == Self::Scheduler {
            exactly["capacity"] = json!({"requests": share.capacity()});
        } else {
            config.push(json!({"opaque": {"driver": DRIVER, "parameters": share.config()}}));
        }
        json!({"devices": {"requests": [{"name": "gpu", "exactly": exactly}], "config": config}})
    }

    /// Every object of one node and its residents. Only with `has_models` can kube-scheduler
    /// select a model, which slows it down.
    pub fn objects(self, node: &FakeNode, residents: &[Resident], has_models: bool) -> Vec<Value> {
        let mut manifest = node.manifest();
        // With this and its empty slice, the node is as the controller would have left it.
        if self == Self::Aliquot && !residents.is_empty() {
            manifest["metadata"]["annotations"] = json!({
                "cluster-autoscaler.kubernetes.io/scale-down-disabled": "true",
                "karpenter.sh/do-not-disrupt": "true",
            });
        }
        let uid = admit(&mut manifest);
        let mut offer = match self {
            Self::Nobody => return vec![manifest],
            Self::Scheduler => node.slice(SLICE_DRIVER, slice_devices(node, has_models)),
            Self::Aliquot => node.ledger(&uid),
        };
        admit(&mut offer);

        let (mut objects, mut prepared) = (vec![manifest], Vec::new());
        if self == Self::Aliquot {
            let mut plugin = node.plugin(&uid);
            admit(&mut plugin);
            let mut slice = node.slice(DRIVER, Value::Null);
            slice["metadata"]["name"] = json!(format!("{}-{DRIVER}", node.name));
            admit(&mut slice);
            objects.extend([plugin, slice]);
        }
        for (n, resident) in residents.iter().enumerate() {
            let name = format!("{}-job-{n}", node.name);
            let spec = self.claim_spec(resident.gpus.len(), &resident.share);
            let [mut pod, mut claim] = stored_pod_and_claim(&resident.namespace, &name, spec);
            let mut allocation = self.allocation(node, resident);
            if self == Self::Aliquot {
                let id = uuid::Uuid::new_v4().to_string();
                let grant = grant(node, &claim, resident);
                offer["spec"]["grants"][&id] = grant.clone();
                prepared.push(id.clone());
                let parameters =
                    json!({"apiVersion": API_VERSION, "kind": "Grant", "id": id, "grant": grant});
                let opaque = json!({"driver": DRIVER, "parameters": parameters});
                allocation["devices"]["config"] =
                    json!([{"source": "FromClass", "opaque": opaque}]);
            }
            let owner = &pod["metadata"];
            let consumer = json!({"resource": "pods", "name": owner["name"], "uid": owner["uid"]});
            claim["metadata"]["finalizers"] = json!([FINALIZER]);
            claim["status"] = json!({"allocation": allocation, "reservedFor": [consumer]});
            pod["spec"]["nodeName"] = json!(node.name);
            pod["status"]["phase"] = json!("Running");
            // Kubernetes would deallocate a claim whose pod is not there yet.
            objects.extend([pod, claim]);
        }
        if !prepared.is_empty() {
            offer["status"]["prepared"] = json!(prepared);
        }
        objects.push(offer);
        objects
    }

    fn allocation(self, node: &FakeNode, resident: &Resident) -> Value {
        let gpus = node.inventory.gpus[resident.gpus.clone()].iter();
        let results = gpus.map(|gpu| {
            let mut result = json!({"request": "gpu", "driver": self.driver(),
                "pool": node.name, "device": gpu.device_name()});
            if self == Self::Scheduler {
                result["shareID"] = json!(uuid::Uuid::new_v4().to_string());
                result["consumedCapacity"] = resident.share.capacity();
            }
            result
        });
        let term = json!({"key": "metadata.name", "operator": "In", "values": [node.name]});
        json!({
            "devices": {"results": results.collect::<Value>()},
            "nodeSelector": {"nodeSelectorTerms": [{"matchFields": [term]}]},
            "allocationTimestamp": Time(Timestamp::now()),
        })
    }
}

pub fn node(number: usize, model: Model) -> FakeNode {
    FakeNode::new(&format!("node-{number}"), &[model; GPUS])
}

/// `claim` is what goes beside the name in `spec.resourceClaims`.
pub fn pod(namespace: &str, name: &str, claim: Option<Value>) -> Value {
    let resources = json!({"requests": {"cpu": "1", "memory": "4Gi"}});
    let mut spec =
        json!({"containers": [{"name": "main", "image": IMAGE, "resources": resources}]});
    if let Some(mut claim) = claim {
        claim["name"] = json!("gpu");
        spec["resourceClaims"] = json!([claim]);
        spec["containers"][0]["resources"]["claims"] = json!([{"name": "gpu"}]);
    }
    let metadata = json!({"namespace": namespace, "name": name, "labels": {"app": "bench"}});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
}

/// A pod and its claim, of the same name. No two such pods have the same labels.
pub fn pod_and_claim(namespace: &str, name: &str, spec: Value) -> [Value; 2] {
    let mut pod = pod(namespace, name, Some(json!({"resourceClaimName": name})));
    pod["metadata"]["labels"]["job"] = json!(name);
    // No kubelet would confirm its end.
    pod["spec"]["terminationGracePeriodSeconds"] = json!(0);
    let claim = json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim",
        "metadata": {"namespace": namespace, "name": name}, "spec": spec});
    [pod, claim]
}

/// The same, as the API server would store them.
pub fn stored_pod_and_claim(namespace: &str, name: &str, spec: Value) -> [Value; 2] {
    let [mut pod, mut claim] = pod_and_claim(namespace, name, spec);
    pod["status"] = json!({"phase": "Pending"});
    admit(&mut pod);
    admit(&mut claim);
    [pod, claim]
}

/// It passes over the first of [`slice_devices`].
pub fn slice_class() -> Value {
    let expression =
        format!("device.driver == {SLICE_DRIVER:?} && device.allowMultipleAllocations");
    json!({"metadata": {"name": SLICE_DRIVER}, "spec": {"selectors": [{"cel": {"expression": expression}}]}})
}

/// The scheduler at its fastest: one slice for a node, and no attribute that it can do without.
///
/// Kubernetes 1.34 allocates from a slice only while its first device has room
/// (kubernetes/kubernetes#133705), so a placeholder that is never allocated comes first.
fn slice_devices(node: &FakeNode, has_models: bool) -> Value {
    let capacity =
        |memory: Bytes| json!({"memory": {"value": memory}, "compute": {"value": "100"}});
    let gpus = node.inventory.gpus.iter().map(|gpu| {
        let mut device = json!({"name": gpu.device_name(), "allowMultipleAllocations": true,
            "capacity": capacity(gpu.bookable_memory)});
        if has_models {
            device["attributes"] = json!({"productName": {"string": gpu.product_name}});
        }
        device
    });
    let memory = node.inventory.gpus[0].bookable_memory;
    let placeholder = json!({"name": "placeholder", "capacity": capacity(memory)});
    std::iter::once(placeholder).chain(gpus).collect()
}

fn grant(node: &FakeNode, claim: &Value, resident: &Resident) -> Value {
    let mut request = resident.share.granted(&resident.namespace);
    for gpu in &node.inventory.gpus[resident.gpus.clone()] {
        request["gpus"][gpu.uuid.as_str()] = resident.share.booking();
    }
    let metadata = &claim["metadata"];
    json!({
        "claim": {"namespace": resident.namespace, "name": metadata["name"], "uid": metadata["uid"]},
        "requests": [request],
    })
}

//! Nodes that exist only in the API server. Pods are bound to them, and never run.

mod fleet;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use aliquot_api::{API_VERSION, Bytes, ENABLED_LABEL, Inventory, Mig};
use nvidia_sim_protocol::Model;
use serde_json::{Value, json};

pub use fleet::Fleet;

use crate::{IMAGE, SYSTEM_NAMESPACE};

pub struct FakeNode {
    pub name: String,
    pub labels: Value,
    pub inventory: Inventory,
}

impl FakeNode {
    /// Each pair of GPUs shares a PCIe root, and each four a NUMA node.
    pub fn new(name: &str, models: &[Model]) -> Self {
        let node = BuildHasherDefault::<DefaultHasher>::new().hash_one(name) >> 16;
        let gpus = models.iter().zip(0_u32..).map(|(model, index)| {
            let spec = model.spec();
            let (major, minor) = spec.compute_capability;
            let architecture = match model {
                Model::H100 => "Hopper",
                Model::A100 => "Ampere",
                Model::T4 => "Turing",
                Model::GB10 => "Blackwell",
            };
            let peers = (0..).take(models.len()).filter(|peer| *peer != index);
            json!({
                "uuid": format!("GPU-{index:08x}-0000-0000-0000-{node:012x}"),
                "index": index,
                "productName": spec.name,
                "brand": "Nvidia",
                "architecture": architecture,
                "cudaComputeCapability": format!("{major}.{minor}"),
                "pciBusId": format!("0000:{index}1:00.0"),
                "pcieRoot": format!("pci0000:{}0", index / 2 * 2),
                "numaNode": index / 4,
                "nvlinkPeers": peers.filter(|_| *model != Model::T4).collect::<Value>(),
                "memory": Bytes::mib(spec.total_mib),
                "bookableMemory": Bytes::mib(spec.usable_mib()),
            })
        });
        let driver = json!({"version": "580.95.05", "cudaVersion": "13.0", "mps": true});
        let inventory = json!({"driver": driver, "gpus": gpus.collect::<Value>()});
        Self {
            name: name.into(),
            // With no `kubernetes.io/os`, the DaemonSets leave it alone.
            labels: json!({ENABLED_LABEL: "true", "kubernetes.io/hostname": name}),
            inventory: serde_json::from_value(inventory).expect("it is an inventory"),
        }
    }

    /// Lets its GPUs, which are all of this model, enter MIG mode if the model can.
    pub fn with_mig(mut self, model: Model) -> Self {
        let profiles = model.profiles().map(|profile| {
            let shape = profile.shape;
            json!({"name": profile.name, "memory": Bytes::mib(profile.memory_mib),
                "compute": shape.slices * 100 / 7, "size": shape.size, "starts": shape.starts,
                "most": shape.most})
        });
        if model.supports_mig() {
            let profiles = serde_json::from_value(profiles.collect()).expect("they are profiles");
            (self.inventory.mig_profiles).insert(model.spec().name.into(), profiles);
            for gpu in &mut self.inventory.gpus {
                gpu.mig = Some(Mig::default());
            }
        }
        self
    }

    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.labels[key] = value.into();
        self
    }

    pub fn manifest(&self) -> Value {
        let size = json!({"cpu": "96", "memory": "1Ti", "pods": "110"});
        let ready = json!({"type": "Ready", "status": "True"});
        json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": self.name, "labels": self.labels},
            "status": {"capacity": size, "allocatable": size, "conditions": [ready]},
        })
    }

    /// The ledger of the Node with `uid`, as its plugin would leave it.
    pub fn ledger(&self, uid: &str) -> Value {
        let owner = json!({"apiVersion": "v1", "kind": "Node", "name": self.name, "uid": uid});
        json!({
            "apiVersion": API_VERSION,
            "kind": "NodeAllocationState",
            "metadata": {"name": self.name, "ownerReferences": [owner]},
            "spec": {"grants": {}},
            "status": self.inventory,
        })
    }

    /// The pod of its plugin, which is ready and has the node's name. It belongs to the Node with
    /// `uid`, or the DaemonSet would adopt it and delete it.
    pub fn plugin(&self, uid: &str) -> Value {
        let owner = json!({"apiVersion": "v1", "kind": "Node", "name": self.name, "uid": uid,
            "controller": true});
        let labels = json!({"app.kubernetes.io/name": "aliquot",
            "app.kubernetes.io/component": "kubelet-plugin"});
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"namespace": SYSTEM_NAMESPACE, "name": self.name, "labels": labels,
                "ownerReferences": [owner]},
            "spec": {"nodeName": self.name, "terminationGracePeriodSeconds": 0,
                "containers": [{"name": "plugin", "image": IMAGE}]},
            "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
        })
    }

    /// A ResourceSlice, from which kube-scheduler allocates `devices` for `driver`.
    pub fn slice(&self, driver: &str, devices: Value) -> Value {
        let pool = json!({"name": self.name, "generation": 1, "resourceSliceCount": 1});
        json!({
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceSlice",
            "metadata": {"name": self.name},
            "spec": {"driver": driver, "nodeName": self.name, "pool": pool, "devices": devices},
        })
    }
}

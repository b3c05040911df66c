//! What users and the nodes' plugins do, and what they see.

use aliquot_allocator::{Conflict, Node};
use aliquot_api::{
    API_VERSION, Allocated, DRIVER, Grant, NodeAllocationState, ResizeState, ResizeStatus,
};
use serde_json::{Value, from_value, json};

use super::{OWN_NAMESPACE, World, key};
use crate::model::GENERATED;

impl World {
    /// Gives the node a new pod of the plugin, which is ready.
    pub fn start_plugin(&mut self, node: &str) {
        let pod = json!({
            "metadata": {"labels": {"app.kubernetes.io/component": "kubelet-plugin"}},
            "spec": {"nodeName": node, "priority": 2_000_001_000, "containers": []},
            "status": {"conditions": [{"type": "Ready", "status": "True"}]},
        });
        self.put("pod", &format!("{OWN_NAMESPACE}/plugin-{node}"), pod);
    }

    pub fn entitle_to_admin_access(&mut self, namespace: &str) {
        self.edit("namespace", namespace, |it| {
            it["metadata"]["labels"]["entitlement.aliquot.dev/admin-access"] = json!("true");
        });
    }

    pub fn publish_gpus(&mut self, node: &str, count: u32) {
        let gpus = (0..count).map(|index| {
            json!({"uuid": format!("GPU-{node}-{index}"), "index": index, "productName": node,
                "brand": "", "architecture": "", "cudaComputeCapability": "9.0", "pciBusId": "",
                "memory": "81Gi", "bookableMemory": "80Gi"})
        });
        let driver = json!({"version": "580.1", "cudaVersion": "13.0", "mps": true});
        let status = json!({"driver": driver, "gpus": gpus.collect::<Value>()});
        self.edit("ledger", node, |ledger| ledger["status"] = status);
    }

    /// A claim with one request, `gpu`, to which `request` adds.
    pub fn claim(&mut self, name: &str, mut request: Value, mut config: Value) {
        if request["deviceClassName"].is_null() {
            request["deviceClassName"] = json!(DRIVER);
        }
        config["apiVersion"] = json!(API_VERSION);
        config["kind"] = json!("GpuConfig");
        let devices = json!({
            "requests": [{"name": "gpu", "exactly": request}],
            "config": [{"opaque": {"driver": DRIVER, "parameters": config}}],
        });
        self.put("claim", name, json!({"spec": {"devices": devices}}));
    }

    /// A pod whose one container names `claims`, unless `spec` has containers.
    pub fn pod(&mut self, name: &str, claims: &[&str], mut spec: Value) {
        let named: Value = claims.iter().map(|claim| json!({"name": claim})).collect();
        let container = json!([{"name": "main", "resources": {"claims": named}}]);
        if spec["containers"].is_null() {
            spec["containers"] = container;
        }
        let entry = |claim| json!({"name": claim, "resourceClaimName": claim});
        spec["resourceClaims"] = claims.iter().map(entry).collect();
        let pod = json!({"metadata": {"labels": {"app": "web"}}, "spec": spec});
        self.put("pod", name, pod);
    }

    /// A pod and its claim, under one name.
    pub fn submit(&mut self, name: &str, config: Value, spec: Value) {
        self.claim(name, json!({}), config);
        self.pod(name, &[&key("claim", name).name], spec);
    }

    pub fn remove(&mut self, pod_and_claim: &str) {
        self.delete("pod", pod_and_claim);
        self.delete("claim", pod_and_claim);
    }

    pub fn node_of(&self, claim: &str) -> Option<&str> {
        self.get("claim", claim)["status"]["allocation"]["devices"]["results"][0]["pool"].as_str()
    }

    pub fn grants(&self, node: &str) -> Vec<Grant> {
        let ledger: NodeAllocationState = from_value(self.get("ledger", node).clone()).unwrap();
        ledger.spec.grants.into_values().collect()
    }

    /// Makes the claim's annotations ask for `size`, which may have a `memory` and a `compute`.
    pub fn resize(&mut self, claim: &str, size: Value) {
        self.edit("claim", claim, |claim| {
            let annotations = &mut claim["metadata"]["annotations"];
            annotations["aliquot.dev/memory"] = size["memory"].clone();
            annotations["aliquot.dev/compute"] = size["compute"].clone();
            (annotations.as_object_mut().unwrap()).retain(|_, value| !value.is_null());
        });
    }

    /// What the claim's owner can see of its size.
    pub fn held(&self, claim: &str) -> Option<(Allocated, Option<ResizeStatus>)> {
        Allocated::current(&from_value(self.get("claim", claim)["status"].clone()).ok()?)
    }

    pub fn resize_state(&self, claim: &str) -> Option<ResizeState> {
        Some(self.held(claim)?.1?.state)
    }

    /// The GiB that the claim's ledger books for it.
    pub fn booked(&self, claim: &str) -> u64 {
        let (Allocated { node, id, .. }, _) = self.held(claim).unwrap();
        let grant = &self.get("ledger", &node)["spec"]["grants"][id.as_str()];
        let grant: Grant = from_value(grant.clone()).unwrap();
        grant
            .bookings()
            .map(|(_, it)| it.memory.as_mib() >> 10)
            .sum()
    }

    /// Does what the node's plugin does with each resize that it has not answered yet.
    pub fn answer_resizes(&mut self, node: &str, refusal: Option<&str>) {
        let ledger: NodeAllocationState = from_value(self.get("ledger", node).clone()).unwrap();
        for (id, grant) in ledger.spec.grants {
            let last = &self.get("ledger", node)["status"]["resized"][id.as_str()]["attempt"];
            let Some(attempt) = grant.resize_attempt().filter(|it| last != it) else {
                continue;
            };
            self.edit("ledger", node, |ledger| {
                let answer = json!({"attempt": attempt, "refusal": refusal});
                ledger["status"]["resized"][id.as_str()] = answer;
            });
            let used = refusal.map_or(grant.after_resize(), |_| grant.before_resize());
            self.resized_on_nodes.insert(id, used);
        }
    }

    /// Panics if the node has given a claim more than its ledger books.
    pub fn assert_covers_use(&self, node: &str) {
        let ledger: NodeAllocationState = from_value(self.get("ledger", node).clone()).unwrap();
        for (id, grant) in ledger.spec.grants {
            let used = self.resized_on_nodes.get(&id);
            assert!(used.is_none_or(|used| grant.covers(used)), "{grant:?}");
        }
    }

    /// Books all of the ledger's grants on an empty node, as its plugin would.
    pub fn rebook(&self, node: &str) -> Result<(), Conflict> {
        let ledger: NodeAllocationState = from_value(self.get("ledger", node).clone()).unwrap();
        let mut empty = Node::new(&ledger.status.unwrap().inventory, []);
        let mut grants = ledger.spec.grants.values();
        grants.try_for_each(|grant| empty.book(&grant.requests))
    }

    /// Has the claim's node report that it has been idle for its timeout, or take that back.
    pub fn set_idle(&mut self, claim: &str, is_idle: bool) {
        let node = self.node_of(claim).unwrap().to_owned();
        let uid = self.get("claim", claim)["metadata"]["uid"].clone();
        self.edit("ledger", &node, |ledger| {
            let mut grants = ledger["spec"]["grants"].as_object().unwrap().iter();
            let (id, _) = grants.find(|(_, it)| it["claim"]["uid"] == uid).unwrap();
            let (id, status) = (id.clone(), &mut ledger["status"]);
            status["idle"][&id] = json!(0);
            let idle = status["idle"].as_object_mut().unwrap();
            idle.retain(|other, _| is_idle || *other != id);
        });
    }

    /// Has the kubelet start a pod that is bound.
    pub fn start(&mut self, pod: &str) {
        self.edit("pod", pod, |pod| pod["status"]["phase"] = json!("Running"));
    }

    /// Like [`Self::submit`], for a pod that the controller with this UID has made from a template.
    pub fn submit_owned(&mut self, name: &str, owner: &str, config: Value, mut spec: Value) {
        self.claim(name, json!({}), config);
        self.edit("claim", name, |claim| {
            claim["metadata"]["annotations"][GENERATED] = json!("gpu");
        });
        spec["containers"] = json!([{"name": "main", "resources": {"claims": [{"name": name}]}}]);
        spec["resourceClaims"] = json!([{"name": name, "resourceClaimName": name}]);
        let owners = json!([{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": owner,
            "uid": owner, "controller": true}]);
        let pod = json!({"metadata": {"ownerReferences": owners}, "spec": spec});
        self.put("pod", name, pod);
    }

    /// Does what the node's plugin does once it holds no releasing grant.
    pub fn acknowledge(&mut self, node: &str) {
        self.edit("ledger", node, |ledger| {
            let grants = ledger["spec"]["grants"].as_object().unwrap().iter();
            let releasing = grants.filter(|(_, grant)| grant["releasing"] == true);
            ledger["status"]["released"] = releasing.map(|(id, _)| json!(id)).collect();
        });
    }
}

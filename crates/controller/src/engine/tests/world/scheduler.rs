//! What kube-scheduler does. It chooses a node from what it has seen, may then wait for minutes, and
//! binds the pod without another look at its claims.

use serde_json::{Value, json};

use super::{World, key, name};
use crate::model::Key;

const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

/// A pod for which a node has been chosen.
#[must_use]
pub struct Binding {
    pod: String,
    pub node: String,
}

impl World {
    pub fn bind(&mut self, pod: &str) {
        let binding = self.begin_binding(pod);
        self.finish_binding(binding);
    }

    /// As a scheduler does that pays no heed to claims.
    pub fn bind_blindly(&mut self, pod: &str, node: &str) {
        let (pod, node) = (pod.into(), node.into());
        self.finish_binding(Binding { pod, node });
    }

    /// Chooses the node of the pod's claim, which has the pod's name, and asks for its volumes there.
    pub fn begin_binding(&mut self, pod: &str) -> Binding {
        let node = self.node_of(pod).unwrap().to_owned();
        let volumes = self.get("pod", pod)["spec"]["volumes"].clone();
        for volume in volumes.as_array().into_iter().flatten() {
            let claim = volume["persistentVolumeClaim"]["claimName"].as_str();
            let claim = name(&Key::new(&key("pod", pod).namespace, claim.unwrap()));
            if self.get("pvc", &claim)["spec"]["volumeName"].is_null() {
                self.edit("pvc", &claim, |claim| {
                    claim["metadata"]["annotations"][SELECTED_NODE] = json!(node);
                });
            }
        }
        let pod = pod.into();
        Binding { pod, node }
    }

    /// The node's kubelet then takes the pod.
    pub fn finish_binding(&mut self, Binding { pod, node }: Binding) {
        self.edit("pod", &pod, |pod| {
            pod["spec"]["nodeName"] = json!(node);
            pod["status"]["nominatedNodeName"] = Value::Null;
            set_condition(pod, json!({"type": "PodScheduled", "status": "True"}));
        });
        self.edit("pod", &pod, |pod| {
            pod["status"]["phase"] = json!("Pending");
            pod["status"]["startTime"] = json!("2026-01-01T00:00:00Z");
        });
    }

    /// The claim keeps its allocation, and a volume its node.
    pub fn fail_binding(&mut self, Binding { pod, .. }: Binding) {
        self.edit("claim", &pod, |claim| {
            claim["status"]["reservedFor"] = Value::Null;
        });
        self.refuse(&pod, "SchedulerError", "context deadline exceeded");
    }

    /// What nearly every pod gets first, since the scheduler sees its claims as soon as we do.
    pub fn try_too_early(&mut self, pod: &str) {
        let message = "0/2 nodes are available: 2 cannot allocate all claims.";
        self.refuse(pod, "Unschedulable", message);
    }

    pub fn find_unschedulable(&mut self, pod: &str) {
        let message = "0/2 nodes are available: 2 node(s) didn't have free ports.";
        self.refuse(pod, "Unschedulable", message);
    }

    fn refuse(&mut self, pod: &str, reason: &str, message: &str) {
        let condition = json!({"type": "PodScheduled", "status": "False", "reason": reason, "message": message});
        self.edit("pod", pod, |pod| set_condition(pod, condition));
    }
}

pub(super) fn set_condition(pod: &mut Value, condition: Value) {
    let others = pod["status"]["conditions"].as_array().into_iter().flatten();
    let others = others.filter(|other| other["type"] != condition["type"]);
    let mut conditions = Vec::from_iter(others.cloned());
    conditions.push(condition);
    pod["status"]["conditions"] = conditions.into();
}

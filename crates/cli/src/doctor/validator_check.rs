//! The GPU Operator's validator, which by default fails on a node that lacks its device plugin.

use aliquot_api::{Check, DEVICE_PLUGIN_LABEL, SKIP_PLUGIN_VALIDATION};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Node;
use kube::api::ListParams;
use kube::{Client, ResourceExt};

use super::unreadable;
use crate::lists;

const NAME: &str = "GPU Operator";

/// The validator's DaemonSets, or why they cannot be listed.
pub struct Validator(anyhow::Result<Vec<DaemonSet>>);

impl Validator {
    /// Lists the DaemonSets only if some node needs the check.
    pub async fn read(client: &Client, nodes: &[Node]) -> Self {
        if !nodes.iter().any(lacks_device_plugin) {
            return Self(Ok(Vec::new()));
        }
        let labelled = ListParams::default().labels("app=nvidia-operator-validator");
        Self(lists::whole(client, None, labelled).await)
    }

    pub fn check(&self, node: &Node) -> Option<Check> {
        if !lacks_device_plugin(node) {
            return None;
        }
        let detail = "its validator needs its device plugin, which is kept off the node, so it \
                      never passes, and each driver upgrade keeps the node cordoned for 10 minutes";
        match &self.0 {
            Ok(sets) => (sets.iter().any(validates_device_plugin))
                .then(|| Check::warning(NAME, detail, SKIP_PLUGIN_VALIDATION)),
            Err(error) => Some(unreadable(NAME, error)),
        }
    }
}

fn lacks_device_plugin(node: &Node) -> bool {
    let label = node.labels().get(DEVICE_PLUGIN_LABEL);
    label.is_some_and(|value| value == "false")
}

fn validates_device_plugin(set: &DaemonSet) -> bool {
    let pod = set.spec.template.spec.iter();
    let containers = pod.flat_map(|pod| pod.init_containers.iter().flatten());
    let mut variables = containers.flat_map(|container| container.env.iter().flatten());
    variables.any(|it| it.name == "COMPONENT" && it.value.as_deref() == Some("plugin"))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn fix(component: &str, label: &str) -> Option<String> {
        let step =
            |component| json!({"name": "", "env": [{"name": "COMPONENT", "value": component}]});
        let pod = json!({"containers": [], "initContainers": [step("cuda"), step(component)]});
        let set = from_value(json!({"spec": {"template": {"spec": pod}}})).unwrap();
        let labels = json!({"nvidia.com/gpu.deploy.device-plugin": label});
        let node = from_value(json!({"metadata": {"labels": labels}})).unwrap();
        Validator(Ok(vec![set])).check(&node)?.fix
    }

    #[test]
    fn only_a_validator_that_needs_the_missing_device_plugin_is_reported() {
        let advice = fix("plugin", "false").unwrap();
        assert!(advice.contains("validator.plugin.env"), "{advice}");
        assert_eq!(fix("mofed", "false"), None);
        assert_eq!(fix("plugin", "true"), None);
    }
}

use std::collections::BTreeMap;

use aliquot_api::ENABLED_LABEL;
use k8s_openapi::api::core::v1::{self as core, Taint, Toleration};

use super::Pod;

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub uid: String,
    labels: BTreeMap<String, String>,
    /// Those that keep new pods away. A cordon and a node that is not ready are among them.
    taints: Vec<Taint>,
}

impl Node {
    pub fn is_served(&self) -> bool {
        self.labels
            .get(ENABLED_LABEL)
            .is_some_and(|value| value == "true")
    }

    /// A first filter. The scheduler has the last word.
    pub fn suits(&self, pod: &Pod) -> bool {
        let tolerated = |taint| pod.tolerations.iter().any(|t| tolerates(t, taint));
        pod.node_selector
            .iter()
            .all(|(key, value)| self.labels.get(key) == Some(value))
            && self.taints.iter().all(tolerated)
    }
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let covers = |field: &Option<String>, value: &str| {
        field
            .as_deref()
            .is_none_or(|field| field.is_empty() || field == value)
    };
    let text = |value: &Option<String>| value.clone().unwrap_or_default();
    covers(&toleration.key, &taint.key)
        && covers(&toleration.effect, &taint.effect)
        && (toleration.operator.as_deref() == Some("Exists")
            || text(&toleration.value) == text(&taint.value))
}

impl From<core::Node> for Node {
    fn from(node: core::Node) -> Self {
        let spec = node.spec.unwrap_or_default();
        let mut taints = spec.taints.unwrap_or_default();
        taints.retain(|taint| taint.effect != "PreferNoSchedule");
        // The scheduler acts on a cordon before the node's controller has turned it into a taint.
        if spec.unschedulable == Some(true) {
            taints.push(Taint {
                key: "node.kubernetes.io/unschedulable".into(),
                effect: "NoSchedule".into(),
                ..Taint::default()
            });
        }
        Self {
            uid: node.metadata.uid.unwrap_or_default(),
            labels: node.metadata.labels.unwrap_or_default(),
            taints,
        }
    }
}

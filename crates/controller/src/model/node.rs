use aliquot_allocator::Resources;
use aliquot_api::{ENABLED_LABEL, InvalidRestriction, Restrictions, Upgrade};
use k8s_openapi::api::core::v1::{self as core, Taint};

use super::other_system::device_plugin_gpus;
use super::resources::{amount_of, amounts, other_amounts};
use super::{Labels, OtherResources, ScaleDownAnnotations};

/// The taint of a node that is cordoned.
pub const CORDON: &str = "node.kubernetes.io/unschedulable";

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub name: String,
    pub uid: String,
    pub labels: Labels,
    /// Those that keep new pods away. A cordon and a node that is not ready are among them.
    pub taints: Vec<Taint>,
    pub is_ready: bool,
    pub allocatable: Resources,
    pub other_allocatable: OtherResources,
    pub restrictions: Result<Restrictions, InvalidRestriction>,
    /// The GPUs that device plugins have advertised, and whether they still do.
    pub device_plugin_gpus: Box<[(String, bool)]>,
    /// This is taken out before the node is cached, since no placement depends on it.
    pub scale_down: ScaleDownAnnotations,
    pub upgrade: Option<Upgrade>,
}

impl Node {
    /// Whether it has any of a resource other than CPU and memory.
    pub fn offers(&self, resource: &str) -> bool {
        amount_of(&self.other_allocatable, resource) > 0
    }

    /// Whether it offers the resource, or has had a device plugin for GPUs of that name.
    pub fn lists(&self, resource: &str) -> bool {
        self.offers(resource) || (self.device_plugin_gpus.iter()).any(|(name, _)| name == resource)
    }

    pub fn is_served(&self) -> bool {
        self.labels
            .get(ENABLED_LABEL)
            .is_some_and(|value| value == "true")
    }
}

impl From<core::Node> for Node {
    fn from(node: core::Node) -> Self {
        let scale_down = ScaleDownAnnotations::of(&node.metadata);
        let (spec, status) = (
            node.spec.unwrap_or_default(),
            node.status.unwrap_or_default(),
        );
        let mut taints = spec.taints.unwrap_or_default();
        taints.retain(|taint| taint.effect != "PreferNoSchedule");

        // Kubernetes turns these into taints too, but a moment later.
        let mut conditions = status.conditions.iter().flatten();
        let not_ready =
            conditions.any(|condition| condition.type_ == "Ready" && condition.status != "True");
        let is_cordoned = spec.unschedulable == Some(true);
        let states = [("not-ready", not_ready), ("unschedulable", is_cordoned)];
        taints.extend(
            states
                .into_iter()
                .filter(|(_, holds)| *holds)
                .map(|(state, _)| Taint {
                    key: format!("node.kubernetes.io/{state}"),
                    effect: "NoSchedule".into(),
                    ..Taint::default()
                }),
        );

        let [cpu_millis, memory_bytes, pods] =
            amounts(status.allocatable.as_ref()).map(Option::unwrap_or_default);
        let labels = node.metadata.labels.unwrap_or_default();
        Self {
            name: node.metadata.name.unwrap_or_default(),
            uid: node.metadata.uid.unwrap_or_default(),
            device_plugin_gpus: device_plugin_gpus(status.allocatable.as_ref()).collect(),
            upgrade: Upgrade::of(&labels, is_cordoned),
            labels,
            taints,
            scale_down,
            is_ready: !not_ready,
            restrictions: Restrictions::of(&node.metadata.annotations.unwrap_or_default()),
            other_allocatable: other_amounts(status.allocatable.as_ref()),
            allocatable: Resources {
                cpu_millis,
                memory_bytes,
                pods,
            },
        }
    }
}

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
    /// The taints that keep new pods away. A cordon and a node that is not ready are among them.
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
        self.has_label(ENABLED_LABEL, "true")
    }

    pub fn has_label(&self, key: &str, value: &str) -> bool {
        self.labels.get(key).is_some_and(|found| found == value)
    }
}

impl From<core::Node> for Node {
    fn from(node: core::Node) -> Self {
        let scale_down = ScaleDownAnnotations::of(&node.metadata);
        let spec = node.spec.unwrap_or_default();
        let status = node.status.unwrap_or_default();
        let mut taints = spec.taints.unwrap_or_default();
        taints.retain(|taint| taint.effect != "PreferNoSchedule");

        // Kubernetes turns these into taints too, but a moment later.
        let mut conditions = status.conditions.iter().flatten();
        let not_ready = conditions.any(|it| it.type_ == "Ready" && it.status != "True");
        let is_cordoned = spec.unschedulable == Some(true);
        for (state, holds) in [("not-ready", not_ready), ("unschedulable", is_cordoned)] {
            taints.extend(holds.then(|| Taint {
                key: format!("node.kubernetes.io/{state}"),
                effect: "NoSchedule".into(),
                ..Taint::default()
            }));
        }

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
            allocatable: amounts(status.allocatable.as_ref()),
        }
    }
}

//! What node autoscalers read on a Node, and write there.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Taint;

/// An autoscaler that has chosen to remove a node gives it one of these taints.
const REMOVAL_TAINTS: [(&str, &str); 2] = [
    ("ToBeDeletedByClusterAutoscaler", "Cluster Autoscaler"),
    ("karpenter.sh/disrupted", "Karpenter"),
];

/// The name of the autoscaler that is removing a node with these taints.
pub fn removing_autoscaler(taints: &[Taint]) -> Option<&'static str> {
    let mut known = REMOVAL_TAINTS.into_iter();
    let found = known.find(|(key, _)| taints.iter().any(|taint| taint.key == *key));
    found.map(|(_, autoscaler)| autoscaler)
}

/// The label by which Cluster Autoscaler knows a GPU node on one cloud. It then expects a device
/// plugin there, and goes by the node's GPUs alone to tell whether it is underused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GpuLabel(pub &'static str);

impl GpuLabel {
    pub const AZURE: Self = Self("kubernetes.azure.com/accelerator");
    pub const GOOGLE: Self = Self("cloud.google.com/gke-accelerator");

    const ALL: [Self; 10] = [
        Self::AZURE,
        Self::GOOGLE,
        Self("k8s.amazonaws.com/accelerator"),
        Self("cluster-api/accelerator"),
        Self("aliyun.accelerator/nvidia_name"),
        Self("cloud.digitalocean.com/gpu-node"),
        Self("cloud.tencent.com/tke-accelerator"),
        Self("k8s.scw.cloud/gpu"),
        Self("magnum.openstack.org/gpu"),
        Self("node.kubernetes.ovhcloud.com/gpu"),
    ];

    pub fn of(labels: &BTreeMap<String, String>) -> Option<Self> {
        (Self::ALL.into_iter()).find(|label| labels.contains_key(label.0))
    }
}

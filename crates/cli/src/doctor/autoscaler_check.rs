//! Cluster Autoscaler treats a node as unready if it has its cloud's GPU label and no device plugin.

use aliquot_api::{Check, GpuLabel};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

/// On Google Cloud, this label says that a DRA driver has the node's GPUs.
const GOOGLE_DRA: &str = "cloud.google.com/gke-gpu-dra-driver";

/// The finding is only a warning, since a hosted autoscaler cannot be seen from inside its cluster.
pub fn gpu_label(node: &Node) -> Option<Check> {
    let labels = node.labels();
    let label @ GpuLabel(key) = GpuLabel::of(labels)?;
    let cure = match label {
        GpuLabel::GOOGLE if labels.get(GOOGLE_DRA).is_some_and(|it| it == "true") => return None,
        GpuLabel::GOOGLE => format!(
            "give the node pool the label {GOOGLE_DRA}=true, which it heeds from version 1.34.3"
        ),
        GpuLabel::AZURE => "AKS sets that label, so turn autoscaling off for this node pool, and raise the autoscaler profile's ok-total-unready-count by the pool's size".into(),
        _ => format!(
            "take {key} out of the node group's labels and its template, and kubectl label node NODE {key}-"
        ),
    };
    let detail = format!(
        "Cluster Autoscaler takes it for unready, because it has the label {key} and no device plugin, and stops scaling the cluster if over 45% of the nodes are unready"
    );
    let fix = format!("if Cluster Autoscaler runs here: {cure}");
    Some(Check::warning("Autoscaler", detail, fix))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn fix(labels: Value) -> Option<String> {
        let node = serde_json::from_value(json!({"metadata": {"labels": labels}}));
        gpu_label(&node.unwrap())?.fix
    }

    #[test]
    fn each_clouds_gpu_label_has_its_own_cure() {
        for (key, cure) in [
            (GpuLabel::GOOGLE.0, "gke-gpu-dra-driver=true"),
            (GpuLabel::AZURE.0, "ok-total-unready-count"),
            ("k8s.amazonaws.com/accelerator", "accelerator-"),
            ("cluster-api/accelerator", "NODE cluster-api/accelerator-"),
        ] {
            assert!(fix(json!({key: "nvidia"})).unwrap().contains(cure), "{key}");
        }
    }

    #[test]
    fn a_node_without_one_or_with_googles_cure_has_no_finding() {
        assert_eq!(fix(json!({"nvidia.com/gpu.present": "true"})), None);
        let cured = json!({GpuLabel::GOOGLE.0: "nvidia-l4", GOOGLE_DRA: "true"});
        assert_eq!(fix(cured), None);
    }
}

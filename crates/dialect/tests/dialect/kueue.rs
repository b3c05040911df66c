//! Pods that Kueue reads after the webhook has changed them.

use aliquot_dialect::{Dialects, with_recorded_limits};
use serde_json::{Value, json};

use crate::{container, pod};

fn admit(pod: &Value, claim: &str) -> Value {
    let admitted = Dialects::built_in().admit(pod, Some("hami"), claim);
    admitted
        .expect("it is valid")
        .expect("it asks for a GPU")
        .pod
}

/// The pod's spec, as Kueue has it in the pod's Workload.
fn in_workload(pod: &Value) -> Value {
    let workload = json!({"spec": {"podSets": [{"template": {"spec": pod["spec"]}}]}});
    let once = with_recorded_limits(&workload);
    assert_eq!(with_recorded_limits(&once), once);
    once["spec"]["podSets"][0]["template"]["spec"].clone()
}

#[test]
fn a_workload_has_the_limits_in_place_of_the_claim_and_the_same_containers() {
    let own = json!({"name": "nic", "resourceClaimTemplateName": "nic"});
    let written = json!({"spec": {
        "initContainers": [container("init", "nvidia.com/gpu: 1, nvidia.com/gpumem: 9k")],
        "containers": [
            container("a", "nvidia.com/gpu: 2, nvidia.com/gpumem: 3000"),
            container("b", "nvidia.com/gpu: 1, nvidia.com/gpumem: 1000"),
            container("c", "aliquot.dev/gpu-memory: 1Gi"),
            container("d", "cpu: 1"),
        ],
        "overhead": {"cpu": "250m"},
        "resourceClaims": [own],
    }});
    let admitted = admit(&written, "claim");
    let mut expected = admitted["spec"].clone();
    expected["resourceClaims"] = json!([own]);
    expected["overhead"] = json!({
        "cpu": "250m",
        "nvidia.com/gpu": "3",
        "nvidia.com/gpumem": "9000",
        "aliquot.dev/gpu-memory": "1073741824",
    });
    assert_eq!(in_workload(&admitted), expected);
}

#[test]
fn a_workload_keeps_a_claim_whose_limits_cannot_be_read() {
    let mut admitted = admit(&pod("aliquot.dev/gpu: 1"), "claim");
    admitted["spec"]["containers"][0]["env"] = json!([]);
    assert_eq!(in_workload(&admitted), admitted["spec"]);
}

#[test]
fn pods_of_a_group_have_one_role_if_they_ask_for_the_same() {
    const ROLE: &str = "kueue.x-k8s.io/role-hash";
    let role = |metadata: &Value, limits: &str, claim: &str| {
        let mut written = pod(limits);
        written["metadata"] = metadata.clone();
        admit(&written, claim)["metadata"]["annotations"][ROLE].clone()
    };
    let [small, large] = ["aliquot.dev/gpu-memory: 1Gi", "aliquot.dev/gpu-memory: 2Gi"];
    let mut group = json!({"labels": {"kueue.x-k8s.io/pod-group-name": "a"}});
    assert_eq!(role(&group, small, "one"), role(&group, small, "two"));
    assert_ne!(role(&group, small, "one"), role(&group, large, "one"));

    assert_eq!(role(&json!({}), small, "one"), Value::Null);
    group["annotations"] = json!({ROLE: "own"});
    assert_eq!(role(&group, small, "one"), "own");
}

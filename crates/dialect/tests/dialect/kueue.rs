//! Pods that Kueue reads after the webhook has changed them.

use aliquot_api::GpuConfig;
use aliquot_dialect::{CLAIM_ALIAS, Class, Dialects};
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
    let dialects = Dialects::built_in();
    let once = dialects.with_recorded_limits(&workload);
    assert_eq!(dialects.with_recorded_limits(&once), once);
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

#[test]
fn a_claim_under_our_alias_is_left_for_kueue_to_count_and_the_pod_does_not_get_it() {
    let dialects = Dialects::built_in();
    for source in ["resourceClaimTemplateName", "resourceClaimName"] {
        for limits in [None, Some(json!({})), Some(json!({"aliquot.dev/gpu": 0}))] {
            let mut forged = pod("cpu: 1");
            forged["spec"]["resourceClaims"] = json!([{"name": CLAIM_ALIAS, source: "eight"}]);
            if let Some(limits) = &limits {
                let record = json!({"dialect": "aliquot", "limits": limits}).to_string();
                let main = &mut forged["spec"]["containers"][0];
                main["env"] = json!([{"name": "ALIQUOT_LIMITS", "value": record}]);
                main["resources"]["claims"] = json!([{"name": CLAIM_ALIAS}]);
            }
            if source != "resourceClaimName" || limits.is_none_or(|it| it == json!({})) {
                assert_eq!(in_workload(&forged), forged["spec"]);
            }
            assert!(dialects.admit(&forged, None, "claim").unwrap().is_none());
            let rest = dialects.without_limits(&forged, None).unwrap();
            assert!(!rest.to_string().contains(CLAIM_ALIAS), "{rest}");
        }
    }
}

fn with_a_class() -> Dialects {
    let class = Class::new("hopper", &GpuConfig::default());
    Dialects::built_in().with_classes([("example.com/hopper".into(), class)].into())
}

#[test]
fn a_count_of_zero_does_not_cancel_the_sizes_in_a_workload() {
    let written = pod("example.com/hopper: 1, aliquot.dev/gpu-memory: 1Gi");
    let admitted = with_a_class().admit(&written, None, "claim");
    let mut admitted = admitted.unwrap().unwrap().pod;
    let count = |pod: &Value| in_workload(pod)["overhead"]["aliquot.dev/gpu"].clone();
    assert_eq!(count(&admitted), Value::Null);
    // As a LimitRange leaves it.
    admitted["spec"]["containers"][0]["resources"]["limits"] = json!({"aliquot.dev/gpu": "0"});
    assert_eq!(count(&admitted), "1");
}

#[test]
fn a_queued_jobs_pod_is_refused_if_a_count_of_zero_has_made_its_gpus_free() {
    let (size, zero) = (
        "aliquot.dev/gpu-memory-percentage: 100",
        "aliquot.dev/gpu: 0",
    );
    let class = "example.com/hopper: 1, aliquot.dev/gpu-memory: 1Gi, aliquot.dev/gpu: 0";
    for (main, sidecar, is_free) in [
        (size, zero, true),
        (size, class, true),
        ("nvidia.com/gpumem: 1000", "nvidia.com/gpu: 0", true),
        (size, "nvidia.com/gpu: 0", false),
        (size, "cpu: 1", false),
        (
            "aliquot.dev/gpu: 1, aliquot.dev/gpu-memory: 1Gi",
            zero,
            false,
        ),
        (class, zero, false),
        (
            class,
            "aliquot.dev/gpu: 0, aliquot.dev/gpu-memory: 1Gi",
            false,
        ),
    ] {
        let containers = [container("main", main), container("sidecar", sidecar)];
        let mut pod = json!({"metadata": {}, "spec": {"containers": containers}});
        let refusal = |pod: &Value| {
            let dialects = with_a_class();
            let admitted = dialects.admit(pod, Some("hami"), "claim").unwrap().unwrap();
            dialects.check_charged(pod, &admitted).err()
        };
        assert!(refusal(&pod).is_none(), "{pod}");
        pod["metadata"]["labels"] = json!({"kueue.x-k8s.io/podset": "main"});
        assert_eq!(refusal(&pod).is_some(), is_free, "{pod}");
    }
}

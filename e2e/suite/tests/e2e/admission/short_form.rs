//! Our own resource names, and the life of the claims that are made for them.

use std::fs;

use aliquot_e2e::{IMAGE, Node, Pod, kubectl, kubectl_line, until, yaml};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{self as core, ResourceQuota};
use serde_json::json;

use super::{claim_count, limited, sizes};
use crate::assert_mentions;

#[test]
#[ignore = "needs a cluster"]
fn each_container_of_a_workloads_pods_gets_its_own_limits() {
    let node = Node::lease().with_gpus(3);
    let namespace = node.namespace();
    let own = namespace.template(&["{memory: 5Gi}".into()]);
    let limits = "aliquot.dev/gpu-memory: 2Gi, aliquot.dev/gpu: '2'";
    let pod = limited(&namespace, "a", limits).declare(&own);
    let mut deployment = pod.container("own", &[own.all()]).workload(2);
    let pod = &mut deployment["spec"]["template"];
    let with = |name: &str, memory: &str| {
        let mut container = pod["spec"]["containers"][0].clone();
        container["name"] = name.into();
        container["resources"] = json!({"limits": {"aliquot.dev/gpu-memory": memory}});
        container
    };
    let (mut sidecar, mut init) = (with("sidecar", "1Gi"), with("init", "3Gi"));
    sidecar["restartPolicy"] = "Always".into();
    init["command"] = json!(["cuda-probe"]);
    pod["spec"]["initContainers"] = json!([sidecar, init]);
    namespace.create::<Deployment>(deployment);

    until("two pods", || namespace.pods().len() == 2);
    for pod in namespace.pods() {
        assert_eq!(sizes(&pod), [2048, 2048]);
        assert_eq!(sizes(&pod.container("sidecar")), [1024]);
        assert_eq!(sizes(&pod.container("own")), [5120]);
        assert_eq!(pod.container("init").report()[0].total_mib, 3072);
    }
    assert_eq!(claim_count(&namespace), 4);
    namespace.clear();
    until("the claims to go", || claim_count(&namespace) == 0);
}

#[test]
#[ignore = "needs a cluster"]
fn containers_that_run_in_turn_use_one_booking_and_keep_their_own_limits() {
    let node = Node::lease();
    let namespace = node.namespace();
    let card = node
        .gpu(&node.leave_one_gpu(&namespace))
        .bookable_memory
        .as_mib();
    let run = |init: &[(&str, &str)], main: [&str; 2]| {
        let mut pod = namespace.pod("pod").container("second", &[]).manifest();
        let limits = |limit: &str| yaml(&format!("limits: {{aliquot.dev/gpu-{limit}}}"));
        let init = init.iter().map(|(name, limit)| {
            json!({"name": name, "image": IMAGE, "command": ["cuda-probe"], "resources": limits(limit)})
        });
        pod["spec"]["initContainers"] = init.collect();
        for (at, limit) in main.into_iter().enumerate() {
            pod["spec"]["containers"][at]["resources"] = limits(limit);
        }
        Pod::new(&namespace.create(pod))
    };
    let total = |pod: &Pod, name| pod.container(name).report()[0].total_mib;

    let growing = [("small", "memory: 45Gi"), ("large", "memory: 70Gi")];
    let pod = run(&growing, ["memory: 30Gi", "memory: 20Gi"]);
    assert_eq!(
        [sizes(&pod), sizes(&pod.container("second"))],
        [[30 << 10], [20 << 10]]
    );
    assert_eq!(
        [total(&pod, "small"), total(&pod, "large")],
        [45 << 10, 70 << 10]
    );
    pod.delete();

    let mixed = [("half", "memory-percentage: '50'")];
    let pod = run(&mixed, ["memory: 60Gi", "memory: 10Gi"]);
    assert_eq!(sizes(&pod), [60 << 10]);
    assert_eq!(total(&pod, "half"), card / 2);
}

#[test]
#[ignore = "needs a cluster"]
fn a_pod_that_is_applied_again_copied_or_recreated_has_one_claim_of_its_own() {
    let node = Node::lease();
    let namespace = node.namespace();
    let mut manifest = limited(&namespace, "pod", "aliquot.dev/gpu-memory: 1Gi").manifest();
    (manifest["apiVersion"], manifest["kind"]) = ("v1".into(), "Pod".into());
    let file = format!("{}/{}.json", env!("CARGO_TARGET_TMPDIR"), namespace.name());
    fs::write(&file, manifest.to_string()).unwrap();
    let run = |args: &[&str]| kubectl(&[&["-n", namespace.name()], args].concat());
    let pod = |name| Pod::new(&namespace.get(name));

    run(&["apply", "-f", &file, "--dry-run=server"]);
    run(&["apply", "-f", &file]);
    assert_eq!(sizes(&pod("pod")), [1024]);
    run(&["apply", "-f", &file]);
    assert_eq!(claim_count(&namespace), 1);

    let copy = "debug pod --copy-to=copy --profile=baseline --set-image";
    kubectl_line(&format!("-n {} {copy} main={IMAGE}", namespace.name()));
    pod("pod").delete();
    run(&["apply", "-f", &file]);
    fs::remove_file(file).unwrap();
    for name in ["copy", "pod"] {
        assert_eq!(sizes(&pod(name)), [1024]);
    }
    until("two claims", || claim_count(&namespace) == 2);
    until("two grants", || node.grants().len() == 2);
}

#[test]
#[ignore = "needs a cluster"]
fn a_pod_is_told_why_it_has_no_claim_and_gets_it_when_another_has_finished() {
    let node = Node::lease();
    let namespace = node.namespace();
    let quota =
        "{metadata: {name: one}, spec: {hard: {count/resourceclaims.resource.k8s.io: '1'}}}";
    namespace.create::<ResourceQuota>(yaml(quota));
    let pod = |name| limited(&namespace, name, "aliquot.dev/gpu-compute: '25'");
    let first = pod("first").main("command: [sh, -c, 'until [ -e /tmp/end ]; do sleep 0.1; done']");
    let first = first.start();

    let second = pod("second")
        .spec(&format!("nodeName: {}", node.name()))
        .create();
    let event = second.wait_for_event("FailedResourceClaimCreation");
    assert_mentions(&event, &["exceeded quota: one"]);
    first.sh("(sleep 0.5; touch /tmp/end) >/dev/null 2>&1 &");
    second.wait_until_running();
}

#[test]
#[ignore = "needs a cluster"]
fn a_mistake_in_the_limits_is_refused_with_its_fix() {
    let node = Node::lease();
    let namespace = node.namespace();
    let pod = limited(&namespace, "pod", "aliquot.dev/gpu-memory: '4096'").manifest();
    let refusal = namespace.dry_run::<core::Pod>(pod).unwrap_err();
    assert_mentions(
        &refusal,
        &["main", "aliquot.dev/gpu-memory", "4096", "10Gi"],
    );
    let pod = limited(&namespace, "pod", "aliquot.dev/gpumem: 4Gi").manifest();
    let refusal = namespace.dry_run::<core::Pod>(pod).unwrap_err();
    assert_mentions(
        &refusal,
        &["no aliquot.dev/gpumem", "aliquot.dev/gpu-memory"],
    );
}

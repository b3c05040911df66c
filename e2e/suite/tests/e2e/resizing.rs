//! `kubectl aliquot resize`, run by a tenant on a pod that keeps running.

use std::time::Instant;

use aliquot_e2e::{Node, aliquot, kubectl_line, run, until};
use k8s_openapi::api::core::v1::LimitRange;
use k8s_openapi::api::resource::v1::ResourceClaimTemplate;
use serde_json::json;

use crate::assert_mentions;

#[test]
#[ignore = "needs a cluster"]
fn a_tenant_resizes_a_running_pod_and_a_refusal_changes_nothing() {
    let node = Node::lease();
    let (namespace, others) = (node.namespace(), node.namespace());
    let (uuid, own) = (node.leave_one_gpu(&namespace), namespace.name());
    let bookable = node.gpu(&uuid).bookable_memory.as_mib();
    let neighbour = format!("{{memory: {}Mi}}", bookable - 8192);
    let neighbour = others.pod("neighbour").gpu(&*neighbour).create();
    let bounds = json!([{"type": "Container", "max": {"aliquot.dev/gpu-compute": "50"},
        "default": {"aliquot.dev/gpu-compute": "10"}}]);
    namespace
        .create::<LimitRange>(json!({"metadata": {"name": "gpus"}, "spec": {"limits": bounds}}));
    kubectl_line(&format!(
        "create rolebinding edit -n {own} --clusterrole edit --user {own}"
    ));
    let pod = (namespace.pod("notebook"))
        .main("resources: {limits: {aliquot.dev/gpu-memory: 4Gi, aliquot.dev/gpu-compute: 10}}")
        .main("command: [cuda-probe, --allocate, '2048', --hold]")
        .create();
    assert_eq!(pod.report()[0].total_mib, 4096);
    neighbour.wait_until_running();

    let resize = |flags: &str| {
        let start = Instant::now();
        let ran = aliquot(&format!("resize notebook -n {own} --as {own} {flags}"));
        println!("resize {flags}: {:?}", start.elapsed());
        ran
    };
    assert_mentions(
        &resize("--memory 8Gi --compute 40").text(),
        &["from memory 4Gi and compute 10 to memory 8Gi and compute 40"],
    );
    let seen = pod.fill().remove(0);
    assert_eq!((seen.total_mib, seen.limit_mib()), (8192, 8192 - 2304));
    let explained = aliquot(&format!("explain notebook -n {own} --as {own} -o json")).text();
    assert_mentions(&explained, &[&(8_u64 << 30).to_string()]);

    let claim = pod.get().spec.unwrap().resource_claims.unwrap().remove(0);
    let claim = format!("resourceclaim/{}", claim.resource_claim_name.unwrap());
    let annotations = || {
        kubectl_line(&format!(
            "get {claim} -n {own} -o jsonpath={{.metadata.annotations}}"
        ))
    };
    let before = annotations();
    for (flags, cause) in [
        ("--memory 9Gi", "so this one can have at most 8Gi"),
        ("--memory 2Gi", "2304"),
        ("--compute 51", "LimitRange gpus"),
    ] {
        let ran = resize(flags);
        let said = Vec::from_iter(ran.stderr.split_whitespace()).join(" ");
        println!("{said}");
        assert_mentions(&said, &[cause]);
        assert!(!ran.succeeded && !said.contains("neighbour"));
        assert_eq!(annotations(), before);
    }
    assert_eq!(pod.probe()[0].total_mib, 8192);

    let annotate = |value| {
        run(
            "kubectl",
            &["annotate", "--overwrite", "-n", own, &claim, value],
        )
    };
    let error = annotate("aliquot.dev/memory=4GB").unwrap_err();
    assert_mentions(&error, &["annotation aliquot.dev/memory", "use Mi or Gi"]);
    let template = json!({"metadata": {"name": "sized"},
        "spec": {"metadata": {"annotations": {"aliquot.dev/compute": "5"}}, "spec": {}}});
    let error = namespace
        .dry_run::<ResourceClaimTemplate>(template)
        .unwrap_err();
    assert_mentions(&error, &["annotation aliquot.dev/compute", "GpuConfig"]);
    annotate("aliquot.dev/memory=3Gi").unwrap();
    until("the share to shrink", || pod.probe()[0].total_mib == 3072);
    others.pod("newcomer").gpu("{memory: 5Gi}").start();
    assert_eq!(pod.restarts(), 0);
}

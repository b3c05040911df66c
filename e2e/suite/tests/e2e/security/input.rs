//! Claims that are absurd, deep or costly harm only themselves.

use std::fs;

use aliquot_api::DRIVER;
use aliquot_e2e::{Namespace, Node, Pod, controller, gpu, kubectl};
use serde_json::json;

use crate::assert_mentions;

/// Creates a claim with these opaque parameters, and a pod that names it. It goes by kubectl, whose
/// JSON has no limit on depth.
fn pod_with_parameters(namespace: &Namespace<'_>, name: &str, driver: &str, text: &str) -> Pod {
    let claim = json!({
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": {"name": name, "namespace": namespace.name()},
        "spec": {"devices": {
            "requests": [{"name": "gpu", "exactly": {"deviceClassName": DRIVER}}],
            "config": [{"opaque": {"driver": driver, "parameters": "TEXT"}}],
        }},
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, claim.to_string().replace("\"TEXT\"", text)).unwrap();
    kubectl(&["create", "-f", file.path().to_str().unwrap()]);
    let claims = format!("resourceClaims: [{{name: gpu, resourceClaimName: {name}}}]");
    let pod = namespace.pod(name).spec(&claims);
    pod.main("resources: {claims: [{name: gpu}]}").create()
}

#[test]
#[ignore = "needs a cluster"]
fn parameters_nested_too_deeply_stall_neither_a_watch_nor_a_list() {
    let nodes = Node::lease_all();
    let (one, other) = (Namespace::on(&nodes), Namespace::on(&nodes));
    let deep = format!("{}{}", "[".repeat(2000), "]".repeat(2000));
    let config = format!(
        r#"{{"apiVersion": "aliquot.dev/v1alpha1", "kind": "GpuConfig", "memory": {deep}}}"#
    );
    let ours = pod_with_parameters(&one, "ours", DRIVER, &config);
    assert_mentions(&ours.wait_for_verdict("InvalidClaim"), &["memory"]);
    let config = config.replace("aliquot.dev", "nic.example.com");
    let theirs = pod_with_parameters(&one, "theirs", "nic.example.com", &config);
    theirs.wait_until_running();

    // A new controller has to list them.
    drop(controller::scale(&nodes, 0));
    other.pod("pod").gpu("{memory: 1Gi}").start();
    kubectl(&["aliquot", "inspect"]);
}

#[test]
#[ignore = "needs a cluster"]
fn conflicting_constraints_and_costly_selectors_are_refused_while_another_tenant_is_served() {
    let node = Node::lease();
    let (one, other) = (node.namespace(), node.namespace());

    let names = Vec::from_iter((0..32).map(|n| format!("r{n}")));
    let requests = names
        .iter()
        .map(|name| json!({"name": name, "exactly": {"deviceClassName": DRIVER}}));
    let share = json!({"apiVersion": "aliquot.dev/v1alpha1", "kind": "GpuConfig", "memory": "1Gi"});
    let distinct = node.gpus().len() + 1;
    let tangled = one.claim_for(json!({
        "requests": requests.collect::<Vec<_>>(),
        "config": [{"opaque": {"driver": DRIVER, "parameters": share}}],
        "constraints": [{"requests": names[32 - distinct..], "distinctAttribute": format!("{DRIVER}/index")}],
    }));
    let pod = |n| one.pod(&format!("tangled-{n}")).declare(&tangled).create();
    let tangled = [0, 1, 2].map(pod);

    let digits = "[0, 1, 2, 3, 4, 5, 6, 7, 8, 9]";
    let loops = ["a", "b", "c", "d"]
        .map(|name| format!("{digits}.all({name}, "))
        .concat();
    let costly =
        gpu("{memory: 1Gi}").selecting(&format!("{loops}[a, b, c, d, a, b, c, d] != [])))) "));
    let costly = one.pod("costly").gpu(costly).create();

    other.pod("pod").gpu("{memory: 1Gi}").start();
    for pod in tangled {
        pod.wait_for_verdict("NoRoom");
    }
    assert_mentions(&costly.wait_for_verdict("NoRoom"), &["costs more than"]);
}

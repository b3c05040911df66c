//! DeviceTaintRules, on a cluster that serves them.

use aliquot_e2e::{Node, Undo, aliquot, gpu, kubectl, kubectl_line, skip, until, yaml};
use serde_json::json;

use crate::assert_mentions;
use crate::docs::taint_rule;

/// Creates the manual's rule for this GPU. It is named after the node. `None` if the API server does not serve rules.
fn taint(node: &Node, device: &str) -> Option<Undo<'static>> {
    let kinds = kubectl_line("api-resources --api-group=resource.k8s.io");
    let row = kinds
        .lines()
        .find(|row| row.starts_with("devicetaintrules"))?;
    let name = node.name().to_owned();
    let mut rule = taint_rule();
    rule["apiVersion"] = json!(row.split_whitespace().nth(1));
    rule["metadata"]["name"] = json!(name);
    rule["spec"]["deviceSelector"]["pool"] = json!(name);
    rule["spec"]["deviceSelector"]["device"] = json!(device);
    let file = tempfile::NamedTempFile::new().expect("a file can be made");
    serde_json::to_writer(&file, &rule).expect("it can be written");
    kubectl(&["create", "-f", &file.path().to_string_lossy()]);
    Some(Undo::new(move || {
        drop(kubectl(&["delete", "devicetaintrule", &name]))
    }))
}

/// Kubernetes 1.34 evicts only from the devices that a ResourceSlice lists.
fn kubernetes_evicts() -> bool {
    yaml(&kubectl_line("get --raw /version"))["minor"] != "34"
}

#[test]
#[ignore = "needs a cluster"]
fn a_tainted_gpu_is_kept_for_the_claims_that_tolerate_it_until_its_rule_goes() {
    let node = Node::lease();
    let (namespace, card) = (node.namespace(), node.gpus()[0].clone());
    let share = || gpu("{memory: 1Gi}").on(card.uuid.as_str());
    let tolerant = || {
        share()
            .with("tolerations: [{key: example.com/repair, operator: Exists, effect: NoExecute}]")
    };
    let pod = |name, request| namespace.pod(name).gpu(request).create();
    let (spared, doomed) = (pod("spared", tolerant()), pod("doomed", share()));
    spared.wait_until_running();
    doomed.wait_until_running();

    let Some(rule) = taint(&node, &card.device_name()) else {
        return skip("the API server serves no DeviceTaintRules");
    };
    let told = "example.com/repair:NoExecute";
    assert_mentions(
        &aliquot(&format!("inspect {}", node.name())).text(),
        &["tainted", told],
    );
    let waiting = pod("waiting", share());
    assert_mentions(&waiting.wait_for_verdict("NoRoom"), &[told]);
    let explained = aliquot(&format!("explain waiting -n {}", namespace.name()));
    assert_mentions(&explained.text(), &[told]);
    if kubernetes_evicts() {
        until("Kubernetes to evict a pod", || {
            namespace.pods().iter().all(|pod| pod.name() != "doomed")
        });
    }
    pod("admitted", tolerant()).wait_until_running();
    assert_eq!(spared.get().metadata.deletion_timestamp, None);
    let copies = "-o jsonpath={.items[*].status.allocation.devices.results[*].tolerations[*].key}";
    let copies = kubectl_line(&format!(
        "get resourceclaims -n {} {copies}",
        namespace.name()
    ));
    assert_eq!(copies.trim(), "example.com/repair example.com/repair");

    drop(rule);
    waiting.wait_until_running();
}

//! A node that another GPU system has not let go of.

use aliquot_e2e::{Node, aliquot, create_global, kubectl_line, until};
use k8s_openapi::api::resource::v1::ResourceSlice;
use serde_json::{Value, json};

use super::{change, wait_for_node_event};
use crate::assert_mentions;

/// The command that writes what a kubelet would for a device plugin.
fn advertise(node: &Node, count: Value) -> String {
    let gpus = json!({"nvidia.com/gpu": count});
    let patch = json!({"status": {"capacity": gpus, "allocatable": gpus}});
    let name = node.name();
    format!("patch node {name} --subresource=status --type=merge -p {patch}")
}

#[test]
#[ignore = "needs a cluster"]
fn a_node_gets_no_claim_while_another_system_advertises_or_holds_its_gpus() {
    let node = Node::lease();
    let _plugin = change(&advertise(&node, json!("8")), advertise(&node, Value::Null));
    let namespace = node.namespace();
    let theirs = namespace.pod("theirs");
    let theirs = (theirs.main("resources: {limits: {nvidia.com/gpu: '1'}}")).start();
    wait_for_node_event(&node, "as nvidia.com/gpu. Fix: keep that plugin off");
    let ours = namespace.pod("ours").gpu("{}").create();
    assert_mentions(&ours.wait_for_verdict("NoRoom"), &["another GPU system"]);
    let doctor = aliquot(&format!("doctor {} -o json", node.name()));
    assert!(!doctor.succeeded);
    assert_mentions(&doctor.stdout, &["nvidia.com/gpu", "keep that plugin off"]);

    kubectl_line(&advertise(&node, json!("0")));
    wait_for_node_event(&node, "/theirs holds its GPUs");
    let slice = create_global::<ResourceSlice>(json!({
        "metadata": {"name": namespace.name()},
        "spec": {"driver": "gpu.nvidia.com", "nodeName": node.name(), "devices": [{"name": "gpu-0"}],
            "pool": {"name": node.name(), "generation": 1, "resourceSliceCount": 1}},
    }));
    theirs.delete();
    until("the slice to be named", || {
        let closure = node.ledger().spec.closed.expect("the node stays closed");
        closure.cause.contains("DRA driver gpu.nvidia.com")
    });
    assert_eq!(node.grants(), []);

    drop(slice);
    ours.wait_until_running();
    wait_for_node_event(&node, "takes claims again");
}

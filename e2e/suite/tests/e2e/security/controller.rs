//! What the controller's account can do to Nodes and ResourceSlices. Each write is a dry run.

use aliquot_api::DRIVER;
use aliquot_e2e::{FakeNode, SYSTEM_NAMESPACE, block_on, create_global, dry_run};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::resource::v1::ResourceSlice;
use kube::api::{DeleteParams, Patch, PatchParams};
use kube::{Api, Client, Config};
use serde_json::{Value, json};

use super::nodes::outcome;
use crate::assert_mentions;

const NAME: &str = "controller-policies";

fn client() -> Client {
    block_on(async {
        let mut config = Config::infer().await.unwrap();
        let account = format!("system:serviceaccount:{SYSTEM_NAMESPACE}:aliquot-controller");
        config.auth_info.impersonate = Some(account);
        config.try_into().unwrap()
    })
}

#[test]
#[ignore = "needs a cluster"]
fn the_controller_can_change_only_its_own_annotations_of_a_node() {
    // This keeps away the tests that remove the chart or count the nodes.
    let _lease = aliquot_e2e::Node::lease();
    let (theirs, free) = (
        "karpenter.sh/do-not-disrupt",
        "cluster-autoscaler.kubernetes.io/scale-down-disabled",
    );
    let _node = create_global::<Node>(json!({
        "metadata": {"name": NAME, "annotations": {theirs: "true", "note": "a"}},
    }));
    let annotations = |all: Value| json!({"metadata": {"annotations": all}});
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": "a", "uid": "a"});
    let metadata = |field: &str, value: Value| json!({"metadata": {field: value}});
    let nodes = Api::<Node>::all(client());
    for (patch, expected) in [
        (annotations(json!({free: "true"})), "admitted"),
        (annotations(json!({theirs: null})), "another has set"),
        (annotations(json!({theirs: "false"})), "another has set"),
        (annotations(json!({"note": null})), "only the annotations"),
        (annotations(json!({"new": "a"})), "only the annotations"),
        (json!({"spec": {"unschedulable": true}}), "only the"),
        (metadata("labels", json!({"a": "b"})), "only the"),
        (metadata("finalizers", json!(["a.example/b"])), "only the"),
        (metadata("ownerReferences", json!([owner])), "only the"),
    ] {
        let (params, patch) = (PatchParams::default().dry_run(), Patch::Merge(patch));
        assert_mentions(&outcome(nodes.patch(NAME, &params, &patch)), &[expected]);
    }
}

#[test]
#[ignore = "needs a cluster"]
fn the_controller_can_write_only_empty_slices_of_its_own_driver() {
    let _lease = aliquot_e2e::Node::lease();
    let (node, slices) = (
        FakeNode::new(NAME, &[]),
        Api::<ResourceSlice>::all(client()),
    );
    dry_run(&slices, node.slice(DRIVER, Value::Null)).unwrap();
    let anothers = node.slice("nic.example.com", Value::Null);
    let with_devices = node.slice(DRIVER, json!([{"name": "gpu-0"}]));
    for slice in [anothers.clone(), with_devices] {
        assert_mentions(&dry_run(&slices, slice).unwrap_err(), &["only its own"]);
    }

    let _anothers = create_global::<ResourceSlice>(anothers);
    let refusal = outcome(slices.delete(NAME, &DeleteParams::default().dry_run()));
    assert_mentions(&refusal, &["only its own"]);
}

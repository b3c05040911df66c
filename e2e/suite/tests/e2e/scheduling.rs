//! Which node a pod lands on, when others have a say in that.

use aliquot_api::ENABLED_LABEL;
use aliquot_e2e::{Namespace, Node, SlowStorage, Undo, gpu, kubectl, until};

use crate::assert_mentions;

#[test]
#[ignore = "needs a cluster"]
fn a_pod_is_placed_again_when_the_scheduler_rejects_its_node() {
    let nodes = Node::lease_all();
    let wanted = nodes.last().unwrap();
    let storage = SlowStorage::only_on(wanted.name());
    let (others, namespace) = (wanted.namespace(), Namespace::on(&nodes));
    // With this node full, the first try is bound to be on another.
    let everything = gpu("{}").count(wanted.gpus().len());
    others.pod("holder").gpu(everything).start();

    let pod = namespace
        .pod("pod")
        .volume(&storage)
        .gpu("{}")
        .holding()
        .create();
    pod.wait_for_event("NodeRejected");

    others.clear();
    let uuid = pod.report().remove(0).uuid;
    assert!(wanted.granted_gpus().contains(&uuid));
    pod.wait_for_verdict("Allocated");
    assert_eq!(nodes[0].grants(), []);
}

#[test]
#[ignore = "needs a cluster"]
fn a_pod_that_can_run_nowhere_does_not_keep_its_gpus() {
    let node = Node::lease();
    let storage = SlowStorage::only_on("no-such-node");
    let namespace = node.namespace();
    let everything = gpu("{}").count(node.gpus().len());
    let stuck = namespace
        .pod("stuck")
        .volume(&storage)
        .gpu(everything)
        .create();
    assert_mentions(&stuck.wait_for_verdict("NodeRejected"), &["scheduler"]);
    until("it to be tried again", || !node.grants().is_empty());

    namespace.pod("other").gpu("{}").start();
}

#[test]
#[ignore = "needs a cluster"]
fn a_pod_that_names_its_node_gets_a_gpu_there() {
    let nodes = Node::lease_all();
    let namespace = Namespace::on(&nodes);
    let pods = nodes.iter().enumerate().map(|(n, node)| {
        let pod = namespace.pod(&format!("pod-{n}")).gpu("{memory: 1Gi}");
        let pod = pod.spec(&format!("nodeName: {}", node.name()));
        (node, pod.holding().create())
    });
    for (node, pod) in pods.collect::<Vec<_>>() {
        let uuid = pod.report().remove(0).uuid;
        assert_eq!(node.granted_gpus(), [uuid].into());
    }
}

#[test]
#[ignore = "needs a cluster"]
fn a_node_without_the_label_gets_no_plugin_and_no_claims() {
    let node = Node::lease();
    let namespace = node.namespace();
    let label = |change: &str| {
        let label = format!("{ENABLED_LABEL}{change}");
        kubectl(&["label", "node", node.name(), "--overwrite", &label]);
    };
    let unlabelled = Undo::new(|| {
        label("=true");
        node.wait_until_registered();
    });
    label("-");
    until("the plugin to go", || {
        node.system_pods("kubelet-plugin").is_empty()
    });

    let pod = namespace.pod("pod").gpu("{}").create();
    assert_mentions(
        &pod.wait_for_verdict("NoRoom"),
        &["no node", "offers a GPU"],
    );
    assert_eq!(node.grants(), []);
    pod.delete();

    drop(unlabelled);
    namespace.pod("later").gpu("{}").start();
}

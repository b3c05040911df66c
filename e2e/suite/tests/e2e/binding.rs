//! Bindings that are slow, that never come, and that go to the wrong node.

use std::thread::sleep;
use std::time::Duration;

use aliquot_e2e::{Namespace, Node, Pod, SlowStorage, block_on, client, eventually, gpu, until};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1 as core;
use kube::Api;
use serde_json::json;

use crate::assert_mentions;
use crate::hold::Hold;

/// Binds a pod as a scheduler would that pays no heed to its claims.
fn bind(namespace: &Namespace<'_>, pod: &Pod, node: &str) {
    let binding = json!({"apiVersion": "v1", "kind": "Binding",
        "metadata": {"name": pod.name()}, "target": {"name": node}});
    let pods = Api::<core::Pod>::namespaced(client(), namespace.name());
    let params = Default::default();
    let bound =
        pods.create_subresource::<_, serde_json::Value>("binding", pod.name(), &params, &binding);
    block_on(bound).expect("the pod can be bound");
}

#[test]
#[ignore = "needs a cluster"]
fn pods_keep_their_gpus_while_their_volumes_are_made() {
    let nodes = Node::lease_all();
    let storage = SlowStorage::new(Duration::from_secs(12));
    let namespace = Namespace::on(&nodes);
    let pods = ["a", "b", "c"].map(|name| {
        let pod = namespace.pod(name).gpu("{memory: 1Gi}");
        pod.volume(&storage).holding().create()
    });
    for pod in pods {
        assert_eq!(pod.report()[0].total_mib, 1024);
        assert_eq!(pod.events("NodeRejected"), [""; 0]);
    }
}

#[test]
#[ignore = "needs a cluster"]
fn a_pod_keeps_its_gpu_while_its_binding_is_held_up() {
    let node = Node::lease();
    let namespace = node.namespace();
    let everything = || gpu("{}").count(node.gpus().len());
    let holder = namespace.pod("holder").gpu(everything()).start();
    // While it waits, the scheduler finds it unschedulable, and that stays in its status.
    let pod = namespace.pod("pod").gpu(everything()).create();
    pod.wait_for_event("FailedScheduling");

    let hold = Hold::bindings_in(&namespace, &node);
    holder.delete();
    hold.wait_for_a_write();
    sleep(Duration::from_secs(8));
    assert_eq!(pod.node(), None);
    hold.release();
    pod.wait_until_running();
    assert_eq!(pod.events("NodeRejected"), [""; 0]);
}

#[test]
#[ignore = "needs a cluster"]
fn a_pod_that_is_bound_away_from_its_gpus_recovers() {
    let nodes = Node::lease_all();
    let namespace = Namespace::on(&nodes);
    let has_grants = |node: &&Node| !node.grants().is_empty();
    let granted = || eventually("a grant", || nodes.iter().find(has_grants));
    let other_than = |node: &Node| nodes.iter().find(|it| it.name() != node.name()).unwrap();
    let by_hand = |name| namespace.pod(name).spec("schedulerName: by-hand");

    let lone = by_hand("lone").gpu("{}").holding().create();
    let first = granted();
    let second = other_than(first);
    bind(&namespace, &lone, second.name());
    let uuid = lone.report().remove(0).uuid;
    assert_eq!(second.granted_gpus(), [uuid].into());
    until("the first grant to go", || first.grants().is_empty());

    // With one GPU taken there, only the first node has room for this one.
    let everything = gpu("{}").count(second.gpus().len());
    namespace.create::<Deployment>(by_hand("web").gpu(everything).workload(1));
    until("a grant", || has_grants(&first));
    let replica = || (namespace.pods().into_iter()).find(|pod| pod.name().starts_with("web"));
    let misplaced = replica().unwrap();
    bind(&namespace, &misplaced, second.name());
    assert_mentions(&misplaced.wait_for_verdict("WrongNode"), &["replacement"]);
    misplaced.wait_for_event("Displaced");
    let replacement = eventually("a replacement", || {
        let mut pods = namespace.pods().into_iter();
        pods.find(|pod| ![lone.name(), misplaced.name()].contains(&pod.name()))
    });
    bind(&namespace, &replacement, first.name());
    replacement.wait_until_running();
}

#[test]
#[ignore = "needs a cluster"]
fn a_pod_whose_scheduler_nobody_runs_gives_way() {
    let node = Node::lease();
    let namespace = node.namespace();
    let everything = gpu("{}").count(node.gpus().len());
    let orphan = namespace.pod("orphan").spec("schedulerName: nobody");
    let orphan = orphan.gpu(everything).create();
    until("a grant", || !node.grants().is_empty());

    let sound = namespace.pod("sound").gpu("{}").create();
    sound.wait_until_running_for(Duration::from_secs(90));
    assert_mentions(&orphan.wait_for_verdict("NoScheduler"), &["named nobody"]);
}

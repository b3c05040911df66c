//! Urgent pods that evict others.

use aliquot_api::Quantity;
use aliquot_e2e::{Namespace, Node, Pod, PodBuilder, Undo, gpu, kubectl, kubectl_line, until};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::ResourceExt;
use serde_json::json;

use crate::assert_mentions;
use crate::queue::high_priority;

const PREEMPTS: &str = "PreemptLowerPriority";

/// Runs `replicas` of a pod, each of which is replaced if it goes.
fn deploy(namespace: &Namespace<'_>, pod: PodBuilder<'_>, replicas: usize) -> Vec<Pod> {
    namespace.create::<Deployment>(pod.workload(replicas));
    until("the replicas", || namespace.pods().len() == replicas);
    let pods = namespace.pods();
    pods.iter().for_each(Pod::wait_until_running);
    pods
}

/// Gives a running pod the PodDisruptionBudget `kept`, until the result is dropped.
pub fn forbid_eviction(namespace: &Namespace<'_>, pod: &Pod) -> Undo<'static> {
    let name = namespace.name();
    kubectl(&["label", "pod", pod.name(), "-n", name, "kept=yes"]);
    kubectl_line(&format!(
        "create pdb kept -n {name} --min-available=1 --selector=kept=yes"
    ));
    until("the budget to count its pod", || {
        json!(namespace.get::<PodDisruptionBudget>("kept").status)["currentHealthy"] == 1
    });
    let delete = format!("delete pdb kept -n {name}");
    Undo::new(move || drop(kubectl_line(&delete)))
}

/// Those of the scheduler's own preemption are no warnings.
fn evictions(namespace: &Namespace<'_>) -> usize {
    let only = "--field-selector=reason=Preempted,type=Warning";
    let events = kubectl(&["get", "events", "-n", namespace.name(), only, "-oname"]);
    events.lines().count()
}

#[test]
#[ignore = "needs a cluster"]
fn a_whole_gpu_claim_displaces_four_shares_once_none_is_protected() {
    let node = Node::lease().with_cards("A100-40:1");
    let (batch, serving) = (node.namespace(), node.namespace());
    let (_class, high) = high_priority(&serving, PREEMPTS);
    let shares = deploy(&batch, batch.pod("share").gpu("{memory: 25%}"), 4);
    let protection = forbid_eviction(&batch, &shares[3]);

    let urgent = serving.pod("urgent").gpu("{}").spec(&high).create();
    until("the pod to be told of the budget", || {
        (urgent.wait_for_verdict("NoRoom")).contains("PodDisruptionBudget")
    });
    for share in &shares {
        assert!(share.is_running() && share.get().metadata.deletion_timestamp.is_none());
    }

    drop(protection);
    urgent.wait_until_running();
    assert_eq!(urgent.probe().len(), 1);
    assert_mentions(&urgent.wait_for_event("Preempting"), &[node.name()]);
    for share in &shares {
        let cause = share.wait_for_event("Preempted");
        assert_mentions(&cause, &[node.name(), &urgent.get().uid().unwrap()]);
        assert!(!cause.contains(serving.name()) && !cause.contains(urgent.name()));
    }
    assert_eq!(evictions(&batch), 4, "a replacement got in");
}

#[test]
#[ignore = "needs a cluster"]
fn a_pod_without_claims_is_evicted_for_its_cpu() {
    let node = Node::lease();
    let (batch, serving) = (node.namespace(), node.namespace());
    let (_class, high) = high_priority(&serving, PREEMPTS);
    let described = kubectl(&["get", "node", node.name(), "-ojson"]);
    let described: core::Node = serde_json::from_str(&described).unwrap();
    let cpu = &described.status.unwrap().allocatable.unwrap()["cpu"];
    let most = cpu.0.parse::<Quantity>().unwrap().millis().unwrap() * 6 / 10;
    let most = format!("resources: {{requests: {{cpu: {most}m}}}}");
    let hog = deploy(&batch, batch.pod("hog").main(&most), 1).remove(0);

    let urgent = serving.pod("urgent").gpu("{}").main(&most).spec(&high);
    urgent.start();
    assert_mentions(&hog.wait_for_event("Preempted"), &["higher priority"]);
    assert_eq!(evictions(&batch), 1);
}

#[test]
#[ignore = "needs a cluster"]
fn nobody_else_is_evicted_when_the_pod_that_is_waited_for_is_deleted_by_force() {
    let nodes = Node::lease_all();
    let (batch, serving) = (Namespace::on(&nodes), Namespace::on(&nodes));
    let (_class, high) = high_priority(&serving, PREEMPTS);
    let fill = |node: &Node| {
        let pod = batch.pod(node.name()).requiring_node(node.name());
        let pod = pod.gpu(gpu("{}").count(node.gpus().len()));
        let deaf = pod.main(r#"command: [sh, -c, "trap '' TERM; cuda-probe --hold; true"]"#);
        deaf.spec("terminationGracePeriodSeconds: 10").start()
    };
    let pods = Vec::from_iter(nodes.iter().map(fill));

    pods[0].report();
    pods[0].ask_to_end();
    let urgent = serving.pod("urgent").gpu("{}").spec(&high).create();
    urgent.wait_for_verdict("Preempting");
    pods[0].delete_by_force();

    urgent.wait_until_running();
    assert_eq!(evictions(&batch), 0);
}

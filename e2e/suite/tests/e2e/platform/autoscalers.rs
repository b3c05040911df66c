//! What node autoscalers need of our nodes, by the rules in their sources.

use std::time::Duration;

use aliquot_api::DRIVER;
use aliquot_e2e::{Node, aliquot, kubectl_line, until, within, yaml};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::change;
use crate::assert_mentions;

const DISABLED: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";
const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";

fn get(what: &str) -> Value {
    yaml(&kubectl_line(&format!("get {what} -o json")))
}

/// The node's one slice.
fn slice(node: &Node) -> Value {
    let name = node.name();
    let ours = format!("resourceslices --field-selector=spec.nodeName={name},spec.driver={DRIVER}");
    until("a slice", || get(&ours)["items"][0].is_object());
    let slices = get(&ours)["items"].take();
    assert_eq!(slices[1], Value::Null);
    slices[0].clone()
}

#[test]
#[ignore = "needs a cluster"]
fn an_autoscaler_can_copy_a_busy_node_and_is_told_to_keep_it() {
    let node = Node::lease();
    let (name, namespace) = (node.name(), node.namespace());
    let mps = "{memory: 1Gi, sharing: {strategy: MPS}}";
    let pod = namespace.pod("client").gpu(mps).start();

    // The kubelet does this when it starts.
    kubectl_line(&format!(
        "delete resourceslices --field-selector=spec.nodeName={name}"
    ));
    let claim = get(&format!("resourceclaims -n {}", namespace.name()))["items"][0].take();
    let pool = &claim["status"]["allocation"]["devices"]["results"][0]["pool"];
    let spec = slice(&node)["spec"].take();
    let complete = json!({"name": pool, "generation": 1, "resourceSliceCount": 1});
    assert_eq!((&spec["pool"], &spec["devices"]), (&complete, &Value::Null));

    until("both annotations", || {
        let all = get(&format!("node {name}"))["metadata"]["annotations"].take();
        all[DISABLED] == "true" && all[DO_NOT_DISRUPT] == "true"
    });
    // A node template has the pods that count as a DaemonSet's.
    let daemon = node.system_pods("mps-daemon").remove(0);
    assert_eq!(
        json!(daemon.annotations()),
        json!({"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"})
    );

    let label = format!("label node {name} k8s.amazonaws.com/accelerator");
    let _label = change(&format!("{label}=h100"), format!("{label}-"));
    let taint = format!("taint node {name} karpenter.sh/disrupted:NoSchedule");
    let _taint = change(&taint, format!("{taint}-"));
    until("the node to close", || node.ledger().spec.closed.is_some());
    let doctor = aliquot(&format!("doctor {name} -o json"));
    assert!(doctor.succeeded, "{}", doctor.stdout);
    assert_mentions(&doctor.stdout, &["Karpenter is removing", "for unready"]);

    // Lingering would take 10 s.
    pod.delete();
    within(Duration::from_secs(7), || {
        let is_gone = node.daemons().is_empty();
        is_gone.then_some(()).ok_or("the daemon lingers".to_owned())
    });
}

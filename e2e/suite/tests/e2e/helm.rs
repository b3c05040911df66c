//! Upgrading the chart under running pods, and removing it.

use std::fs;

use aliquot_e2e::{Node, SYSTEM_NAMESPACE, Undo, aliquot, controller, kubectl_line, run, until};

use crate::assert_mentions;
use crate::survivors::{PLUGIN_DIR, Survivors};

pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/helm/aliquot");

pub fn helm(args: &[&str]) -> Result<String, String> {
    run("helm", &[args, &["--namespace", SYSTEM_NAMESPACE]].concat())
}

fn wait_for_rollout() {
    let workloads = "daemonset/aliquot-kubelet-plugin deployment/aliquot-controller";
    kubectl_line(&format!(
        "rollout status --timeout=2m -n {SYSTEM_NAMESPACE} {workloads}"
    ));
}

#[test]
#[ignore = "needs a cluster"]
fn an_upgrade_disturbs_no_pod_and_an_uninstall_waits_for_the_last_and_leaves_nothing() {
    let nodes = Node::lease_all();
    let values = tempfile::NamedTempFile::new().unwrap();
    fs::write(
        &values,
        helm(&["get", "values", "aliquot", "--output=json"]).unwrap(),
    )
    .unwrap();
    let values = format!("--values={}", values.path().display());
    let upgrade = [
        "upgrade",
        "--install",
        "--force-conflicts",
        "aliquot",
        CHART,
        &values,
    ];
    let _reinstall = Undo::new(|| {
        helm(&upgrade).unwrap();
        wait_for_rollout();
    });
    let node = &nodes[0];
    let namespace = node.namespace();
    let pods = Survivors::start(&namespace);
    let (plugin, leader) = (node.plugin(), controller::leader());

    // Any change to the pods' templates replaces them, as a new image would.
    helm(&[&upgrade[..], &["--set=logLevel=warn"]].concat()).unwrap();
    wait_for_rollout();
    assert_ne!(node.plugin().name(), plugin.name());
    until("the new leader", || {
        controller::leader().name() != leader.name()
    });
    pods.assert_undisturbed();

    let refusal = helm(&["uninstall", "aliquot"]).unwrap_err();
    let claim = format!("{}/mps-", namespace.name());
    assert_mentions(&refusal, &["3 claims still hold GPUs", &claim]);
    // Helm now calls the release "uninstalling", and docs/operations.md gives this way back.
    let revision = helm(&["get", "metadata", "aliquot", "--output=json"]).unwrap();
    let revision = aliquot_e2e::yaml(&revision)["revision"].to_string();
    helm(&["rollback", "--force-conflicts", "aliquot", &revision]).unwrap();
    assert_mentions(
        &helm(&["status", "aliquot"]).unwrap(),
        &["STATUS: deployed"],
    );
    pods.assert_undisturbed();

    let annotations = || kubectl_line("get nodes -o jsonpath={..annotations}");
    let has_slices = || kubectl_line("get resourceslices -o name").contains("gpu.aliquot.dev");
    assert!(has_slices() && annotations().contains("karpenter.sh"));

    // The daemon and MIG mode are still lingering.
    namespace.clear();
    helm(&["uninstall", "aliquot"]).unwrap();
    assert!(!annotations().contains("karpenter.sh"));
    until("the slices to go", || !has_slices());
    until("its pods to go", || {
        kubectl_line(&format!(
            "get pods,deployments,jobs,pdb -o name -n {SYSTEM_NAMESPACE}"
        ))
        .is_empty()
    });
    assert_mentions(&aliquot("inspect").text(), &["not installed", " 0 idle"]);
    for node in &nodes {
        node.wait_until_as_found();
        let dirs = format!("{PLUGIN_DIR} /proc/1/root/run/aliquot");
        let sockets = format!("find {PLUGIN_DIR}/../../plugins_registry -name '*aliquot*'");
        assert_eq!(node.sh(&format!("find {dirs} -mindepth 1; {sockets}")), "");
    }
}

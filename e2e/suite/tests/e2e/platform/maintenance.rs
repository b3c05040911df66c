//! Taking a node out of service.

use aliquot_e2e::{
    Namespace, Node, Pod, PodBuilder, Undo, aliquot, controller, gpu, kubectl_line, run, until,
};
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::ResourceExt;

use super::{change, wait_for_node_event};
use crate::assert_mentions;
use crate::preemption::forbid_eviction;

const MPS: &str = "{memory: 1Gi, sharing: {strategy: MPS}}";
const UPGRADE_STATE: &str = "nvidia.com/gpu-driver-upgrade-state";

/// Starts a pod that has work in flight, and that cannot be evicted until the result is dropped.
fn protect(namespace: &Namespace<'_>, pod: PodBuilder<'_>) -> (Pod, Undo<'static>) {
    let pod = pod
        .main("command: [cuda-probe, --until-error, --hold]")
        .create();
    pod.report();
    let protection = forbid_eviction(namespace, &pod);
    (pod, protection)
}

#[track_caller]
fn assert_works_on(pod: &Pod) {
    assert_eq!(pod.log().lines().nth(1), None);
    assert!(pod.probe()[0].mps);
}

fn label(node: &Node, key: &str, value: &str) -> Undo<'static> {
    let label = format!("label --overwrite node {} {key}", node.name());
    change(&format!("{label}={value}"), format!("{label}-"))
}

fn pause_operands(node: &Node) -> Undo<'static> {
    let validator = "nvidia.com/gpu.deploy.operator-validator";
    label(node, validator, "paused-for-driver-upgrade")
}

fn try_to_unload(node: &Node) -> String {
    node.sh("nvidia-sim unload 2>&1 || true")
}

#[test]
#[ignore = "needs a cluster"]
fn a_daemon_outlives_its_last_client_under_a_taint_and_a_drain_and_then_lets_the_node_drain() {
    let nodes = Node::lease_all();
    let node = &nodes[0];
    let namespace = node.namespace();
    let share = namespace.template(&[gpu(MPS).on(node.gpus()[0].uuid.as_str())]);
    namespace.pod("intolerant").claim(&share).start();
    let kept = namespace.pod("kept").claim(&share);
    let (kept, protection) = protect(&namespace, kept.spec("tolerations: [{operator: Exists}]"));
    let daemons = || Vec::from_iter(node.system_pods("mps-daemon").iter().map(|p| p.name_any()));
    let daemon = daemons().remove(0);
    // A drain can evict the controller too, and must not depend on it.
    let _no_controller = controller::scale(&nodes, 0);

    let taint = format!("taint node {} example.com/repair:NoExecute", node.name());
    let taint = change(&taint, format!("{taint}-"));
    until("the taint to remove a client", || {
        namespace.pods().len() == 1
    });
    drop(taint);

    let name = node.name();
    let _cordon = change(&format!("cordon {name}"), format!("uncordon {name}"));
    let drain = |timeout| {
        let options = ["--force", "--ignore-daemonsets", "--timeout", timeout];
        run("kubectl", &[&["drain", name], &options[..]].concat())
    };
    let refusal = drain("2s").unwrap_err();
    for pod in [&daemon, "kept"] {
        let mut about_it = refusal.lines().filter(|line| line.contains(pod));
        let is_held = about_it.any(|line| line.contains("disruption budget"));
        assert!(is_held, "{refusal}");
    }
    assert_eq!(daemons(), [daemon]);
    assert_works_on(&kept);

    drop(protection);
    drain("40s").unwrap();
    assert_eq!((daemons(), node.daemons()), (vec![], vec![]));
}

#[test]
#[ignore = "needs a cluster"]
fn a_daemonsets_mps_client_does_not_hold_up_a_drain() {
    let nodes = Node::lease_all();
    let (name, namespace) = (nodes[0].name(), nodes[0].namespace());
    let mut agents = namespace.pod("agent").gpu(MPS).workload(1);
    agents["spec"].as_object_mut().unwrap().remove("replicas");
    namespace.create::<DaemonSet>(agents);
    until("its pod", || namespace.pods().iter().any(Pod::is_running));

    let _cordon = change(&format!("cordon {name}"), format!("uncordon {name}"));
    let drain = "--ignore-daemonsets --timeout=40s --pod-selector=aliquot.dev/mps-daemon";
    assert_mentions(
        &kubectl_line(&format!("drain {name} {drain}")),
        &["aliquot-mps-", "evicted"],
    );
    kubectl_line(&format!("delete daemonset agent -n {}", namespace.name()));
}

#[test]
#[ignore = "needs a cluster"]
fn the_driver_is_upgraded_and_rolled_back_under_a_running_plugin() {
    let node = Node::lease();
    let _loaded = node.change("true", "nvidia-sim load");
    let namespace = node.namespace();
    let (old, new) = (node.driver().driver_version.to_string(), "580.105.08");
    let plugin_id = || {
        let statuses = node.plugin().get().status.unwrap().container_statuses;
        statuses.unwrap().remove(0).container_id
    };
    let plugin = plugin_id();
    let sliced = "{memory: 1Gi, sharing: {timeSlicingConfig: {interval: Long}}}";
    let sliced = namespace.pod("sliced").gpu(sliced).holding().create();
    let (kept, protection) = protect(&namespace, namespace.pod("kept").gpu(MPS));
    sliced.report();

    let upgrade = label(&node, UPGRADE_STATE, "wait-for-jobs-required");
    wait_for_node_event(&node, "replacing the NVIDIA driver");
    let later = namespace.pod("later").gpu(MPS).holding().create();
    assert_mentions(&later.wait_for_verdict("NoRoom"), &["driver replaced"]);
    let doctor = aliquot(&format!("doctor {} -o json", node.name())).stdout;
    assert_mentions(&doctor, &["replacing the NVIDIA driver"]);
    assert_eq!(sliced.get().metadata.deletion_timestamp, None);

    let deletion = label(&node, UPGRADE_STATE, "pod-deletion-required");
    assert_mentions(&sliced.wait_for_event("DriverUpgrade"), &["evicted"]);
    let blocked = kept.wait_for_event("DriverUpgradeBlocked");
    assert_mentions(&blocked, &["disruption budget kept"]);
    assert_works_on(&kept);
    assert_mentions(&try_to_unload(&node), &["in use"]);

    drop(protection);
    let replace_by = |version: &str| {
        until("the driver to unload", || try_to_unload(&node).is_empty());
        node.sh(&format!("nvidia-sim load --driver-version {version}"));
    };
    let version = || node.inventory().driver.map(|d| d.version.to_string());
    replace_by(new);
    drop((deletion, upgrade));
    assert!(later.report()[0].mps);
    later.sh(&format!("grep libcuda.so.{new} /proc/self/mountinfo"));
    assert_eq!(version().as_deref(), Some(new));

    // Without the upgrade controller, the only mark is that of the driver's pod.
    let paused = pause_operands(&node);
    replace_by(&old);
    drop(paused);
    until("the old driver", || version().as_ref() == Some(&old));
    assert_eq!(plugin_id(), plugin);
}

/// Plays the GPU Operator's driver pod, whose first container is still at work.
fn driver_pod(namespace: &Namespace<'_>, digest: &str) -> Pod {
    let manager = format!(
        "initContainers: [{{name: k8s-driver-manager, image: 'localhost/aliquot-demo:dev', \
         command: [bash, -c, 'trap exit TERM; sleep 600 & wait'], securityContext: {{privileged: true}}, \
         env: [{{name: DRIVER_CONFIG_DIGEST, value: {digest}}}]}}]"
    );
    let pod = namespace.pod(digest).spec(&manager).create();
    pod.wait_until_bound();
    pod
}

#[test]
#[ignore = "needs a cluster"]
fn pods_outlive_a_restart_of_the_drivers_pod_unless_it_brings_another_driver() {
    let node = Node::lease();
    let state = "/run/nvidia/nvidia-driver.state";
    let _state = node.change(&format!("echo same >{state}"), &format!("rm {state}"));
    let namespace = node.namespace();
    let client = namespace.pod("client").gpu(MPS);
    let client = (client.main("command: [cuda-probe, --until-error, --hold]")).create();
    let same = driver_pod(&namespace, "same");
    client.report();

    let restart = label(&node, UPGRADE_STATE, "pod-restart-required");
    let paused = pause_operands(&node);
    wait_for_node_event(&node, "starting the NVIDIA driver's pod");
    let root = "/run/nvidia/driver";
    let no_files = node.change(
        &format!("mount -t tmpfs empty {root}"),
        &format!("umount -l {root}"),
    );
    drop(paused);
    until("the driver's files to go", || {
        node.inventory().driver.is_none()
    });
    drop((no_files, restart));
    let later = namespace.pod("later").gpu(MPS).holding().create();
    assert!(later.report()[0].mps);
    assert_eq!(client.get().metadata.deletion_timestamp, None);
    assert_works_on(&client);

    // This pod fails to unload the driver, and takes its mark off the node until its next try.
    let protection = forbid_eviction(&namespace, &client);
    same.ask_to_end();
    let other = driver_pod(&namespace, "other");
    let paused = pause_operands(&node);
    client.wait_for_event("DriverUpgradeBlocked");
    drop((paused, protection));
    until("the plugin to let go of the driver", || {
        (node.inventory().problem).is_some_and(|problem| problem.contains("let go"))
    });
    other.ask_to_end();
    until("the driver", || node.inventory().driver.is_some());
}

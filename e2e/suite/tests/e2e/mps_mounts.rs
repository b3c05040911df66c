//! What an MPS daemon's container has of the host.

use aliquot_e2e::{Local, Namespace, Node, Pod, gpu, until};

const SHARE: &str = "{memory: 1Gi, sharing: {strategy: MPS}}";

/// Returns the pod and its GPU.
fn client(namespace: &Namespace<'_>) -> (Pod, String) {
    let pod = namespace.pod("client").gpu(SHARE).user(1000).holding();
    let pod = pod.start();
    let uuid = pod.report().remove(0).uuid;
    (pod, uuid)
}

#[test]
#[ignore = "needs a cluster"]
fn a_daemon_serves_again_once_the_drivers_root_has_been_replaced() {
    let Some(local) = Local::cluster() else {
        return;
    };
    let node = Node::lease();
    let namespace = node.namespace();
    let (earlier, uuid) = client(&namespace);
    let daemons = node.daemons();

    local.replace_driver(&node);
    earlier.wait_for_event("MPSRestarted");

    let later = namespace.pod("later").gpu(gpu(SHARE).on(&uuid)).user(1000);
    assert_eq!(later.filling().create().report()[0].limit_mib(), 1024);
    assert_eq!(node.daemons(), daemons);
    let pipes = node.sh("grep /shared/pipe /proc/1/mountinfo | grep nosymfollow || true");
    assert_eq!(pipes, "", "the daemon's own mounts have reached the node");
}

#[test]
#[ignore = "needs a cluster"]
fn a_daemons_container_comes_back_while_the_plugin_is_away() {
    let Some(local) = Local::cluster() else {
        return;
    };
    let node = Node::lease();
    let namespace = node.namespace();
    let (pod, uuid) = client(&namespace);
    let (plugin, old) = (node.plugin(), node.mps_server(&uuid).pid);

    let _away = local.pause(&plugin);
    local.crash(&Pod::new(&node.system_pods("mps-daemon")[0]));

    until("another server", || node.mps_server(&uuid).pid != old);
    assert!(pod.probe()[0].mps);
}

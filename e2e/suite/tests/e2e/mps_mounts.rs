//! What an MPS daemon's container has of the host, which its supervisor mounts itself.

use aliquot_e2e::{Local, Namespace, Node, Pod, SYSTEM_NAMESPACE, kubectl, until};

use crate::assert_mentions;

const DRIVER_ROOT: &str = "/run/nvidia/driver";

/// Returns the pod and its GPU.
fn client(namespace: &Namespace<'_>) -> (Pod, String) {
    let share = "{memory: 1Gi, sharing: {strategy: MPS}}";
    let pod = namespace.pod("client").gpu(share).holding().start();
    let uuid = pod.report().remove(0).uuid;
    (pod, uuid)
}

#[test]
#[ignore = "needs a cluster"]
fn a_daemon_without_volumes_follows_the_drivers_mounts_and_changes_none_of_the_nodes() {
    let node = Node::lease();
    let later = format!("{DRIVER_ROOT}/later");
    // As snapd does, with a namespace that is older than the daemon's.
    let pinned = format!("{DRIVER_ROOT}/pinned");
    let _pinned = node.change(
        &format!(
            "nsenter -t 1 -m sh -ec 'mkdir {later} {pinned}
                mount -t tmpfs pinned {pinned}; mount --make-private {pinned}; touch {pinned}/ns
                mount --bind /proc/self/fd/3 {pinned}/ns' 3</proc/self/ns/mnt"
        ),
        &format!("nsenter -t 1 -m sh -c 'umount -l {pinned} {later}; rmdir {pinned} {later}'"),
    );
    let namespace = node.namespace();
    let (_pod, uuid) = client(&namespace);
    let daemon = node.mps_server(&uuid).daemon;
    let spec = node.system_pods("mps-daemon").remove(0).spec;
    assert_eq!(spec.unwrap().volumes, None);

    let root = format!("/proc/{daemon}/root/driver-root");
    let refusal = node.sh(&format!("touch {root}/file 2>&1 || true"));
    assert_mentions(&refusal, &["Read-only file system"]);
    node.sh(&format!(
        "mount -t tmpfs later {later}; touch {later}/file; test -e {root}/later/file"
    ));
    let pipes = node.sh("grep /shared/pipe /proc/1/mountinfo | grep nosymfollow || true");
    assert_eq!(pipes, "");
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

#[test]
#[ignore = "needs a cluster"]
fn a_daemon_can_have_volumes_instead() {
    let node = Node::lease();
    let namespace = node.namespace();
    let (pod, _) = client(&namespace);
    let name = node.daemons().remove(0).name;
    let id = name.trim_start_matches("aliquot-mps-");

    let patch = format!(
        "spec: {{template: {{spec: {{
            containers: [{{name: mps-daemon, args: null, volumeMounts: [
                {{name: daemon, mountPath: /mps}},
                {{name: driver, mountPath: /driver-root, readOnly: true,
                    mountPropagation: HostToContainer}}]}}],
            volumes: [
                {{name: daemon, hostPath: {{path: /run/aliquot/mps/{id}}}}},
                {{name: driver, hostPath: {{path: {DRIVER_ROOT}}}}}]}}}}}}"
    );
    kubectl(&[
        "patch",
        "deployment",
        &name,
        "-n",
        SYSTEM_NAMESPACE,
        "-p",
        &patch,
    ]);

    pod.wait_for_event("MPSRestarted");
    assert!(pod.probe()[0].mps);
}

//! `/dev/shm`, which an MPS daemon and its clients must share.

use aliquot_e2e::{Node, PodBuilder, until};

/// What a daemon's tmpfs has beyond what its claims ask for.
const OVERHEAD_MIB: u64 = 16;

/// Mounts a 300Mi volume at `/dev/shm`, and again at `/own`.
fn with_own_shm(pod: PodBuilder<'_>) -> PodBuilder<'_> {
    pod.spec("volumes: [{name: shm, emptyDir: {medium: Memory, sizeLimit: 300Mi}}]")
        .main("volumeMounts: [{name: shm, mountPath: /dev/shm}, {name: shm, mountPath: /own}]")
}

#[test]
#[ignore = "needs a cluster"]
fn a_daemons_shm_is_as_large_as_its_claims_ask_for_together() {
    let node = Node::lease();
    let namespace = node.namespace();
    node.leave_one_gpu(&namespace);

    let config = "{memory: 1Gi, sharing: {strategy: MPS}}";
    let first = namespace.pod("first").gpu(config).start();
    let half_the_ram = first.sh("awk '/^MemTotal/ {print int($2 / 2048)}' /proc/meminfo");
    let half_the_ram: u64 = half_the_ram.trim().parse().unwrap();
    assert_eq!(first.shm_mib(), half_the_ram.min(8192 + OVERHEAD_MIB));
    // More than the 64Mi that a container has by default.
    first.sh("dd if=/dev/zero of=/dev/shm/batch bs=1M count=80");

    let config = "{memory: 1Gi, sharing: {strategy: MPS, mpsConfig: {shmSize: 1Gi}}}";
    let second = namespace.pod("second").gpu(config).start();
    assert_eq!(
        first.shm_mib(),
        half_the_ram.min(8192 + 1024 + OVERHEAD_MIB)
    );
    second.sh("test -e /dev/shm/batch");

    first.delete();
    until("it to shrink", || second.shm_mib() == 1024 + OVERHEAD_MIB);

    let config = "{memory: 1Gi, sharing: {strategy: MPS, mpsConfig: {shmSize: 100Ti}}}";
    assert_eq!(
        namespace.pod("greedy").gpu(config).start().shm_mib(),
        half_the_ram
    );
}

#[test]
#[ignore = "needs a cluster"]
fn under_mps_a_pods_own_shm_is_hidden_and_its_size_stands_in_for_shm_size() {
    let node = Node::lease();
    let namespace = node.namespace();
    for (name, mps_config, mib) in [("unset", "{}", 300), ("set", "{shmSize: 1Gi}", 1024)] {
        let config = format!("{{sharing: {{strategy: MPS, mpsConfig: {mps_config}}}}}");
        let pod = with_own_shm(namespace.pod(name).gpu(&*config)).start();
        assert_eq!(pod.shm_mib(), mib + OVERHEAD_MIB);
        pod.sh("touch /own/file; test ! -e /dev/shm/file");
        assert!(pod.probe()[0].mps);
        pod.delete();
    }
}

#[test]
#[ignore = "needs a cluster"]
fn time_slicing_leaves_shm_alone() {
    let node = Node::lease();
    let namespace = node.namespace();
    let pod = with_own_shm(namespace.pod("pod").gpu("{memory: 1Gi}")).start();
    assert_eq!(pod.shm_mib(), 300);
    pod.sh("touch /own/file; test -e /dev/shm/file");
}

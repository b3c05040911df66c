//! `/dev/shm` under MPS: the pod's own, or on older drivers the daemon's.

use aliquot_e2e::{Node, PodBuilder, gpu, run, until};

use crate::assert_mentions;

/// What a daemon's tmpfs has beyond what its claims ask for.
const OVERHEAD_MIB: u64 = 16;

/// Mounts a 300Mi volume at `/dev/shm`, and again at `/own`.
fn with_own_shm(pod: PodBuilder<'_>) -> PodBuilder<'_> {
    pod.spec("volumes: [{name: shm, emptyDir: {medium: Memory, sizeLimit: 300Mi}}]")
        .main("volumeMounts: [{name: shm, mountPath: /dev/shm}, {name: shm, mountPath: /own}]")
}

fn share(shm_size: &str) -> String {
    format!("{{memory: 1Gi, sharing: {{strategy: MPS, mpsConfig: {{shmSize: {shm_size}}}}}}}")
}

#[test]
#[ignore = "needs a cluster"]
fn pods_that_share_a_claim_each_have_their_own_shm_and_a_volume_there_wins() {
    let node = Node::lease();
    let namespace = node.namespace();
    let claim = namespace.claim(&[gpu(&share("1Gi"))]);
    let pod = |name| (namespace.pod(name).claim(&claim)).container("other", &[claim.all()]);
    let pods = [pod("plain"), with_own_shm(pod("own"))].map(PodBuilder::create);
    pods.iter().for_each(|pod| pod.wait_until_running());
    let [plain, own] = pods;

    assert_eq!(plain.shm_mib(), 1024);
    // More than the 64Mi that a container has by default.
    plain.sh("dd if=/dev/zero of=/dev/shm/batch bs=1M count=80");
    plain.container("other").sh("test -e /dev/shm/batch");

    assert_eq!(
        [own.shm_mib(), own.container("other").shm_mib()],
        [300, 1024]
    );
    own.sh("touch /own/file; test -e /dev/shm/file");
    own.container("other").sh("test ! -e /dev/shm/batch");
    assert!(plain.probe()[0].mps && own.probe()[0].mps);
    assert_eq!(own.events("MPSHidesVolume"), [""; 0]);
}

#[test]
#[ignore = "needs a cluster"]
fn a_pods_shm_is_as_large_as_its_requests_ask_for_together_up_to_half_the_ram() {
    let node = Node::lease();
    let namespace = node.namespace();
    let [one, two] = ["100Mi", "200Mi"].map(|size| namespace.template(&[gpu(&share(size))]));
    let both = namespace.pod("both").claim(&one).declare(&two);
    let both = both.container("other", &[two.all()]).create();
    let greedy = namespace.pod("greedy").gpu(&*share("100Ti")).start();

    both.wait_until_running();
    assert_eq!(both.shm_mib(), 300);
    let half_the_ram = both.sh("awk '/^MemTotal/ {print int($2 / 2048)}' /proc/meminfo");
    assert_eq!(greedy.shm_mib().to_string(), half_the_ram.trim());
}

#[test]
#[ignore = "needs a cluster"]
fn on_driver_550_clients_share_the_daemons_shm_and_one_user_and_are_told_so() {
    let node = Node::lease();
    let load =
        |version| format!("nvidia-sim unload --force; nvidia-sim load --driver-version {version}");
    let has =
        |version: &str| (node.inventory().driver).is_some_and(|d| d.version.to_string() == version);
    let own = node.driver().driver_version.to_string();
    let old = node.change(&load("550.163.01"), &load(&own));
    until("the older driver", || has("550.163.01"));
    let namespace = node.namespace();
    let uuid = node.gpus()[0].uuid.to_string();

    let request = gpu("{memory: 1Gi, sharing: {strategy: MPS}}").on(&uuid);
    let first = with_own_shm(namespace.pod("first").gpu(request)).start();
    assert_mentions(&first.wait_for_event("MPSHidesVolume"), &["main", "580"]);
    assert_eq!(first.shm_mib(), 300 + OVERHEAD_MIB);
    first.sh("touch /own/file /dev/shm/batch; test ! -e /dev/shm/file");
    assert!(first.probe()[0].mps);
    let refusal = first.sh("su -s /usr/local/bin/cuda-probe nobody 2>&1 || true");
    assert_mentions(&refusal, &["runAsUser to 65534"]);

    let second = namespace.pod("second").gpu(gpu(&share("1Gi")).on(&uuid));
    let second = second.start();
    assert_eq!(second.shm_mib(), 300 + 1024 + OVERHEAD_MIB);
    second.sh("test -e /dev/shm/batch");
    first.delete();
    until("it to shrink", || second.shm_mib() == 1024 + OVERHEAD_MIB);
    assert_eq!(second.events("MPSHidesVolume"), [""; 0]);

    let in_a_dialect = with_own_shm(namespace.pod("dialect"))
        .label("aliquot.dev/dialect", "hami")
        .annotation("nvidia.com/vgpu-mode", "mps")
        .main("resources: {limits: {nvidia.com/gpu: 1, nvidia.com/gpumem: 2000}}");
    let mut manifest = in_a_dialect.manifest();
    (manifest["apiVersion"], manifest["kind"]) = ("v1".into(), "Pod".into());
    let is_warned = || {
        let apply = r#"echo "$1" | kubectl apply --dry-run=server -n "$2" -f - 2>&1"#;
        let said = run(
            "sh",
            &["-c", apply, "-", &manifest.to_string(), namespace.name()],
        );
        said.unwrap().contains("MPS hides the volume at /dev/shm")
    };
    until("the webhook to warn", is_warned);

    second.delete();
    node.wait_until_as_found();
    drop(old);
    until("the node's own driver", || has(&own) && !is_warned());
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

//! What one tenant's containers can do to another's, and to the node.

use aliquot_e2e::{DeviceClass, Node, gpu, until};

use crate::assert_mentions;

const SHARE: &str = "{memory: 1Gi, sharing: {strategy: MPS}}";

#[test]
#[ignore = "needs a cluster"]
fn every_strategy_works_in_a_restricted_pod_with_a_read_only_root() {
    let node = Node::lease().with_gpus(6);
    let namespace = node.namespace().restricted();
    let cases = [
        ("whole", "{}", None),
        ("sliced", "{memory: 1Gi, compute: 10}", Some(1024)),
        ("managed", "{memory: 2Gi, managedMemory: true}", Some(2048)),
        ("mps", SHARE, Some(1024)),
        ("mig", "{mig: {profile: 1g.10gb}}", Some(9984)),
        (
            "mig-mps",
            "{mig: {profile: 1g.10gb}, sharing: {strategy: MPS}}",
            None,
        ),
    ];
    let pods = cases.map(|(name, config, _)| {
        (namespace.pod(name).gpu(config).user(1000).filling())
            .spec("securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}")
            .main("securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}")
            .main("securityContext: {readOnlyRootFilesystem: true}")
            .create()
    });
    for (pod, (name, _, limit)) in pods.iter().zip(cases) {
        let seen = pod.report().remove(0);
        assert_eq!(seen.mps, name.ends_with("mps"), "{name}");
        assert_eq!(
            seen.uuid.starts_with("MIG-"),
            name.starts_with("mig"),
            "{name}"
        );
        assert!(
            limit.map_or(seen.limit_mib() > 9000, |mib| seen.limit_mib() == mib),
            "{name}: {seen:?}"
        );
        assert_eq!(pod.listed_gpus().len(), 1, "{name}");
    }
}

#[test]
#[ignore = "needs a cluster"]
fn root_in_one_namespace_reaches_only_its_own_daemon() {
    let node = Node::lease().with_gpus(2);
    let (one, other) = (node.namespace(), node.namespace());
    let limited = "{sharing: {strategy: MPS, mpsConfig: {defaultActiveThreadPercentage: 10}}}";
    let [root, neighbour] = [&one, &other].map(|n| n.pod("pod").gpu(limited).holding().create());
    let [own_gpu, their_gpu] = [&root, &neighbour].map(|pod| pod.report().remove(0).uuid);
    neighbour.sh("echo weights >/dev/shm/secret");
    let theirs = node.mps_server(&their_gpu);

    // All that the plugin has put in the container, by whatever path.
    let seen = root.sh(
        "find /dev/shm /run /dev/shm/.. -name secret -o -name 'supervisor.sock' -o -name control",
    );
    assert_eq!(seen, "/run/aliquot/mps/pipe/control\n");
    let own = node.mps_server(&own_gpu).pid;
    let control =
        |command: &str| root.sh(&format!("echo {command} | nvidia-cuda-mps-control || true"));
    assert_eq!(control("get_server_list").trim(), own.to_string());
    control("set_default_active_thread_percentage 100");
    control(&format!("set_active_thread_percentage {} 100", theirs.pid));
    control(&format!("shutdown_server {} -f", theirs.pid));
    control("quit -t 1");
    until("its own daemon to be back", || {
        !root.events("MPSRestarted").is_empty()
    });

    assert_eq!(
        node.mps_server(&own_gpu).defaults.active_thread_percentage,
        10.0
    );
    let after = node.mps_server(&their_gpu);
    assert_eq!((after.pid, after.clients), (theirs.pid, theirs.clients));
    let model = node.driver_gpu(&their_gpu).model;
    assert!(neighbour.probe()[0].has_percent_of(model, 10));
    assert_eq!(neighbour.events("MPSFailed"), [""; 0]);
}

#[test]
#[ignore = "needs a cluster"]
fn a_later_tenant_of_a_lingering_daemon_finds_nothing_of_the_earlier_one() {
    let node = Node::lease();
    let class = DeviceClass::new("{sharing: {strategy: MPS, mpsConfig: {scope: Cluster}}}");
    let uuid = node.gpus()[0].uuid.to_string();
    let request = || gpu("{memory: 1Gi}").class(&class).on(&uuid);
    let (one, other) = (node.namespace(), node.namespace());
    let survey =
        "cd /run/aliquot; find /dev/shm/ mps/ gpus/*/neighbours/ ! -name 'cuda.shm.*' | sort";

    let earlier = one.pod("pod").gpu(request()).start();
    let (daemons, claim) = (node.daemons(), node.grants().remove(0).claim.uid);
    let fresh = earlier.sh(survey);
    earlier.sh(
        "mkdir /dev/shm/dir; touch /dev/shm/dir/secret $CUDA_MPS_PIPE_DIRECTORY/secret
        echo set_default_active_thread_percentage 5 | nvidia-cuda-mps-control",
    );
    earlier.delete();

    let later = other.pod("pod").gpu(request()).start();
    assert_eq!(node.daemons(), daemons, "the daemon did not linger");
    let own = node.grants().into_iter().find(|g| g.claim.uid != claim);
    let expected = fresh.replace(claim.as_str(), own.unwrap().claim.uid.as_str());
    assert_eq!(later.sh(survey), expected);
    let model = node.driver_gpu(&uuid).model;
    assert!(later.probe()[0].has_percent_of(model, 100));
    assert_eq!(later.events("MPSFailed"), [""; 0]);
}

#[test]
#[ignore = "needs a cluster"]
fn planted_links_lead_neither_the_daemon_nor_the_clean_up_anywhere() {
    let node = Node::lease();
    // The test's own directory on the node, as any process with the node's PIDs can name it.
    let bait = "/proc/1/root/run/e2e-bait";
    let _bait = node.change(
        &format!("mkdir {bait}; echo intact >{bait}/file"),
        &format!("rm -r {bait}"),
    );
    let survey = || node.sh(&format!("cd {bait}; ls -lA; stat -c %a .; cat file"));
    let found = survey();

    let namespace = node.namespace();
    let pod = namespace.pod("pod").gpu(SHARE).holding().start();
    let uuid = pod.report().remove(0).uuid;
    let plant = format!(
        "dir=$CUDA_MPS_PIPE_DIRECTORY
        mkdir -p $dir/sub; ln -sfn {bait} $dir/link; ln -sfn {bait} $dir/sub/link
        for name in control_lock log nvidia-cuda-mps-control.pid; do
            ln -sf {bait}/file $CUDA_MPS_PIPE_DIRECTORY/$name
        done"
    );
    pod.sh(&plant);
    // As a client can on a driver before 580.
    node.sh(&format!(
        "cd /proc/1/root/run/aliquot/mps/*/shared/shm; ln -s {bait} link"
    ));
    let refusals = pod.sh(&format!(
        "cd /run/aliquot/gpus/{uuid}
        ln -s {bait} neighbours/link 2>&1 || true; ln -sf {bait}/file ledger 2>&1 || true
        test ! -L ledger"
    ));
    assert_mentions(&refusals, &["Read-only file system"]);

    // The links are good on the node's own mount, and dead on the daemon's.
    let daemon = node.mps_server(&uuid).daemon;
    let read = |dir: &str| node.sh(&format!("cat /proc/{dir}/link/file 2>&1 || true"));
    assert_eq!(read("1/root/run/aliquot/mps/*/shared/shm"), "intact\n");
    for dir in ["dev/shm", "mps/shared/pipe"] {
        assert_mentions(&read(&format!("{daemon}/root/{dir}")), &["Too many levels"]);
    }

    node.kill(daemon);
    pod.wait_for_event("MPSRestarted");
    assert!(pod.probe()[0].mps);
    pod.sh(&plant);
    pod.delete();
    node.wait_until_as_found();
    assert_eq!(survey(), found);
}

//! MPS daemons: their limits, and who shares one.

use aliquot_e2e::{DeviceClass, Node, Pod, gpu, until};
use nvidia_sim_protocol::ComputeMode;

use crate::assert_mentions;

const SHARE: &str = "{memory: 1Gi, sharing: {strategy: MPS}}";

#[test]
#[ignore = "needs a cluster"]
fn four_quarters_fill_a_gpu_under_one_daemon_and_a_fifth_starts_when_one_leaves() {
    let node = Node::lease();
    let namespace = node.namespace();
    let uuid = node.leave_one_gpu(&namespace);
    let quarter = namespace.template(&[gpu("{memory: 25%, sharing: {strategy: MPS}}")]);
    let create = |name| namespace.pod(name).claim(&quarter).filling().create();
    let quarter_mib = node.gpu(&uuid).bookable_memory.as_mib() / 4;
    let assert_has_quarter = |pod: &Pod| {
        let seen = pod.report().remove(0);
        assert_eq!((&seen.uuid, seen.limit_mib()), (&uuid, quarter_mib));
    };

    let four = ["a", "b", "c", "d"].map(create);
    four.iter().for_each(assert_has_quarter);
    let daemons = node.daemons();
    assert_eq!(Vec::from_iter(daemons.iter().map(|d| &d.gpus)), [&uuid]);
    let fifth = create("e");
    assert_mentions(&fifth.wait_for_verdict("NoRoom"), &["1 short of memory"]);

    let [first, ..] = four;
    first.delete();
    assert_has_quarter(&fifth);
    assert_eq!(node.daemons(), daemons);
    assert_eq!(node.driver().mps_servers[0].clients.len(), 4);
}

#[test]
#[ignore = "needs a cluster"]
fn each_share_under_one_daemon_has_its_own_limits() {
    let node = Node::lease();
    let namespace = node.namespace();
    let uuid = node.leave_one_gpu(&namespace);
    let tenth_mib = node.gpu(&uuid).bookable_memory.as_mib() / 10;

    let cases = [
        ("both", "memory: 3Gi, compute: 50", 3072, 50),
        ("memory", "memory: 1Gi", 1024, 100),
        ("compute", "compute: 10", tenth_mib, 10),
    ];
    let pods = cases.map(|(name, share, ..)| {
        let config = format!("{{{share}, sharing: {{strategy: MPS}}}}");
        namespace.pod(name).gpu(&*config).filling().create()
    });
    let reports = pods.map(|pod| pod.report().remove(0));

    let real = node.driver_gpu(&uuid);
    for (seen, (name, _, mib, percent)) in reports.iter().zip(cases) {
        assert_eq!(seen.limit_mib(), mib, "{name}");
        assert!(seen.has_percent_of(real.model, percent), "{name}: {seen:?}");
    }
    assert_eq!(real.compute_mode, ComputeMode::ExclusiveProcess);
    assert_eq!((real.processes.len(), node.daemons().len()), (3, 1));
}

#[test]
#[ignore = "needs a cluster"]
fn pods_that_name_one_whole_gpu_each_get_the_daemons_limits() {
    let node = Node::lease();
    let namespace = node.namespace();
    let claim = namespace.claim(&[gpu("{sharing: {strategy: MPS, mpsConfig: {
        defaultActiveThreadPercentage: 50, defaultPinnedDeviceMemoryLimit: 2Gi}}}")]);
    let pods = ["a", "b"].map(|name| namespace.pod(name).claim(&claim).filling().create());

    for pod in &pods {
        let seen = pod.report().remove(0);
        assert_eq!(seen.limit_mib(), 2048);
        assert!(seen.has_percent_of(node.driver_gpu(&seen.uuid).model, 50));
    }
    let server = node.driver().mps_servers.remove(0);
    assert_eq!((server.clients.len(), node.daemons().len()), (2, 1));
    assert_eq!(server.defaults.active_thread_percentage, 50.0);
    let limits = server.defaults.pinned_memory_limits_mib;
    assert_eq!(Vec::from_iter(limits.into_values()), [2048]);
    pods[0].sh(r#"test -e "$CUDA_MPS_PIPE_DIRECTORY/control"; test -d "$CUDA_MPS_LOG_DIRECTORY""#);
}

#[test]
#[ignore = "needs a cluster"]
fn a_memory_limit_by_index_or_uuid_beats_the_default() {
    let node = Node::lease().with_gpus(2);
    let namespace = node.namespace();
    let limits = |name, key: &str, count| {
        let config = format!(
            "{{sharing: {{strategy: MPS, mpsConfig: {{defaultPinnedDeviceMemoryLimit: 1Gi,
                defaultPerDevicePinnedMemoryLimit: {{'{key}': 3Gi}}}}}}}}"
        );
        let pod = namespace.pod(name).gpu(gpu(&config).count(count)).start();
        let seen = pod.fill();
        pod.delete();
        Vec::from_iter(seen.into_iter().map(|gpu| (gpu.limit_mib(), gpu.uuid)))
    };

    let by_index = limits("by-index", "1", 2);
    assert_eq!([by_index[0].0, by_index[1].0], [1024, 3072]);

    let uuid = node.gpus().last().unwrap().uuid.to_string();
    let mut by_uuid = limits("by-uuid", &uuid, 2);
    by_uuid.sort();
    assert_eq!((by_uuid[0].0, &by_uuid[1]), (1024, &(3072, uuid)));
}

#[test]
#[ignore = "needs a cluster"]
fn two_namespaces_never_share_a_daemon() {
    let node = Node::lease();
    let (one, other) = (node.namespace(), node.namespace());
    let uuid = node.leave_one_gpu(&one);
    let first = one.pod("pod").gpu(SHARE).start();
    first.sh("touch /dev/shm/secret");
    let first_daemon = node.daemons().remove(0);
    assert_eq!(first_daemon.scope, format!("namespace/{}", one.name()));

    let second = other.pod("pod").gpu(SHARE).create();
    assert_mentions(&second.wait_for_verdict("NoRoom"), &["another namespace"]);

    // Not even one that has no claims left.
    first.delete();
    second.wait_until_running();
    let seen = second.probe().remove(0);
    assert_eq!((seen.uuid, seen.mps), (uuid, true));
    second.sh("test ! -e /dev/shm/secret");
    let scopes = Vec::from_iter(node.daemons().into_iter().map(|daemon| daemon.scope));
    assert_eq!(scopes, [format!("namespace/{}", other.name())]);
}

#[test]
#[ignore = "needs a cluster"]
fn a_class_can_fix_the_size_and_widen_the_scope() {
    let node = Node::lease();
    let class =
        DeviceClass::new("{memory: 2Gi, sharing: {strategy: MPS, mpsConfig: {scope: Cluster}}}");
    let (one, other) = (node.namespace(), node.namespace());
    node.leave_one_gpu(&one);

    let request = || gpu("{}").class(&class);
    for pod in [&one, &other].map(|n| n.pod("pod").gpu(request()).filling().create()) {
        assert_eq!(pod.report()[0].limit_mib(), 2048);
    }
    let scopes = Vec::from_iter(node.daemons().into_iter().map(|daemon| daemon.scope));
    assert_eq!(scopes, ["cluster"]);
}

#[test]
#[ignore = "needs a cluster"]
fn a_restricted_pod_with_a_read_only_root_is_a_client_like_any_other() {
    let node = Node::lease();
    let namespace = node.namespace().restricted();
    let pod = (namespace.pod("pod").gpu(SHARE).user(1000))
        .spec("securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}")
        .main("securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}")
        .main("securityContext: {readOnlyRootFilesystem: true}")
        .start();

    assert_eq!(pod.fill()[0].limit_mib(), 1024);
    assert_eq!(pod.listed_gpus(), node.granted_gpus());
    pod.sh("touch /dev/shm/batch");
    assert_eq!(node.driver().mps_servers[0].uid, 1000);
}

#[test]
#[ignore = "needs a cluster"]
fn two_users_share_a_daemon_only_if_it_is_multi_user() {
    let node = Node::lease();
    let namespace = node.namespace();
    node.leave_one_gpu(&namespace);
    let create = |name, config, user| {
        let pod = namespace.pod(name).gpu(config).user(user);
        pod.filling().create()
    };

    let first = create("first", SHARE, 1000);
    first.report();
    let second = create("second", SHARE, 2000);
    assert_mentions(&second.wait_for_verdict("NoRoom"), &["MPS daemon", "user"]);
    second.delete();
    first.delete();

    let multi_user = "{memory: 1Gi, sharing: {strategy: MPS, mpsConfig: {multiUser: true}}}";
    for pod in [create("a", multi_user, 1000), create("b", multi_user, 2000)] {
        assert_eq!(pod.report()[0].limit_mib(), 1024);
    }
    let server = node.driver().mps_servers.remove(0);
    assert_eq!((server.multi_user, server.clients.len()), (true, 2));
}

#[test]
#[ignore = "needs a cluster"]
fn a_pod_that_states_no_user_is_served_as_whichever_it_runs_as() {
    let node = Node::lease();
    let namespace = node.namespace();
    let uuid = node.gpus()[0].uuid.to_string();
    let pod = |name, config| namespace.pod(name).gpu(gpu(config).on(&uuid));
    // Kubernetes shows no more of an image's USER than it does of this.
    let command = "command: [su, -s, /usr/local/bin/cuda-probe, nobody, --, --fill, --hold]";
    let notebook = pod("notebook", SHARE).main(command).create();
    let root = pod("root", SHARE).user(0).holding().create();

    let seen = notebook.report().remove(0);
    assert_eq!((seen.mps, seen.limit_mib()), (true, 1024));
    assert!(root.report()[0].mps);
    assert_eq!(node.mps_server(&uuid).clients.len(), 2);

    let config = "{memory: 1Gi, sharing: {strategy: MPS, mpsConfig: {multiUser: false}}}";
    let alone = pod("alone", config).holding().create();
    assert_mentions(&alone.wait_for_verdict("NoRoom"), &["MPS daemon", "user"]);
    notebook.ask_to_end();
    root.ask_to_end();
    assert!(alone.report()[0].mps);
    assert!(!node.mps_server(&uuid).multi_user);
}

#[test]
#[ignore = "needs a cluster"]
fn a_server_that_dies_at_start_fails_the_claim_with_the_cause() {
    let node = Node::lease();
    let namespace = node.namespace();
    let uuid = node.leave_one_gpu(&namespace);
    let _fault = node.fault(&uuid, "mps-server");

    let pod = namespace.pod("pod").gpu(SHARE).create();
    let cause = pod.wait_for_failed_prepare();
    assert_mentions(&cause, &["the MPS server did not start", "taking the GPUs"]);
    until("the setup to be rolled back", || {
        node.daemons().is_empty() && node.driver_gpu(&uuid).compute_mode == ComputeMode::Default
    });
}

#[test]
#[ignore = "needs a cluster"]
fn daemons_for_several_gpus_start_at_once_with_no_failed_prepare() {
    let node = Node::lease().with_gpus(2);
    let namespace = node.namespace();
    let whole = namespace.template(&[gpu("{sharing: {strategy: MPS}}")]);
    let create = |n| namespace.pod(&format!("pod-{n}")).claim(&whole).holding();
    let pods: Vec<_> = (0..node.gpus().len().min(8))
        .map(|n| create(n).create())
        .collect();

    for pod in &pods {
        assert!(pod.report()[0].mps);
        assert_eq!(pod.failed_prepares(), [""; 0]);
    }
    assert_eq!(node.driver().mps_servers.len(), pods.len());
}

//! MIG instances, made for claims or by an admin.

use std::collections::BTreeSet;

use aliquot_api::MigMode;
use aliquot_e2e::{Node, Pod, Request, gpu, opaque, until};
use serde_json::json;

fn mig(profile: &str, uuid: &str) -> Request {
    gpu(&format!("{{mig: {{profile: {profile}}}}}")).on(uuid)
}

fn capability_nodes(pod: &Pod) -> Vec<String> {
    pod.sh("ls /dev/nvidia-caps")
        .lines()
        .map(Into::into)
        .collect()
}

fn profiles(node: &Node, uuid: &str) -> Vec<String> {
    let mut profiles = Vec::from_iter(node.instances(uuid).into_iter().map(|i| i.profile));
    profiles.sort();
    profiles
}

#[test]
#[ignore = "needs a cluster"]
fn seven_namespaces_share_an_h100_which_then_serves_a_whole_claim() {
    let node = Node::lease().with_gpus(2);
    let [uuid, other] = [0, 1].map(|at| node.gpus()[at].uuid.to_string());
    let namespaces = [(); 7].map(|()| node.namespace());
    let slow = node.delay_mig(&uuid, 30_000);
    let pods = (namespaces.each_ref()).map(|namespace| {
        namespace
            .pod("a")
            .gpu(mig("1g.10gb", &uuid))
            .filling()
            .create()
    });

    // Another GPU's claim needs three MIG calls of its own, and waits for none of this one's.
    until("the first call", || node.driver_gpu(&uuid).mig.changing);
    namespaces[0]
        .pod("other")
        .gpu(mig("7g.80gb", &other))
        .start();
    assert!(!node.driver_gpu(&uuid).mig.enabled);
    node.control(&uuid, "delay-mig 1000");

    let mut nodes = BTreeSet::new();
    for pod in &pods {
        let [seen] = &pod.report()[..] else {
            panic!("not one device")
        };
        assert_eq!((seen.multiprocessors, seen.limit_mib()), (16, 9984));
        let own = capability_nodes(pod);
        assert_eq!(own.len(), 2, "{own:?}");
        nodes.extend(own);
        assert_eq!(pod.failed_prepares(), [""; 0]);
    }
    assert_eq!(nodes.len(), 14);
    drop(slow);

    let whole = namespaces[0]
        .pod("whole")
        .gpu(gpu("{}").on(&uuid))
        .holding()
        .create();
    whole.wait_for_verdict("NoRoom");
    std::thread::scope(|scope| drop(pods.map(|pod| scope.spawn(|| pod.delete()))));
    let seen = whole.report().remove(0);
    assert_eq!((seen.uuid, seen.multiprocessors), (uuid, 132));
}

#[test]
#[ignore = "needs a cluster"]
fn an_a100_keeps_the_admins_mode_and_takes_four_sizes_at_once() {
    let node = Node::lease().with_cards("A100-40:3,T4:1");
    let uuids = [0, 1].map(|at| node.gpus()[at].uuid.to_string());
    let _modes = uuids.each_ref().map(|uuid| node.admin_mig(uuid, &[]));
    until("the admin's modes", || {
        let modes = node
            .inventory()
            .gpus
            .into_iter()
            .map(|gpu| Some(gpu.mig?.mode));
        modes.eq([
            Some(MigMode::On),
            Some(MigMode::On),
            Some(MigMode::Off),
            None,
        ])
    });
    let namespace = node.namespace();

    let sizes = [
        ("a", "1g.5gb"),
        ("b", "1g.5gb"),
        ("c", "2g.10gb"),
        ("d", "3g.20gb"),
    ];
    let config = |(name, profile)| {
        let opaque = opaque(&format!("mig: {{profile: {profile}}}"));
        json!({"requests": [name], "opaque": opaque})
    };
    let claim = namespace.claim_for(json!({
        "requests": sizes.map(|(name, _)| json!({"name": name, "exactly": {"deviceClassName": "gpu.aliquot.dev"}})),
        "config": sizes.map(config),
        "constraints": [{"matchAttribute": "gpu.aliquot.dev/uuid"}],
    }));
    let pod = namespace.pod("four").declare(&claim);
    let pod = sizes.iter().fold(pod, |pod, (name, _)| {
        pod.container(name, &[claim.request(name)])
    });
    let pod = pod.start();
    let seen = sizes.map(|(name, _)| pod.container(name).probe()[0].multiprocessors);
    assert_eq!(seen, [14, 14, 28, 42]);
    let mut counts = uuids.each_ref().map(|uuid| node.instances(uuid).len());
    counts.sort();
    assert_eq!(counts, [0, 4]);

    // Only the A100 that is out of MIG mode and the T4 can be had whole.
    let whole = namespace.pod("whole").gpu(gpu("{}").count(2)).start();
    assert!(whole.listed_gpus().is_disjoint(&uuids.into()));
    namespace
        .pod("third")
        .gpu("{}")
        .create()
        .wait_for_verdict("NoRoom");
}

#[test]
#[ignore = "needs a cluster"]
fn an_admins_instance_is_offered_and_outlives_its_claim() {
    let node = Node::lease();
    let uuid = node.gpus()[0].uuid.to_string();
    let _admin = node.admin_mig(&uuid, &["3g.40gb 4"]);
    let made = node.instances(&uuid).remove(0).id;
    until("the admin's instance", || {
        node.inventory().gpus[0].mig.as_ref().unwrap().mode == MigMode::On
    });

    let namespace = node.namespace();
    let pods = ["3g.40gb", "2g.20gb"].map(|profile| {
        namespace
            .pod(&profile[..2])
            .gpu(mig(profile, &uuid))
            .holding()
            .create()
    });
    assert_eq!(pods.map(|pod| pod.report()[0].multiprocessors), [60, 32]);
    // A restart must not take its own instance for the admin's.
    node.restart_plugin();
    assert_eq!(profiles(&node, &uuid), ["2g.20gb", "3g.40gb"]);
    assert_eq!(
        node.inventory().gpus[0]
            .mig
            .as_ref()
            .unwrap()
            .instances
            .len(),
        1
    );

    namespace.clear();
    until("the other instance to go", || {
        profiles(&node, &uuid) == ["3g.40gb"]
    });
    assert_eq!(node.instances(&uuid)[0].id, made);
}

#[test]
#[ignore = "needs a cluster"]
fn mps_runs_inside_an_instance() {
    let node = Node::lease();
    let namespace = node.namespace();
    let claim = namespace.claim(&[gpu(
        "{mig: {profile: 2g.20gb}, sharing: {strategy: MPS,
        mpsConfig: {defaultPinnedDeviceMemoryLimit: 2Gi, defaultActiveThreadPercentage: 50}}}",
    )]);
    let pods = ["a", "b"].map(|name| namespace.pod(name).claim(&claim).filling().create());
    for pod in &pods {
        let seen = pod.report().remove(0);
        assert_eq!(
            (seen.mps, seen.multiprocessors, seen.limit_mib()),
            (true, 16, 2048)
        );
    }
    let server = node.driver().mps_servers.remove(0);
    assert!(server.gpus[0].starts_with("MIG-"), "{server:?}");
    assert_eq!(server.clients.len(), 2);
}

#[test]
#[ignore = "needs a cluster"]
fn a_half_made_instance_is_finished_within_the_same_call() {
    let node = Node::lease();
    let uuid = node.gpus()[0].uuid.to_string();
    let namespace = node.namespace();
    let fault = node.fault(&uuid, "create-compute-instance");
    let pod = namespace
        .pod("a")
        .gpu(mig("1g.10gb", &uuid))
        .holding()
        .create();
    until("the first half", || !node.instances(&uuid).is_empty());
    assert_eq!(node.instances(&uuid)[0].compute_instances, []);

    drop(fault);
    assert_eq!(pod.report()[0].multiprocessors, 16);
    assert_eq!(pod.failed_prepares(), [""; 0]);
}

#[test]
#[ignore = "needs a cluster"]
fn an_instance_that_a_reset_destroyed_is_there_for_the_containers_next_start() {
    let node = Node::lease();
    let uuid = node.gpus()[0].uuid.to_string();
    let namespace = node.namespace();
    let pod = namespace
        .pod("a")
        .gpu(mig("2g.20gb", &uuid))
        .spec("restartPolicy: Always")
        .start();

    node.control(&uuid, "reset");
    until("the instance", || node.instances(&uuid).len() == 1);
    pod.sh("(sleep 1; kill 1) >/dev/null 2>&1 &");
    until("the restart", || pod.restarts() == 1);
    pod.wait_until_running();
    let own = node
        .instances(&uuid)
        .remove(0)
        .compute_instances
        .remove(0)
        .uuid;
    assert_eq!(pod.probe()[0].uuid, own);
}

#[test]
#[ignore = "needs a cluster"]
fn a_pod_leaves_a_gpu_that_refuses_mig_mode_which_is_offered_again_once_it_is_let_go() {
    let node = Node::lease().with_gpus(2);
    let uuid = node.gpus()[0].uuid.to_string();
    let mig = || node.inventory().gpus.remove(0).mig.unwrap();
    let namespace = node.namespace();
    let monitored = node.fault(&uuid, "monitored");
    let pod = namespace
        .pod("a")
        .gpu("{mig: {profile: 1g.10gb}}")
        .holding()
        .create();
    assert!(pod.wait_for_failed_prepare().contains("turn MIG mode on"));
    assert_eq!(pod.report()[0].multiprocessors, 16);
    assert_eq!(mig().mode, MigMode::Off);

    drop(monitored);
    until("the GPU to be offered again", || {
        mig().mode == MigMode::OnDemand
    });
}

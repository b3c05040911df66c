//! What can happen to one node: crashes, a reboot, and trouble with its disk.

use aliquot_api::ClosedFor;
use aliquot_e2e::{Local, Namespace, Node, Pod, Undo, aliquot, eventually, gpu, kubectl, until};
use k8s_openapi::api::apps::v1::Deployment;

use crate::assert_mentions;
use crate::survivors::{PLUGIN_DIR, Survivors, fresh_plugin, wake_until};

#[test]
#[ignore = "needs a cluster"]
fn pods_come_back_from_a_reboot_with_their_limits() {
    let Some(local) = Local::cluster() else {
        return;
    };
    let nodes = Node::lease_all();
    let node = &nodes[0];
    let namespace = node.namespace();
    let pods = Survivors::start(&namespace);
    let job = "{mig: {profile: 3g.40gb}, sharing: {strategy: MPS}}";
    namespace.pod("job").gpu(job).holding().start();

    local.reboot(&nodes, node);

    for pod in &pods.0 {
        wake_until(pod, |pod| pod.restarts() > 0 && pod.is_running());
        pod.report();
    }
    pods.assert_limited();
    until("the job's grant to go", || node.grants().len() == 3);
}

#[test]
#[ignore = "needs a cluster"]
fn a_new_kubelet_gets_pods_once_it_has_registered_the_plugin_and_disturbs_none() {
    let Some(local) = Local::cluster() else {
        return;
    };
    let node = Node::lease();
    let namespace = node.namespace();
    let pods = Survivors::start(&namespace);

    // The plugin's container keeps its own view of the directory, and so its socket.
    let registry = "/var/lib/kubelet/plugins_registry";
    local.sh(&node, &format!("mount -t tmpfs empty {registry}"));
    let hidden = Undo::new(|| {
        local.sh(&node, &format!("umount -l {registry}"));
        local.restart_kubelet(&node);
    });
    local.sh(&node, "kill -KILL $(cat /run/kubelet.pid)");
    until("the plugin's pod not to be ready", || {
        let found = aliquot(&format!("doctor {}", node.name())).stdout;
        found.contains("the kubelet has restarted") && !node.is_plugin_ready()
    });
    let later = namespace.pod("later").gpu("{memory: 1Gi}").filling();
    let later = later.create();
    later.wait_for_verdict("PluginUnavailable");

    drop(hidden);
    assert_eq!(later.report()[0].limit_mib(), 1024);
    assert_eq!(later.failed_prepares(), [""; 0]);
    pods.assert_undisturbed();
}

#[test]
#[ignore = "needs a cluster"]
fn a_node_whose_plugin_hangs_is_closed_and_strands_no_pod() {
    let Some(local) = Local::cluster() else {
        return;
    };
    let nodes = Node::lease_all();
    let node = &nodes[0];
    let plugin = fresh_plugin(node);
    let namespace = Namespace::on(&nodes);
    let share = namespace.template(&[gpu("{memory: 1Gi}")]);
    let pod = |name| namespace.pod(name).claim(&share);
    let others = || nodes[1..].iter().map(Node::name);
    others().for_each(|other| drop(kubectl(&["cordon", other])));
    let cordoned = Undo::new(|| others().for_each(|other| drop(kubectl(&["uncordon", other]))));

    // These two are bound before the kubelet's probes have failed.
    let paused = local.pause(&plugin);
    namespace.create::<Deployment>(pod("web").workload(1));
    let bare = pod("bare").create();
    until("both grants", || node.grants().len() == 2);
    let first = namespace.pods().into_iter().find(|it| it.name() != "bare");
    let first = first.expect("the Deployment has a pod");

    let closure = eventually("the node to close", || node.ledger().spec.closed);
    assert_eq!(closure.reason, ClosedFor::PluginUnavailable);
    let late = pod("late").create();
    let verdict = late.wait_for_verdict("PluginUnavailable");
    assert_mentions(&verdict, &[node.name(), "plugin is not ready"]);

    drop(cordoned);
    until("the Deployment and the late pod to run", || {
        namespace.pods().iter().filter(|it| it.is_running()).count() == 2
    });
    first.wait_for_event("NodeUnavailable");
    assert_ne!(late.node().as_deref(), Some(node.name()));
    bare.wait_for_event("PluginUnavailable");

    drop(paused);
    bare.wait_until_running();
    until("the node to open", || node.ledger().spec.closed.is_none());
}

#[test]
#[ignore = "needs a cluster"]
fn a_plugin_that_is_killed_while_it_makes_or_destroys_an_instance_leaves_no_half_of_one() {
    let Some(local) = Local::cluster() else {
        return;
    };
    let node = Node::lease();
    let uuid = node.gpus()[0].uuid.to_string();
    let namespace = node.namespace();
    let crash_halfway = |begin: &dyn Fn()| {
        let plugin = fresh_plugin(&node);
        let _slow = node.delay_mig(&uuid, 1500);
        begin();
        until("an instance with no compute instance", || {
            (node.instances(&uuid).iter()).any(|i| i.compute_instances.is_empty())
        });
        local.crash(&plugin);
    };

    let share = gpu("{mig: {profile: 1g.10gb}}").on(&uuid);
    crash_halfway(&|| drop(namespace.pod("a").gpu(share.clone()).filling().create()));
    let pod = namespace.pods().remove(0);
    wake_until(&pod, Pod::is_running);
    assert_eq!(pod.report()[0].limit_mib(), 9984);
    node.audit();

    crash_halfway(&|| pod.clone().delete());
    until("the instance to go", || node.instances(&uuid).is_empty());
}

#[test]
#[ignore = "needs a cluster"]
fn a_corrupt_checkpoint_is_set_aside_and_rebuilt_under_running_pods() {
    let node = Node::lease();
    let namespace = node.namespace();
    let pods = Survivors::start(&namespace);
    let checkpoint = format!("{PLUGIN_DIR}/checkpoint.json");
    let whole = node.sh(&format!("cat {checkpoint}"));

    node.sh(&format!("truncate -s 100 {checkpoint}"));
    node.restart_plugin();

    assert_eq!(node.sh(&format!("cat {checkpoint}")), whole);
    assert_eq!(node.sh(&format!("cat {checkpoint}.corrupt")), whole[..100]);
    let about = "--field-selector=reason=CheckpointRebuilt";
    until("the event", || {
        let events = kubectl(&["get", "events", "--all-namespaces", about]);
        events.contains("checkpoint.json.corrupt; the new one has 3 claims")
    });
    pods.assert_undisturbed();
}

#[test]
#[ignore = "needs a cluster"]
fn a_checkpoint_that_is_lost_with_the_ledger_is_rebuilt_once_the_grants_are_back() {
    let Some(local) = Local::cluster() else {
        return;
    };
    let node = Node::lease();
    let plugin = fresh_plugin(&node);
    let namespace = node.namespace();
    let pods = Survivors::start(&namespace);
    let checkpoint = format!("{PLUGIN_DIR}/checkpoint.json");
    let (whole, old) = (
        node.sh(&format!("cat {checkpoint}")),
        node.ledger().metadata.uid,
    );

    let paused = local.pause(&plugin);
    node.sh(&format!("rm {checkpoint}"));
    kubectl(&["delete", "nodeallocationstate", node.name(), "--wait=false"]);
    until("a new ledger, with no grants", || {
        (node.check_ledger()).is_ok_and(|new| new.metadata.uid != old && new.spec.grants.is_empty())
    });
    local.crash(&plugin);
    drop(paused);
    node.wait_until_registered();

    assert_eq!(node.sh(&format!("cat {checkpoint}")), whole);
    pods.assert_undisturbed();
}

/// Puts the plugin's directory on a disk of its own, which a test can fill.
fn small_disk(node: &Node) -> Undo<'_> {
    let on_node = |command: &str| {
        let dir = PLUGIN_DIR.trim_start_matches("/proc/1/root");
        node.sh(&format!("nsenter -t 1 -m {command} {dir}"));
        node.restart_plugin();
    };
    on_node("mount -t tmpfs -o size=8m small");
    Undo::new(move || on_node("umount -l"))
}

fn fill_disk(node: &Node) {
    node.sh(&format!("! cat /dev/zero >>{PLUGIN_DIR}/filler"));
}

#[test]
#[ignore = "needs a cluster"]
fn one_pod_after_another_can_end_on_a_disk_that_keeps_filling() {
    let node = Node::lease();
    let _disk = small_disk(&node);
    let namespace = node.namespace();
    let pods = ["a", "b"].map(|name| namespace.pod(name).gpu("{memory: 1Gi}").create());
    pods.iter().for_each(Pod::wait_until_running);

    for pod in pods {
        fill_disk(&node);
        pod.delete();
    }
    until("their grants to go", || node.grants().is_empty());
}

#[test]
#[ignore = "needs a cluster"]
fn a_full_disk_fails_only_the_new_claim_and_lets_pods_end() {
    let node = Node::lease();
    let _disk = small_disk(&node);
    let namespace = node.namespace();
    let share = |name| namespace.pod(name).gpu("{memory: 1Gi}");
    let [staying, leaving] = ["staying", "leaving"].map(|name| share(name).start());

    fill_disk(&node);
    let refused = share("refused").create();
    let cause = refused.wait_for_failed_prepare();
    assert_mentions(&cause, &["checkpoint.json", "No space left on device"]);
    until("the plugin to say so", || !node.is_plugin_ready());
    leaving.delete();
    assert_eq!(staying.fill()[0].limit_mib(), 1024);
    node.audit();

    node.sh(&format!("rm {PLUGIN_DIR}/filler"));
    until("the plugin to find room", || node.is_plugin_ready());
    wake_until(&refused, Pod::is_running);
}

#[test]
#[ignore = "needs a cluster"]
fn a_pod_that_is_deleted_by_force_keeps_its_gpu_until_its_process_has_ended() {
    let Some(local) = Local::cluster() else {
        return;
    };
    let node = Node::lease();
    let uuid = node.gpus()[0].uuid.to_string();
    let namespace = node.namespace();
    let most = namespace.template(&[gpu("{memory: 75%}").on(&uuid)]);
    let first = namespace.pod("first").claim(&most).filling().create();
    let size = first.report()[0].limit_mib();

    let paused = local.pause_kubelet(&node);
    first.delete_by_force();
    until("its claim to let go", || node.grants()[0].releasing);
    let next = namespace.pod("next").claim(&most).filling().create();
    next.wait_for_verdict("NoRoom");

    drop(paused);
    assert_eq!(next.report()[0].limit_mib(), size);
    assert_eq!(next.failed_prepares(), [""; 0]);
}

#[test]
#[ignore = "needs a cluster"]
fn the_audit_notices_what_a_faulty_plugin_would_leave() {
    let node = Node::lease();
    let namespace = node.namespace();
    let pods = Survivors::start(&namespace);
    let [sliced, mps, _] = pods.0.each_ref().map(|pod| pod.report().remove(0).uuid);
    let granted = node.granted_gpus();
    let mut uuids = node.gpus().iter().map(|gpu| gpu.uuid.to_string());
    let idle = uuids.find(|uuid| !granted.contains(uuid)).unwrap();
    node.audit();

    let at = |words: &str| {
        let uuids = [("SLICED", &sliced), ("MPS", &mps), ("IDLE", &idle)];
        let script = (uuids.iter()).fold(words.to_owned(), |s, (name, uuid)| s.replace(name, uuid));
        node.sh(&format!("cd /proc/1/root/run; {script}"));
    };
    // The plugin would sweep away a daemon's directory that has no plan.
    at(
        "mkdir away stray; touch stray/plan.json; mv stray aliquot/mps
        mv cdi/* aliquot/shares/SLICED/*.limits away
        touch cdi/gpu.aliquot.dev-claim_stray.json aliquot/shares/MPS/stray.0.ledger
        nvidia-sim set SLICED --timeslice Short
        nvidia-sim gpu IDLE enable-mig
        nvidia-sim gpu IDLE create-instance 1g.10gb 0",
    );
    let findings = node.check().err().unwrap_or_default();
    at(
        "rm -r cdi/*stray.json aliquot/mps/stray aliquot/shares/MPS/stray.0.ledger
        mv away/*.json cdi; mv away/* aliquot/shares/SLICED; rmdir away
        nvidia-sim set SLICED --timeslice Long
        nvidia-sim gpu IDLE disable-mig",
    );

    assert_mentions(
        &findings,
        &[
            "no CDI spec",
            "a stray CDI file",
            "no limit",
            "files of a share that is gone",
            "the daemons' directories",
            "the time slice",
            "with no record, the settings",
            "an instance with no record",
        ],
    );
}

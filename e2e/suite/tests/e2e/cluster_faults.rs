//! What can happen to the control plane, and to the objects that Aliquot relies on.

use std::thread::sleep;
use std::time::Duration;

use aliquot_api::{LEASE, MPS_DAEMON_LABEL};
use aliquot_e2e::{
    Local, Namespace, Node, Pod, SYSTEM_NAMESPACE, Undo, block_on, controller, eventually, gpu,
    kubectl, kubectl_line, until,
};
use k8s_openapi::api::core::v1 as core;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use crate::assert_mentions;
use crate::hold::{Hold, refused_ledger_writes};
use crate::queue::high_priority;
use crate::survivors::Survivors;

#[test]
#[ignore = "needs a cluster"]
fn pods_run_on_while_the_api_server_is_away_and_nothing_crashes_in_a_loop() {
    let Some(local) = Local::cluster() else {
        return;
    };
    let nodes = Node::lease_all();
    let namespace = nodes[0].namespace();
    let pods = Survivors::start(&namespace);
    let (plugin, leader) = (nodes[0].plugin(), controller::leader());
    let restarts = (plugin.restarts(), leader.restarts());

    let away = local.stop_api_server(&nodes);
    // Longer than the leader's lease.
    sleep(Duration::from_secs(16));
    drop(away);

    // The kubelets are backing off, for up to a minute.
    let everywhere = Namespace::on(&nodes);
    let share = everywhere.template(&[gpu("{memory: 1Gi}")]);
    let later = nodes.iter().map(|node| {
        let pod = everywhere.pod(node.name()).requiring_node(node.name());
        pod.claim(&share).create()
    });
    for pod in Vec::from_iter(later) {
        pod.wait_until_running_for(Duration::from_secs(120));
        assert_eq!(pod.fill()[0].limit_mib(), 1024);
    }
    pods.assert_undisturbed();
    assert_eq!(plugin.restarts(), restarts.0);
    assert_eq!(leader.restarts(), restarts.1);
}

#[test]
#[ignore = "needs a cluster"]
fn a_leader_that_was_paused_past_its_lease_gives_out_nothing_twice() {
    let Some(local) = Local::cluster() else {
        return;
    };
    let nodes = Node::lease_all();
    let _two = controller::scale(&nodes, 2);
    let node = &nodes[0];
    let namespace = node.namespace();
    let half = namespace.template(&[gpu("{memory: 50%}").on(node.gpus()[0].uuid.as_str())]);
    let old = controller::leader();
    let (restarts, losses) = (old.restarts(), leases_lost(&old));

    // The API server has its first grant, decided on an empty GPU, but has not stored it.
    let hold = Hold::ledger_writes_of(&old, node, &namespace);
    let first = namespace.pod("a").claim(&half).create();
    hold.wait_for_a_write();
    let paused = local.pause(&old);
    let [second, third] = ["b", "c"].map(|name| namespace.pod(name).claim(&half).create());
    until("another leader's grants", || node.grants().len() == 2);
    let (ledger, refused) = (node.ledger(), refused_ledger_writes());

    hold.release();
    until("the stale write to be refused", || {
        assert_eq!(
            node.ledger().metadata.generation,
            ledger.metadata.generation
        );
        refused_ledger_writes() > refused
    });

    drop(paused);
    until("the old leader to give up", || leases_lost(&old) > losses);
    until("two pods to run", || {
        let pods = [&first, &second, &third].into_iter();
        pods.filter(|pod| pod.is_running()).count() == 2
    });
    assert_eq!(node.ledger().spec.grants, ledger.spec.grants);
    assert_eq!(old.restarts(), restarts);
}

fn leases_lost(replica: &Pod) -> usize {
    replica.log().matches("no longer leading").count()
}

/// Gives the Lease to a replica that never renews it, so that `leader` starts again from nothing.
fn depose(leader: &Pod) {
    let losses = leases_lost(leader);
    let taken = r#"{"spec":{"holderIdentity":"another","leaseDurationSeconds":3}}"#;
    kubectl_line(&format!(
        "patch lease {LEASE} -n {SYSTEM_NAMESPACE} --type=merge -p {taken}"
    ));
    until("the leader to give up", || {
        assert_eq!(controller::try_webhook(), Ok(()));
        leases_lost(leader) > losses
    });
}

#[test]
#[ignore = "needs a cluster"]
fn a_victim_under_a_hung_kubelet_is_given_up_on_though_the_leader_changes() {
    let Some(local) = Local::cluster() else {
        return;
    };
    let nodes = Node::lease_all();
    let namespace = Namespace::on(&nodes);
    let (_class, high) = high_priority(&namespace, "PreemptLowerPriority");
    let fill = |node: &Node| {
        let pod = namespace.pod(node.name()).requiring_node(node.name());
        pod.gpu(gpu("{}").count(node.gpus().len())).start()
    };
    let pods = Vec::from_iter(nodes.iter().map(fill));
    let leader = controller::leader();
    let restarts = leader.restarts();
    // The leader's log is read through its own node's kubelet.
    let is_apart = |node: &Node| leader.node().as_deref() != Some(node.name());
    let hung = nodes.iter().position(is_apart).unwrap();

    let _paused = local.pause_kubelet(&nodes[hung]);
    pods[hung].ask_to_end();
    // The node's taints must not be what ends the wait.
    let urgent = namespace.pod("urgent").gpu("{}").spec(&high);
    let urgent = urgent.spec("tolerations: [{operator: Exists}]").create();
    let waits = urgent.wait_for_verdict("Preempting");
    assert_mentions(&waits, &[nodes[hung].name()]);
    depose(&leader);

    assert_ne!(urgent.wait_until_bound(), nodes[hung].name());
    urgent.wait_until_running();
    assert_eq!(leader.restarts(), restarts);
}

#[test]
#[ignore = "needs a cluster"]
fn a_deleted_ledger_comes_back_with_its_grants() {
    let node = Node::lease();
    let namespace = node.namespace();
    let pods = Survivors::start(&namespace);
    let before = node.ledger();

    kubectl(&["delete", "nodeallocationstate", node.name(), "--wait=false"]);
    node.audit();

    assert_ne!(node.ledger().metadata.uid, before.metadata.uid);
    assert_eq!(node.ledger().spec.grants, before.spec.grants);
    pods.assert_undisturbed();
}

#[test]
#[ignore = "needs a cluster"]
fn a_node_that_is_deleted_and_registers_again_keeps_its_pods_claims() {
    let Some(local) = Local::cluster() else {
        return;
    };
    let nodes = Node::lease_all();
    let node = &nodes[0];
    let namespace = node.namespace();
    let pods = Survivors::start(&namespace);
    let grants = node.ledger().spec.grants;

    let deleted = local.delete_node(&nodes, node);
    let [_, mps, _] = &pods.0;
    mps.wait_for_event("MPSFailed");
    // Kubernetes would collect a new daemon sooner than a poll could see it.
    let daemons = format!(
        "/apis/apps/v1/namespaces/{SYSTEM_NAMESPACE}/deployments\
         ?labelSelector={MPS_DAEMON_LABEL}&watch=true&timeoutSeconds=5"
    );
    assert_eq!(kubectl(&["get", "--raw", &daemons]), "");
    drop(deleted);

    mps.wait_for_event("MPSRestarted");
    node.audit();
    assert_eq!(node.ledger().spec.grants, grants);
    namespace.pod("later").gpu("{}").start();
}

#[test]
#[ignore = "needs a cluster"]
fn a_deleted_namespace_goes_and_takes_its_setups_with_it() {
    let node = Node::lease();
    let namespace = node.namespace();
    Survivors::start(&namespace);
    let too_many = gpu("{}").count(node.gpus().len());
    let waiting = namespace.pod("waiting").gpu(too_many).create();
    waiting.wait_for_verdict("NoRoom");

    kubectl(&["delete", "namespace", namespace.name(), "--timeout=55s"]);
    node.wait_until_as_found();
}

#[test]
#[ignore = "needs a cluster"]
fn a_daemon_whose_pod_is_refused_fails_the_claim_with_the_cause() {
    let nodes = Node::lease_all();
    let quota = |verb, options| {
        kubectl_line(&format!(
            "{verb} quota no-pods -n {SYSTEM_NAMESPACE} {options}"
        ))
    };
    quota("create", "--hard=pods=0");
    let _quota = Undo::new(|| drop(quota("delete", "")));
    until("the quota to be in force", || {
        quota("get", "-o jsonpath={.status.hard.pods}") == "0"
    });
    let namespace = nodes[0].namespace();

    let pod = namespace
        .pod("a")
        .gpu("{sharing: {strategy: MPS}}")
        .create();

    let cause = pod.wait_for_failed_prepare();
    assert_mentions(&cause, &["MPS daemon aliquot-mps-", "quota: no-pods"]);
}

/// Kubernetes 1.34's claim controller starts this by itself now and then, and never stops.
#[test]
#[ignore = "needs a cluster"]
fn a_pod_whose_status_has_lost_one_of_its_claims_gets_it_back_for_good() {
    let node = Node::lease();
    let namespace = node.namespace();
    let pod = namespace.pod("pod").gpu(gpu("{memory: 1Gi}"));
    let pod = pod.declare(&namespace.template(&[gpu("{memory: 2Gi}")]));
    let pod = pod
        .spec("schedulingGates: [{name: example.com/wait}]")
        .create();
    let claims = || {
        pod.get()
            .status?
            .resource_claim_statuses
            .filter(|all| all.len() == 2)
    };
    let first = eventually("both claims", claims).remove(0);

    let status = json!({"resourceClaimStatuses": [first]});
    let patch = Patch::Apply(json!({"apiVersion": "v1", "kind": "Pod", "status": status}));
    let (api, owner) = (
        namespace.api::<core::Pod>(),
        PatchParams::apply("ResourceClaimController"),
    );
    block_on(api.patch_status("pod", &owner, &patch)).unwrap();
    until("both claims to stay", || {
        let version = pod.get().metadata.resource_version;
        sleep(Duration::from_millis(500));
        claims().is_some() && pod.get().metadata.resource_version == version
    });

    let ungate = Patch::Merge(json!({"spec": {"schedulingGates": null}}));
    block_on(api.patch("pod", &PatchParams::default(), &ungate)).unwrap();
    pod.wait_until_running();
}

//! `kubectl aliquot`, run through kubectl, as an operator and as a tenant.

use std::thread;

use aliquot_api::CORDONED_ANNOTATION;
use aliquot_e2e::{
    FakeNode, Fleet, Namespace, Node, SYSTEM_NAMESPACE, Undo, aliquot, controller, eventually, gpu,
    kubectl_line, run, until,
};
use k8s_openapi::api::apps::v1::Deployment;
use nvidia_sim_protocol::Model;
use serde_json::{Value, json};

use crate::assert_mentions;

/// The flags of a user who may read the namespace's pods, claims and workloads, and nothing else.
fn tenant(namespace: &Namespace<'_>) -> String {
    let name = namespace.name();
    let resources = "pods,resourceclaims,events,deployments,replicasets";
    kubectl_line(&format!(
        "create role reader -n {name} --verb get,list --resource {resources}"
    ));
    kubectl_line(&format!(
        "create rolebinding reader -n {name} --role reader --user {name}"
    ));
    format!("-n {name} --as {name}")
}

/// The flag of a user who has the chart's roles for operators.
fn operator(namespace: &Namespace<'_>) -> (String, Undo<'static>) {
    let user = format!("{}-operator", namespace.name());
    let flag = format!("--as {user}");
    kubectl_line(&format!(
        "create clusterrolebinding {user} --clusterrole aliquot-operator --user {user}"
    ));
    kubectl_line(&format!(
        "create clusterrolebinding {user}-cordon --clusterrole aliquot-cordon --user {user}"
    ));
    kubectl_line(&format!(
        "create rolebinding {user} -n {SYSTEM_NAMESPACE} --role aliquot-operator --user {user}"
    ));
    let undo = Undo::new(move || {
        let bindings = format!(
            "clusterrolebinding/{user} clusterrolebinding/{user}-cordon rolebinding/{user}"
        );
        kubectl_line(&format!("delete -n {SYSTEM_NAMESPACE} {bindings}"));
    });
    (flag, undo)
}

#[track_caller]
fn one<'a>(list: &'a Value, field: &str, value: &str) -> &'a Value {
    let found = list
        .as_array()
        .into_iter()
        .flatten()
        .find(|item| item[field] == value);
    found.unwrap_or_else(|| panic!("no {field} is {value} in {list:#}"))
}

#[test]
#[ignore = "needs a cluster"]
fn inspect_top_and_explain_agree_with_what_runs_and_what_waits() {
    let node = Node::lease();
    let (namespace, name) = (node.namespace(), node.name());
    let (tenant, (operator, _bound)) = (tenant(&namespace), operator(&namespace));
    let running = namespace
        .pod("running")
        .gpu("{memory: 2Gi, compute: 25}")
        .filling()
        .start();
    let uuid = running.report().remove(0).uuid;
    let waiting = namespace
        .pod("waiting")
        .gpu(gpu("{memory: 100%}").on(&uuid))
        .create();
    waiting.wait_for_verdict("NoRoom");

    let only = format!("{name} -n {} {operator}", namespace.name());
    let seen = eventually("the claim to count as prepared", || {
        Some(aliquot(&format!("inspect -d {only} -o json")).json())
            .filter(|seen| seen["unsettled"] == json!([]))
    });
    let card = one(&seen["nodes"][0]["gpus"], "uuid", &uuid);
    assert_eq!(card["mode"], "TimeSlicing");
    assert_eq!(card["bookedMemoryBytes"], 2_u64 << 30);
    assert_eq!(
        one(&seen["holders"], "uuid", &uuid)["pods"],
        json!(["running"])
    );
    assert_eq!(one(&seen["waiting"], "pod", "waiting")["reason"], "NoRoom");
    let text = aliquot(&format!("inspect {only}")).text();
    assert!(
        text.contains("█░░░░░░░░░ 2/") && !text.contains('\x1b'),
        "{text}"
    );

    until("top to show the memory that the pod has filled", || {
        let seen = aliquot(&format!("top {only} -o json")).json();
        seen["shares"][0]["used"]["memoryBytes"].as_u64() > Some(1 << 30)
    });
    assert_mentions(
        &aliquot(&format!("top {only} --idle-after 0")).text(),
        &["/2Gi", "Idle: 1 share"],
    );

    let device = node.gpu(&uuid).device_name();
    let explained = aliquot(&format!("explain pod/running {tenant}")).text();
    assert_mentions(
        &explained,
        &[&format!("runs on {name}"), &device, "2Gi", "25%"],
    );
    let explained = aliquot(&format!("explain waiting {tenant}")).text();
    assert_mentions(&explained, &["(NoRoom)", "1 short of memory", "largest"]);
    assert!(
        !explained.contains(name) && !explained.contains("Outage"),
        "{explained}"
    );

    let refused = aliquot(&format!("inspect {tenant}"));
    assert!(!refused.succeeded);
    assert_mentions(
        &refused.stderr,
        &["cannot list nodeallocationstates", "Ask an admin"],
    );
}

#[test]
#[ignore = "needs a cluster"]
fn cordons_made_at_once_all_last_and_keep_claims_off() {
    let node = Node::lease().with_gpus(2);
    let (namespace, name) = (node.namespace(), node.name());
    let (operator, _bound) = operator(&namespace);
    let _open = Undo::new(|| {
        drop(kubectl_line(&format!(
            "annotate node {name} {CORDONED_ANNOTATION}-"
        )))
    });
    let commands = node
        .gpus()
        .iter()
        .map(|gpu| format!("cordon {name} {} {operator}", gpu.index));
    thread::scope(|scope| {
        for command in commands {
            scope.spawn(move || aliquot(&command).text());
        }
    });
    let totals = &aliquot(&format!("inspect {name} -o json")).json()["totals"];
    assert_eq!(totals["closedGpus"], node.gpus().len());
    let doctor = aliquot(&format!("doctor {name} -o json")).text();
    assert_mentions(&doctor, &["kubectl aliquot uncordon NODE 0 1"]);

    let pod = namespace.pod("a").gpu("{memory: 1Gi}").create();
    assert_mentions(&pod.wait_for_verdict("NoRoom"), &["cordoned"]);
    let uuid = node.gpus()[1].uuid.to_string();
    assert_eq!(
        aliquot(&format!("uncordon {name} {uuid}")).text(),
        format!("{name} GPU 1 uncordoned\n")
    );
    pod.wait_until_running();
    assert_eq!(pod.probe().remove(0).uuid, uuid);

    let _schedulable = Undo::new(|| drop(kubectl_line(&format!("uncordon {name}"))));
    kubectl_line(&format!("cordon {name}"));
    until("inspect to show that the whole node is closed", || {
        let text = aliquot(&format!("inspect {name}")).text();
        text.contains("takes no new pods") && !text.contains(" ok")
    });
    assert_mentions(
        &aliquot(&format!("doctor {name} -o json")).text(),
        &["kubectl uncordon"],
    );
}

#[test]
#[ignore = "needs a cluster"]
fn doctor_finds_a_runtime_that_is_set_up_wrong_and_a_node_without_a_plugin() {
    let node = Node::lease();
    let (namespace, name) = (node.namespace(), node.name());
    let (operator, _bound) = operator(&namespace);
    let healthy = aliquot(&format!("doctor {name} {operator} -o json")).json();
    for check in [
        "Plugin",
        "Driver",
        "MPS",
        "Registration",
        "CDI",
        "Default runtime",
    ] {
        assert_eq!(
            one(&healthy["nodes"][0]["checks"], "name", check)["outcome"],
            "Passed"
        );
    }

    let as_tenant = tenant(&namespace);
    let unseen = aliquot(&format!("doctor {name} {as_tenant}"));
    assert!(
        unseen.succeeded && !unseen.stdout.contains("FAIL"),
        "{unseen:?}"
    );
    assert_mentions(&unseen.stdout, &["skip  Nodes", "aliquot-operator"]);
    assert_mentions(&unseen.stderr, &["skipped, for lack of rights"]);

    // containerd reads this only when it starts.
    let file = "/proc/1/root/etc/containerd/config.toml";
    let settings =
        "[plugins.cri]\nenable_cdi = false\ncontainerd.default_runtime_name = \"nvidia\"";
    let _restore = node.change(
        &format!("mv {file} {file}.good; echo '{settings}' >{file}"),
        &format!("mv {file}.good {file}"),
    );
    let sick = aliquot(&format!("doctor {name}"));
    assert_eq!(sick.stderr, "error: 2 checks failed\n");
    assert_mentions(
        &sick.stdout,
        &["FAIL  CDI", "enable_cdi", "FAIL  Default runtime"],
    );

    let fleet = Fleet::new(&node, 1, |_, name| FakeNode::new(name, &[Model::T4]));
    let fake = &fleet.nodes[0].name;
    let stuck = namespace
        .pod("stuck")
        .gpu("{memory: 1Gi}")
        .among(&fleet)
        .create();
    stuck.wait_until_bound();
    fleet.remove_plugins();
    assert_mentions(
        &aliquot(&format!("doctor {fake}")).stdout,
        &["FAIL  Plugin", "kubernetes.io/os=linux"],
    );
    let explained = aliquot(&format!("explain stuck -n {}", namespace.name())).text();
    assert!(
        explained.starts_with(&format!("Outage: on {fake}, the kubelet plugin has no pod")),
        "{explained}"
    );
    let silent = &aliquot("top -o json").json()["silentNodes"];
    assert_eq!(
        one(silent, "node", fake)["error"],
        "the kubelet plugin has no pod"
    );
    namespace.clear();
}

#[test]
#[ignore = "needs a cluster"]
fn a_tenant_is_told_of_a_stuck_rolling_update_and_first_of_a_missing_leader() {
    let nodes = Node::lease_all();
    let namespace = nodes[0].namespace();
    let (tenant, name) = (tenant(&namespace), namespace.name());
    let only_gpu = gpu("{}").on(nodes[0].gpus()[0].uuid.as_str());
    namespace.create::<Deployment>(namespace.pod("web").gpu(only_gpu).workload(1));
    let finish = format!("rollout status deployment/web -n {name} --timeout 50s");
    kubectl_line(&finish);
    kubectl_line(&format!("rollout restart deployment/web -n {name}"));
    let surge = eventually("a surge pod", || {
        namespace.pods().into_iter().find(|pod| !pod.is_running())
    });
    let explain = || aliquot(&format!("explain {} {tenant}", surge.name())).text();
    let explained = eventually("it to be recognised", || {
        Some(explain()).filter(|text| text.contains("stuck"))
    });

    let stopped = controller::scale(&nodes, 0);
    until("the outage to come first", || {
        explain().starts_with("Outage: Aliquot's controller has no leader")
    });
    assert_mentions(
        &aliquot("doctor").stdout,
        &["FAIL  Controller", "FAIL  Webhook"],
    );
    let doctor = aliquot(&format!("doctor {tenant}"));
    assert_mentions(&doctor.stdout, &["FAIL  Controller"]);
    assert_mentions(&aliquot("inspect").text(), &["no leader", " 0 idle"]);
    drop(stopped);

    let fix = &explained[explained.find("kubectl patch").expect("it gives a fix")..];
    run("sh", &["-c", fix]).unwrap();
    kubectl_line(&finish);
}

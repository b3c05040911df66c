//! Budgets over a tree of namespaces.

use std::collections::BTreeMap;
use std::pin::pin;
use std::process::Command;
use std::thread;

use aliquot_api::{API_VERSION, Bytes, DRIVER, GpuBudget, NodeAllocationState};
use aliquot_e2e::{
    DeviceClass, FakeNode, Fleet, Namespace, Node, block_on, client, controller, create_all, gpu,
    kubectl, until, yaml,
};
use futures::future::join_all;
use futures::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1 as core;
use kube::api::{Patch, PatchParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};
use nvidia_sim_protocol::Model;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::assert_mentions;
use crate::examples::with_file;

pub fn limit(namespace: &Namespace<'_>, limits: &str) {
    namespace.create::<GpuBudget>(budget(limits));
}

fn budget(limits: &str) -> Value {
    json!({
        "apiVersion": API_VERSION,
        "kind": "GpuBudget",
        "metadata": {"name": "gpus"},
        "spec": {"limits": yaml(limits)},
    })
}

pub fn label(namespace: &Namespace<'_>, label: &str) {
    kubectl(&["label", "namespace", namespace.name(), label]);
}

pub fn child<'a>(node: &'a Node, parent: &Namespace<'_>) -> Namespace<'a> {
    let child = node.namespace();
    label(&child, &format!("aliquot.dev/parent={}", parent.name()));
    child
}

fn budgets(namespace: &Namespace<'_>) -> String {
    kubectl(&["get", "gpubudgets", "-n", namespace.name()])
}

/// Does what a fake node's plugin would. A failover strands grants, which count until then.
async fn acknowledge(ledgers: &Api<NodeAllocationState>, ledger: &NodeAllocationState) {
    let releasing = ledger.spec.grants.iter().filter(|(_, g)| g.releasing);
    let released = Vec::from_iter(releasing.map(|(id, _)| id));
    if !released.is_empty() {
        let patch = Patch::Merge(json!({"status": {"released": released}}));
        let (name, params) = (ledger.name_any(), PatchParams::default());
        let written = ledgers.patch_status(&name, &params, &patch).await;
        written.expect("the status can be written");
    }
}

/// The most memory that the fleet's ledgers grant at any one time, until `stop` is dropped.
/// One watch delivers every ledger's changes in the order in which they were stored.
async fn peak(
    ledgers: Api<NodeAllocationState>,
    fleet: &Fleet,
    stop: oneshot::Receiver<()>,
) -> Bytes {
    let changes = watcher(ledgers.clone(), watcher::Config::default()).applied_objects();
    let mut changes = pin!(changes.take_until(stop.map(drop)));
    let (mut granted, mut peak) = (BTreeMap::new(), Bytes::ZERO);
    while let Some(ledger) = changes.next().await {
        let ledger = ledger.expect("the watch holds");
        if fleet
            .nodes
            .iter()
            .any(|node| node.name == ledger.name_any())
        {
            let requests = ledger.spec.grants.values().flat_map(|g| &g.requests);
            let sizes = requests.flat_map(|r| r.gpus.values()).map(|b| b.memory);
            granted.insert(ledger.name_any(), sizes.sum::<Bytes>());
            peak = peak.max(granted.values().copied().sum());
            acknowledge(&ledgers, &ledger).await;
        }
    }
    peak
}

#[test]
#[ignore = "needs a cluster"]
fn a_burst_in_three_siblings_never_exceeds_their_parents_budget_even_across_a_failover() {
    let nodes = Node::lease_all();
    let _two = controller::scale(&nodes, 2);
    let fleet = Fleet::new(&nodes[0], 8, |_, name| FakeNode::new(name, &[Model::H100]));
    let parent = nodes[0].namespace();
    limit(&parent, "{memory: 505Gi}");
    let teams = [(); 3].map(|()| child(&nodes[0], &parent));
    let share = || [gpu("{memory: 10Gi, placement: {node: Spread}}")];
    let bursts = teams.iter().zip([34, 33, 33]).map(|(team, count)| {
        let template = team.template(&share());
        let pod = |n| team.pod(&format!("p{n}")).claim(&template).among(&fleet);
        let pods: Vec<_> = (0..count).map(|n| pod(n).manifest()).collect();
        (team.api::<core::Pod>(), pods)
    });
    let bursts: Vec<_> = bursts.collect();
    let all_pods = || {
        let lists = bursts
            .iter()
            .map(|(api, _)| block_on(api.list(&Default::default())));
        Vec::from_iter(lists.flat_map(|pods| pods.expect("pods can be listed")))
    };
    let bound = || {
        let is_bound = |pod: &core::Pod| pod.spec.as_ref().is_some_and(|s| s.node_name.is_some());
        all_pods().into_iter().filter(is_bound).count()
    };
    let ledgers = Api::<NodeAllocationState>::all(client());
    let mark = |node: &FakeNode| block_on(ledgers.get(&node.name)).unwrap().spec.fence;
    let marks = || fleet.nodes.iter().map(mark);
    let first_marks = Vec::from_iter(marks());

    let peak = thread::scope(|scope| {
        let (stop, stopped) = oneshot::channel();
        let peak = scope.spawn(|| block_on(peak(ledgers.clone(), &fleet, stopped)));
        let leader = controller::leader();
        let create = |part: std::ops::Range<usize>| {
            let parts = bursts.iter().map(|(api, pods)| {
                create_all(api, pods.iter().take(part.end).skip(part.start).cloned())
            });
            block_on(join_all(parts));
        };
        // The first leader cannot spend it all, and goes in the middle of the rest.
        create(0..10);
        until("the first grants", || {
            leader.log().contains(teams[0].name())
        });
        thread::scope(|scope| {
            scope.spawn(|| leader.delete());
            create(10..usize::MAX);
        });
        until("the budget to be spent", || bound() >= 50);
        until("the status", || budgets(&parent).contains("500Gi/505Gi"));
        until("the other pods to be told why they wait", || {
            let told = |pod: &&core::Pod| json!(pod.status).to_string().contains("OverBudget");
            all_pods().iter().filter(told).count() == 50
        });

        let leader = controller::leader();
        leader.wait_until_running();
        until("the leader's metrics to say so", || {
            let metrics = leader.http_get("/metrics");
            assert_mentions(
                &metrics,
                &[
                    "aliquot_leader 1",
                    "aliquot_allocation_duration_seconds_count",
                ],
            );
            metrics.contains(r#"aliquot_claims_waiting{reason="OverBudget"} 50"#)
        });
        drop::<oneshot::Sender<()>>(stop);
        peak.join().expect("the watch holds")
    });
    assert!(marks().all(|mark| !first_marks.contains(&mark)));
    assert_eq!((peak, bound()), (Bytes::gib(500), 50));
}

#[test]
#[ignore = "needs a cluster"]
fn a_pod_over_budget_is_told_why_and_starts_when_a_siblings_ends() {
    let node = Node::lease();
    let parent = node.namespace();
    limit(&parent, "{memory: 12Gi, gpus: '0.5'}");
    let [a, b] = [(); 2].map(|()| child(&node, &parent));
    until("the budget's status", || {
        budgets(&parent).contains("0/12Gi")
    });
    let first = a.pod("first").gpu("{memory: 8Gi}").start();
    let second = b.pod("second").gpu("{memory: 5Gi}").create();
    let budget = format!("{}/gpus", parent.name());
    for message in [
        second.wait_for_verdict("OverBudget"),
        second.wait_for_event("OverBudget"),
    ] {
        assert_mentions(&message, &[&budget, "to 12Gi", "8Gi in use", "needs 5Gi"]);
    }
    first.delete();
    second.wait_until_running();
    until("the new use", || budgets(&parent).contains("5Gi/12Gi"));

    limit(&a, "{classes: {misspelt: 1}}");
    until("the problem", || budgets(&a).contains("no DeviceClass"));
    let blocked = a.pod("blocked").gpu("{memory: 1Gi}").create();
    assert_mentions(&blocked.wait_for_verdict("InvalidBudget"), &["misspelt"]);
    b.pod("unharmed").gpu("{memory: 1Gi}").start();
}

#[test]
#[ignore = "needs a cluster"]
fn a_size_that_cannot_be_read_is_refused_when_it_is_applied() {
    let node = Node::lease();
    let namespace = node.namespace();
    let apply = |size| namespace.dry_run::<GpuBudget>(budget(&format!("{{memory: {size}}}")));
    for size in ["6Gi", "1.5Ti", "6G", "6442450944", "0", "'0'", "0Gi"] {
        apply(size).unwrap().limits().unwrap();
    }
    for size in ["6GB", "6gi", "6144", "'6144'", "6144m", "50%", "-1Gi"] {
        let refusal = apply(size).unwrap_err();
        assert_mentions(&refusal, &["spec.limits.memory", "such as 160Gi"]);
    }
    let refusal = namespace.dry_run::<GpuBudget>(budget("{compute: lots}"));
    assert_mentions(&refusal.unwrap_err(), &["spec.limits.compute"]);
}

#[test]
#[ignore = "needs a cluster"]
fn a_budget_for_a_missing_class_is_warned_of_and_gives_nothing_until_the_class_exists() {
    let node = Node::lease();
    let namespace = node.namespace();
    let class = namespace.name();
    let manifest = budget(&format!("{{classes: {{{class}: 1}}}}")).to_string();
    let applied = with_file(&manifest, |file| {
        let apply = ["apply", "-n", namespace.name(), "-f", file];
        Command::new("kubectl").args(apply).output().unwrap()
    });
    let warning = String::from_utf8_lossy(&applied.stderr);
    assert_mentions(&warning, &["Warning", "no DeviceClass", class]);
    until("its problem", || {
        budgets(&namespace).contains("no DeviceClass")
    });
    let pod = namespace.pod("a").gpu("{memory: 1Gi}").create();
    assert_mentions(&pod.wait_for_verdict("InvalidBudget"), &[class]);

    let selector = json!({"cel": {"expression": format!("device.driver == {DRIVER:?}")}});
    let manifest = json!({"metadata": {"name": class}, "spec": {"selectors": [selector]}});
    let _class = DeviceClass::from_manifest(manifest);
    pod.wait_until_running();
}

#[test]
#[ignore = "needs a cluster"]
fn a_key_that_would_limit_nothing_is_refused_or_on_a_node_warned_of() {
    let node = Node::lease();
    let namespace = node.namespace();
    let (node, namespace) = (node.name(), namespace.name());
    for (verb, object, wrong, right) in [
        ("label", ["namespace", namespace], "parnet", "parent"),
        (
            "annotate",
            ["deviceclass", DRIVER],
            "max-per-pods",
            "max-per-pod",
        ),
        ("annotate", ["node", node], "strategy", "strategies"),
    ] {
        let set = |verb, key| {
            let pair = format!("aliquot.dev/{key}=1");
            let args = [verb, object[0], object[1], &pair, "--dry-run=server"];
            let output = Command::new("kubectl").args(args).output().unwrap();
            let said = String::from_utf8_lossy(&output.stderr).into_owned();
            (output.status.success(), said)
        };
        let (is_taken, said) = set(verb, right);
        assert!(is_taken && !said.contains("Aliquot reads no"), "{said}");
        let other_verb = if verb == "label" { "annotate" } else { "label" };
        for (is_taken, said) in [set(verb, wrong), set(other_verb, right)] {
            assert_eq!(is_taken, object[0] == "node", "{said}");
            assert_mentions(&said, &["Aliquot reads no", right]);
        }
    }
}

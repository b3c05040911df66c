//! Who is evicted for a pod of higher priority, and who is not.

use serde_json::{Value, json};

use super::budgets::tree;
use super::restrictions::set_health;
use super::world::World;

pub const WHOLE: &str = "whole";
pub const URGENT: i32 = 100;

/// A pod that takes its time to exit.
pub fn at(priority: i32) -> Value {
    json!({"priority": priority, "terminationGracePeriodSeconds": 30})
}

pub fn with_cpu(mut spec: Value, claim: &str, cpu: &str) -> Value {
    let resources = json!({"claims": [{"name": claim}], "requests": {"cpu": cpu}});
    spec["containers"] = json!([{"name": "main", "resources": resources}]);
    spec
}

fn with(mut spec: Value, field: &str, value: Value) -> Value {
    spec[field] = value;
    spec
}

pub fn ask(world: &mut World, pod: &str, memory: &str, spec: Value) {
    let memory = (memory != WHOLE).then_some(memory);
    world.submit(pod, json!({"memory": memory}), spec);
    world.settle();
}

/// Runs `pods`, whose names are parted by spaces, on one GPU of `n0`.
pub fn run(world: &mut World, pods: &str, gpu: u32, memory: &str, priority: i32) {
    let expression = format!("device.attributes['gpu.aliquot.dev'].uuid == 'GPU-n0-{gpu}'");
    for pod in pods.split(' ') {
        let request = json!({"selectors": [{"cel": {"expression": expression}}]});
        let memory = (memory != WHOLE).then_some(memory);
        world.claim(pod, request, json!({"memory": memory}));
        world.pod(pod, &[pod.rsplit('/').next().unwrap()], at(priority));
        world.settle();
        world.bind(pod);
    }
}

pub fn run_plain(world: &mut World, pod: &str, cpu: &str, priority: i32) {
    let spec = with(with_cpu(at(priority), "none", cpu), "nodeName", json!("n0"));
    world.pod(pod, &[], spec);
}

/// All who have been evicted, after time enough for second thoughts.
pub fn evicted(world: &mut World) -> String {
    world.wait(2);
    world.evicted.sort();
    world.evicted.join(" ")
}

pub fn exit(world: &mut World, pods: &str) {
    pods.split(' ').for_each(|pod| world.remove(pod));
    world.settle();
    world.acknowledge("n0");
    world.settle();
}

/// Puts `pods` under a new PodDisruptionBudget.
pub fn protect(world: &mut World, budget: &str, pods: &str, allowed: u32) {
    for pod in pods.split(' ') {
        world.edit("pod", pod, |pod| {
            pod["metadata"]["labels"][budget] = json!("yes");
        });
    }
    let spec = json!({"selector": {"matchLabels": {budget: "yes"}}});
    let status = json!({"observedGeneration": 1, "disruptionsAllowed": allowed});
    world.put("pdb", budget, json!({"spec": spec, "status": status}));
}

pub fn four_quarters() -> World {
    let mut world = World::new(&[1]);
    run(&mut world, "a b c d", 0, "25%", 0);
    world
}

#[test]
fn a_whole_gpu_displaces_four_shares_and_a_share_only_one() {
    for (memory, victims) in [(WHOLE, 4), ("50%", 2), ("1Gi", 1)] {
        let mut world = four_quarters();
        ask(&mut world, "urgent", memory, at(URGENT));
        let gone = evicted(&mut world);
        assert_eq!(world.evicted.len(), victims);
        assert_eq!(world.conditions["urgent"].reason, "Preempting");
        exit(&mut world, &gone);
        assert_eq!(world.node_of("urgent"), Some("n0"));
    }
}

#[test]
fn the_lowest_priority_counts_first_and_then_the_fewest_pods() {
    let mut world = World::new(&[3]);
    run(&mut world, "a b c d", 0, "25%", 1);
    run(&mut world, "e f", 1, "50%", 1);
    run(&mut world, "g", 2, WHOLE, 2);
    ask(&mut world, "urgent", WHOLE, at(URGENT));
    assert_eq!(evicted(&mut world), "e f");
}

#[test]
fn one_large_share_on_a_crowded_gpu_is_fewer_than_two_on_a_quiet_one() {
    let mut world = World::new(&[2]);
    run(&mut world, "a b c", 0, "26Gi", 0);
    run(&mut world, "d e f g", 1, "5Gi", 0);
    run(&mut world, "large", 1, "60Gi", 0);
    ask(&mut world, "urgent", "50Gi", at(URGENT));
    assert_eq!(evicted(&mut world), "large");
}

#[test]
fn the_node_with_the_least_harm_is_chosen() {
    let mut world = World::new(&[1, 1, 1]);
    for (pod, priority) in [("a", 5), ("b", 1), ("c", 3)] {
        ask(&mut world, pod, WHOLE, at(priority));
        world.bind(pod);
    }
    ask(&mut world, "urgent", WHOLE, at(URGENT));
    assert_eq!(evicted(&mut world), "b");
}

#[test]
fn nobody_is_evicted_for_a_pod_that_may_not_preempt_or_could_not_run() {
    let term = |labels| json!({"requiredDuringSchedulingIgnoredDuringExecution": [{"labelSelector": {"matchLabels": labels}, "topologyKey": "host"}]});
    let volume = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "missing"}}]);
    for spec in [
        at(0),
        with(at(URGENT), "preemptionPolicy", json!("Never")),
        with(at(URGENT), "nodeSelector", json!({"host": "elsewhere"})),
        with(at(URGENT), "volumes", volume),
        with(
            at(URGENT),
            "affinity",
            json!({"podAffinity": term(json!({"app": "web"}))}),
        ),
        with_cpu(at(URGENT), "urgent", "5"),
    ] {
        let mut world = four_quarters();
        ask(&mut world, "urgent", WHOLE, spec.clone());
        assert_eq!(evicted(&mut world), "", "{spec}");
    }
}

#[test]
fn nobody_is_evicted_from_an_unhealthy_gpu_until_it_is_back() {
    let mut world = four_quarters();
    set_health(&mut world, "n0", 0, json!("XID 79"));
    ask(&mut world, "urgent", WHOLE, at(URGENT));
    assert_eq!(evicted(&mut world), "");
    set_health(&mut world, "n0", 0, Value::Null);
    assert_eq!(evicted(&mut world), "a b c d");
}

#[test]
fn one_pod_that_cannot_be_evicted_saves_all_on_its_gpu() {
    let daemon_set = json!([{"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "x", "uid": "x", "controller": true}]);
    for (part, field, value) in [
        ("spec", "priority", json!(URGENT)),
        ("metadata", "ownerReferences", daemon_set),
        (
            "metadata",
            "annotations",
            json!({"kubernetes.io/config.mirror": "x"}),
        ),
    ] {
        let mut world = four_quarters();
        world.edit("claim", "d", |claim| {
            claim["metadata"]["annotations"] = json!({crate::model::GENERATED: "d"});
        });
        world.edit("pod", "d", |pod| pod[part][field] = value);
        ask(&mut world, "urgent", WHOLE, at(URGENT));
        assert_eq!(evicted(&mut world), "", "{field}");
    }
}

#[test]
fn a_critical_pod_is_not_evicted_even_for_a_more_critical_one() {
    let mut world = World::new(&[1]);
    run(&mut world, "a", 0, WHOLE, 2_000_000_000);
    ask(&mut world, "urgent", WHOLE, at(2_000_001_000));
    assert_eq!(evicted(&mut world), "");
}

#[test]
fn a_shared_claim_is_freed_by_all_of_its_pods_or_none() {
    let owner = json!([{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "x", "uid": "x", "controller": true}]);
    for (priority, owners, victims) in [
        (1, json!([]), "a b"),
        (URGENT, json!([]), ""),
        (1, owner, ""),
    ] {
        let mut world = World::new(&[1]);
        run(&mut world, "a", 0, WHOLE, 0);
        world.pod("b", &["a"], with(at(priority), "nodeName", json!("n0")));
        world.edit("pod", "b", |b| b["metadata"]["ownerReferences"] = owners);
        ask(&mut world, "urgent", WHOLE, at(URGENT));
        assert_eq!(evicted(&mut world), victims);
    }
}

#[test]
fn pods_without_claims_are_evicted_for_their_cpu() {
    let mut world = World::new(&[2]);
    run(&mut world, "harmless", 0, WHOLE, 0);
    for (pod, cpu) in [("large", "2"), ("small", "1"), ("little", "1")] {
        run_plain(&mut world, pod, cpu, 0);
    }
    let spec = with_cpu(at(URGENT), "urgent", "2");
    ask(&mut world, "urgent", WHOLE, spec);
    assert_eq!(evicted(&mut world), "large");
    exit(&mut world, "large");
    assert_eq!(world.node_of("urgent"), Some("n0"));
}

#[test]
fn a_gpus_mode_can_be_the_obstacle() {
    let mut world = World::new(&[1]);
    run(&mut world, "a b", 0, "1Gi", 0);
    let mps = json!({"memory": "1Gi", "sharing": {"strategy": "MPS"}});
    world.submit("urgent", mps, at(URGENT));
    assert_eq!(evicted(&mut world), "a b");
}

#[test]
fn only_the_mig_instances_in_the_way_are_evicted() {
    let mut world = World::new(&[1]);
    world.edit("ledger", "n0", |ledger| {
        ledger["status"]["migProfiles"] = json!({"n0": [
            {"name": "1g.20gb", "memory": "19Gi", "compute": 25, "size": 1, "starts": [0, 1, 2, 3], "most": 4},
            {"name": "2g.40gb", "memory": "39Gi", "compute": 50, "size": 2, "starts": [0, 2], "most": 2},
        ]});
        ledger["status"]["gpus"][0]["mig"] = json!({"mode": "OnDemand"});
    });
    for pod in ["a", "b", "c", "d"] {
        world.submit(pod, json!({"mig": {"profile": "1g.20gb"}}), at(0));
        world.settle();
        world.bind(pod);
    }
    world.submit("urgent", json!({"mig": {"profile": "2g.40gb"}}), at(URGENT));
    let gone = evicted(&mut world);
    assert_eq!(world.evicted.len(), 2);
    exit(&mut world, &gone);
    assert_eq!(world.node_of("urgent"), Some("n0"));
}

#[test]
fn a_pod_over_its_gpu_budget_evicts_nobody() {
    let mut world = tree(&[2], json!({"gpus": 1}));
    run(&mut world, "a/own", 0, WHOLE, 0);
    run(&mut world, "other", 1, WHOLE, 0);
    ask(&mut world, "a/urgent", WHOLE, at(URGENT));
    assert_eq!(evicted(&mut world), "");
}

#[test]
fn a_disruption_budget_is_asked_about_the_whole_set_first() {
    for (pods, allowed) in [("d", 0), ("a b c d", 3)] {
        let mut world = four_quarters();
        protect(&mut world, "kept", pods, allowed);
        ask(&mut world, "urgent", WHOLE, at(URGENT));
        assert_eq!(evicted(&mut world), "");
        let message = &world.conditions["urgent"].message;
        assert!(message.contains("PodDisruptionBudget"), "{message}");
        world.edit("pdb", "kept", |budget| {
            budget["status"]["disruptionsAllowed"] = json!(allowed + 1);
        });
        assert_eq!(evicted(&mut world), "a b c d");
    }
}

#[test]
fn victims_are_found_around_disruption_budgets() {
    let mut world = four_quarters();
    protect(&mut world, "one", "b c d", 1);
    ask(&mut world, "urgent", "50%", at(URGENT));
    assert!(evicted(&mut world).starts_with("a "));
    assert_eq!(world.evicted.len(), 2);
}

#[test]
fn a_pod_under_two_budgets_or_an_outdated_one_is_left_alone() {
    let mut world = four_quarters();
    protect(&mut world, "one", "a", 9);
    protect(&mut world, "two", "a", 9);
    ask(&mut world, "urgent", WHOLE, at(URGENT));
    assert_eq!(evicted(&mut world), "");
    world.edit("pdb", "one", |one| one["spec"]["minAvailable"] = json!(1));
    world.delete("pdb", "two");
    assert_eq!(evicted(&mut world), "");
}

#[test]
fn a_refused_eviction_is_made_up_for_by_another() {
    let mut world = World::new(&[2]);
    run(&mut world, "a", 0, WHOLE, 0);
    run(&mut world, "b", 1, WHOLE, 1);
    world.protected.insert("a".into());
    ask(&mut world, "urgent", WHOLE, at(URGENT));
    assert_eq!(evicted(&mut world), "b");
}

#[test]
fn hopeless_pods_cost_bounded_work_and_equal_priorities_none() {
    for priority in [0, URGENT] {
        let mut world = four_quarters();
        run_plain(&mut world, "bystander", "0", 0);
        for n in 0..900 {
            let pod = format!("p{n}");
            world.submit(&pod, json!({}), with_cpu(at(priority), &pod, "5"));
        }
        world.settle();
        assert!(world.preemption_work() <= if priority == 0 { 0 } else { 16_100 });

        ask(&mut world, "urgent", WHOLE, at(2 * URGENT));
        assert_eq!(evicted(&mut world), "a b c d");
        exit(&mut world, "a b c d");
        world.wait(20);
        assert_eq!(world.preemption_work(), 0);
    }
}

#[test]
fn host_ports_and_extended_resources_are_freed_too_or_nobody_is_evicted() {
    let port = json!({"ports": [{"containerPort": 80, "hostPort": 80}], "resources": {}});
    let nic = json!({"resources": {"requests": {"example.com/nic": "1"}}});
    for (mut container, (holder, victims)) in [port, nic]
        .into_iter()
        .flat_map(|it| [(0, "a holder"), (URGENT, "")].map(|case| (it.clone(), case)))
    {
        let mut world = World::new(&[1]);
        world.edit("node", "n0", |node| {
            node["status"]["allocatable"]["example.com/nic"] = json!("1");
        });
        run(&mut world, "a", 0, WHOLE, 0);
        container["name"] = json!("main");
        let spec = |priority| with(at(priority), "containers", json!([container]));
        world.pod("holder", &[], with(spec(holder), "nodeName", json!("n0")));
        ask(&mut world, "urgent", WHOLE, spec(URGENT));
        assert_eq!(evicted(&mut world), victims, "{container}");

        exit(&mut world, "a");
        assert_eq!(world.node_of("urgent"), None);
        exit(&mut world, "holder");
        world.wait(2);
        assert_eq!(world.node_of("urgent"), Some("n0"));
    }
}

#[test]
fn a_resource_that_no_node_has_evicts_nobody_but_is_left_to_the_scheduler() {
    let mut world = four_quarters();
    let asks = json!([{"name": "main", "resources": {"requests": {"example.com/nic": "1"}}}]);
    let spec = with(at(URGENT), "containers", asks);
    ask(&mut world, "urgent", WHOLE, spec);
    assert_eq!(evicted(&mut world), "");
    exit(&mut world, "a b c d");
    assert_eq!(world.node_of("urgent"), Some("n0"));
}

#[test]
fn a_pod_that_is_shrunk_in_place_makes_room_once_its_node_has_done_that() {
    let mut world = World::new(&[1]);
    run_plain(&mut world, "large", "1", 0);
    let report = |world: &mut World, cpu| {
        let status = json!([{"name": "main", "resources": {"requests": {"cpu": cpu}}}]);
        world.edit("pod", "large", |pod| {
            pod["status"]["containerStatuses"] = status
        });
        world.settle();
    };
    report(&mut world, "4");
    ask(&mut world, "next", WHOLE, with_cpu(at(0), "next", "3"));
    assert_eq!(world.node_of("next"), None);
    report(&mut world, "1");
    assert_eq!(world.node_of("next"), Some("n0"));
}

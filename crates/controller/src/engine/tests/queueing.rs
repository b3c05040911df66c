//! Who waits, for what, and who goes first.

use serde_json::{Value, json};

use super::world::World;

fn quarter() -> Value {
    json!({"memory": "25%"})
}

fn asking_cpu(pod: &str, cpu: &str) -> Value {
    let resources = json!({"claims": [{"name": pod}], "requests": {"cpu": cpu}});
    json!({"containers": [{"name": "main", "resources": resources}]})
}

fn wants_gpus(world: &mut World, name: &str, count: u32, priority: i32) {
    world.claim(name, json!({"count": count}), json!({}));
    world.pod(name, &[name], json!({"priority": priority}));
}

#[test]
fn waiting_pods_are_served_by_priority_then_age() {
    let mut world = World::new(&[1]);
    for (name, priority) in [("first", 0), ("old", 0), ("new", 0), ("urgent", 9)] {
        wants_gpus(&mut world, name, 1, priority);
        world.settle();
    }
    for [leaves, starts] in [["first", "urgent"], ["urgent", "old"], ["old", "new"]] {
        world.remove(leaves);
        world.settle();
        assert!(world.node_of(starts).is_some(), "{starts}");
    }
}

#[test]
fn a_stream_of_small_shares_does_not_starve_a_large_pod_of_higher_priority() {
    let mut world = World::new(&[8]);
    world.submit("small-0", quarter(), json!({}));
    world.settle();
    wants_gpus(&mut world, "large", 8, 9);
    world.submit("small-1", quarter(), json!({}));
    world.settle();
    assert_eq!(world.node_of("small-1"), None);
    world.remove("small-0");
    world.settle();
    assert_eq!(world.node_of("large"), Some("n0"));
}

#[test]
fn a_large_pod_holds_one_node_and_lets_go_when_it_is_deleted() {
    let mut world = World::new(&[2, 2]);
    for node in ["n0", "n1"] {
        wants_gpus(&mut world, node, 1, 0);
        world.edit("pod", node, |pod| {
            pod["spec"]["nodeSelector"] = json!({"host": node})
        });
    }
    world.settle();
    wants_gpus(&mut world, "large", 2, 9);
    wants_gpus(&mut world, "a", 1, 0);
    wants_gpus(&mut world, "b", 1, 0);
    world.settle();
    assert!(world.node_of("a").is_some() && world.node_of("b").is_none());
    world.remove("large");
    world.settle();
    assert!(world.node_of("b").is_some());
}

#[test]
fn a_pod_that_can_never_fit_blocks_nobody() {
    let mut world = World::new(&[8]);
    world.submit("small-0", quarter(), json!({}));
    world.settle();
    wants_gpus(&mut world, "too-large", 9, 9);
    world.submit("small-1", quarter(), json!({}));
    world.settle();
    assert_eq!(world.node_of("small-1"), Some("n0"));
}

#[test]
fn waiting_costs_no_writes_while_nothing_changes() {
    let mut world = World::new(&[1]);
    for n in 0..20 {
        wants_gpus(&mut world, &format!("p{n}"), 1, n % 3);
    }
    world.wait(10);
    world.writes = 0;
    world.wait(100);
    assert_eq!(world.writes, 0);
}

#[test]
fn what_would_fit_is_kept_up_to_date() {
    let mut world = World::new(&[1]);
    world.submit("huge", json!({"memory": "100Gi"}), json!({}));
    world.settle();
    assert!(world.conditions["huge"].message.contains("memory 80Gi"));
    world.submit("quarter", quarter(), json!({}));
    world.wait(1);
    assert!(world.conditions["huge"].message.contains("memory 60Gi"));
}

#[test]
fn pods_that_are_allocated_but_not_bound_count_against_cpu() {
    let mut world = World::new(&[8]);
    for name in ["a", "b"] {
        world.submit(name, quarter(), asking_cpu(name, "3"));
    }
    world.settle();
    assert_eq!(world.node_of("b"), None);
    world.remove("a");
    world.settle();
    assert_eq!(world.node_of("b"), Some("n0"));
}

#[test]
fn a_pod_without_claims_takes_cpu_until_it_finishes() {
    let mut world = World::new(&[8]);
    let mut spec = asking_cpu("none", "3");
    spec["nodeName"] = json!("n0");
    world.pod("plain", &[], spec);
    world.submit("a", quarter(), asking_cpu("a", "3"));
    world.settle();
    assert_eq!(world.node_of("a"), None);
    world.edit("pod", "plain", |pod| {
        pod["status"] = json!({"phase": "Succeeded"})
    });
    world.settle();
    assert_eq!(world.node_of("a"), Some("n0"));
}

#[test]
fn a_pod_with_a_node_name_is_not_counted_twice() {
    let mut world = World::new(&[1, 1]);
    let mut spec = asking_cpu("a", "3");
    spec["nodeName"] = json!("n1");
    world.submit("a", quarter(), spec);
    world.settle();
    assert_eq!(world.node_of("a"), Some("n1"));
}

#[test]
fn a_gated_pod_holds_nothing_until_its_gate_is_lifted() {
    let mut world = World::new(&[1]);
    let spec = json!({"schedulingGates": [{"name": "queue"}]});
    world.submit("a", quarter(), spec);
    world.settle();
    assert_eq!(world.node_of("a"), None);
    world.edit("pod", "a", |pod| pod["spec"]["schedulingGates"] = json!([]));
    world.settle();
    assert_eq!(world.node_of("a"), Some("n0"));
}

#[test]
fn anti_affine_replicas_take_a_node_each_and_the_last_waits_for_one() {
    let mut world = World::new(&[8, 8]);
    let term = json!({"labelSelector": {"matchLabels": {"app": "web"}}, "topologyKey": "host"});
    let apart = json!({"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}});
    for name in ["a", "b", "c"] {
        world.submit(name, quarter(), apart.clone());
    }
    world.settle();
    assert_ne!(world.node_of("a").unwrap(), world.node_of("b").unwrap());
    let message = &world.conditions["c"].message;
    assert!(message.contains("2 against pod anti-affinity"), "{message}");
    world.edit("pod", "a", |pod| {
        pod["metadata"]["labels"] = json!({});
        pod["spec"]["affinity"] = json!({});
    });
    world.wait(2);
    assert_eq!(world.node_of("c"), world.node_of("a"));
}

#[test]
fn a_pod_waits_for_its_volume_and_then_goes_where_it_is() {
    let mut world = World::new(&[1, 1, 1]);
    let volumes =
        json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]});
    world.submit("a", quarter(), volumes);
    world.settle();
    assert_eq!(world.node_of("a"), None);
    let on_n1 = json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": "host", "operator": "In", "values": ["n1"]}]}]});
    let volume = json!({"spec": {"nodeAffinity": {"required": on_n1}}});
    world.put("pv", "disk", volume);
    world.put("pvc", "data", json!({"spec": {"volumeName": "disk"}}));
    world.settle();
    assert_eq!(world.node_of("a"), Some("n1"));
}

fn plain_pod(world: &mut World, node: &str, cpu: &str) {
    let mut spec = asking_cpu("none", cpu);
    spec["nodeName"] = json!(node);
    world.pod("plain", &[], spec);
}

fn urgent_pod(world: &mut World, gpus: u32, cpu: &str) {
    let mut spec = asking_cpu("urgent", cpu);
    spec["priority"] = json!(9);
    world.claim("urgent", json!({"count": gpus}), json!({}));
    world.pod("urgent", &["urgent"], spec);
}

/// Whether an urgent pod gets in, among small ones that each arrive before the last has left.
fn gets_past_a_stream(mut world: World, gpus: u32, cpu: &str, each: &str) -> bool {
    world.submit("first", quarter(), asking_cpu("first", each));
    world.settle();
    urgent_pod(&mut world, gpus, cpu);
    world.submit("second", quarter(), asking_cpu("second", each));
    world.settle();
    world.remove("first");
    world.settle();
    world.node_of("urgent").is_some()
}

#[test]
fn idle_gpus_on_a_node_without_cpu_do_not_distract_a_large_pod() {
    let mut world = World::new(&[8, 8]);
    plain_pod(&mut world, "n0", "4");
    assert!(gets_past_a_stream(world, 8, "1", "100m"));
}

#[test]
fn small_shares_cannot_starve_a_large_pod_of_cpu_either() {
    assert!(gets_past_a_stream(World::new(&[8]), 4, "3", "1500m"));
}

#[test]
fn a_pod_whose_cpu_can_never_be_free_blocks_nobody() {
    let mut world = World::new(&[8]);
    plain_pod(&mut world, "n0", "100m");
    world.submit("first", quarter(), json!({}));
    world.settle();
    urgent_pod(&mut world, 8, "4");
    world.submit("second", quarter(), json!({}));
    world.settle();
    assert_eq!(world.node_of("second"), Some("n0"));
}

#[test]
fn a_hold_passes_to_the_next_pod_of_its_priority() {
    let mut world = World::new(&[8]);
    for (name, count, priority) in [("running", 1, 0), ("a", 8, 9), ("b", 8, 9), ("small", 1, 0)] {
        wants_gpus(&mut world, name, count, priority);
        world.settle();
    }
    world.remove("a");
    world.settle();
    assert_eq!(world.node_of("small"), None);
}

#[test]
fn each_mps_daemon_keeps_its_pod_slot_before_its_pod_exists() {
    let mut world = World::new(&[8]);
    world.edit("node", "n0", |node| {
        node["status"]["allocatable"]["pods"] = json!("6")
    });
    for name in ["a", "b", "c"] {
        world.submit(name, json!({"sharing": {"strategy": "MPS"}}), json!({}));
    }
    world.settle();
    assert_eq!(world.grants("n0").len(), 2);
}

#[test]
fn a_pod_that_timed_out_on_anothers_claim_is_tried_again() {
    let mut world = World::new(&[1]);
    world.submit("shared", quarter(), json!({}));
    world.settle();
    world.pod("second", &["shared"], json!({}));
    world.find_unschedulable("shared");
    world.find_unschedulable("second");
    world.wait(6);
    assert_eq!(world.node_of("shared"), None);
    world.delete("pod", "shared");
    world.wait(2);
    assert_eq!(world.node_of("shared"), Some("n0"));
}

#[test]
fn a_waiting_pod_gets_the_clusters_new_defaults() {
    let mut world = World::new(&[1]);
    world.submit("large", json!({"memory": "100Gi"}), json!({}));
    world.wait(1);
    assert_eq!(world.node_of("large"), None);
    let config = json!({"spec": {"managedMemory": {"enabled": true}}});
    world.put("config", "default", config);
    world.settle();
    assert_eq!(world.node_of("large"), Some("n0"));
}

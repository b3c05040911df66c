//! What the scheduler is told of a pod's node.

use serde_json::{Value, json};

use super::world::World;
use crate::schedule::NOMINATE_FROM_NODES;

/// Only `n0` has a GPU.
fn among(nodes: usize) -> World {
    let mut world = World::new(&[1]);
    for n in 1..nodes {
        world.put("node", &format!("other-{n}"), json!({}));
    }
    world
}

pub fn nominated<'a>(world: &'a World, pod: &str) -> &'a Value {
    &world.get("pod", pod)["status"]["nominatedNodeName"]
}

/// Puts a pod on `n0` that is on its way out.
fn terminate(world: &mut World, pod: &str, reason: &str) {
    let manifest = json!({
        "metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"},
        "spec": {"nodeName": "n0", "containers": []},
        "status": {"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": reason}]},
    });
    world.put("pod", pod, manifest);
}

#[test]
fn a_pods_node_is_named_only_in_a_large_cluster() {
    for (nodes, named) in [
        (NOMINATE_FROM_NODES - 1, None),
        (NOMINATE_FROM_NODES, Some("n0")),
    ] {
        let mut world = among(nodes);
        world.submit("a", json!({}), json!({}));
        world.settle();
        assert_eq!(world.node_of("a"), Some("n0"));
        assert_eq!(nominated(&world, "a").as_str(), named);
    }
}

#[test]
fn a_nominated_pod_that_is_not_bound_gives_back_its_gpu_and_its_nomination() {
    let mut world = among(NOMINATE_FROM_NODES);
    world.submit("a", json!({}), json!({"priority": 9}));
    world.settle();
    world.restart();
    terminate(&mut world, "bystander", "EvictionByEvictionAPI");
    world.find_unschedulable("a");
    world.wait(6);
    assert_eq!(world.node_of("a"), None);
    assert_eq!(nominated(&world, "a"), &Value::Null);
}

#[test]
fn a_pod_keeps_its_gpu_until_the_schedulers_victim_has_gone() {
    let mut world = among(1);
    world.submit("a", json!({}), json!({"priority": 9}));
    terminate(&mut world, "victim", "PreemptionByScheduler");
    world.find_unschedulable("a");
    world.edit("pod", "a", |pod| {
        pod["status"]["nominatedNodeName"] = json!("n0");
    });
    world.wait(30);
    assert_eq!(world.conditions.get("a"), None);

    world.delete("pod", "victim");
    world.wait(40);
    assert_eq!(world.conditions.get("a"), None);
    world.wait(6);
    assert_eq!(world.conditions["a"].reason, "NodeRejected");
}

#[test]
fn a_pod_gives_its_gpu_back_if_the_schedulers_victim_does_not_end() {
    let mut world = among(1);
    world.submit("a", json!({}), json!({"priority": 9}));
    terminate(&mut world, "victim", "PreemptionByScheduler");
    world.find_unschedulable("a");
    world.edit("pod", "a", |pod| {
        pod["status"]["nominatedNodeName"] = json!("n0");
    });
    world.wait(110);
    assert!(world.conditions.contains_key("a"));
}

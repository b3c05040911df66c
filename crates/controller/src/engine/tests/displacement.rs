//! Pods whose GPU refuses a MIG change.

use serde_json::{Value, json};

use super::world::World;

/// A world whose first node has a bound pod, with an instance of GPU 0 that has been refused.
fn refused(gpus: u32, has_controller: bool, was_prepared: bool) -> World {
    let mut world = World::new(&[gpus, 1]);
    enable_mig(&mut world, "n0");
    world.submit("pod", json!({"mig": {}}), json!({}));
    world.edit("pod", "pod", |pod| {
        let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web",
            "uid": "web", "controller": has_controller});
        pod["metadata"]["ownerReferences"] = json!([owner]);
    });
    world.settle();
    world.bind("pod");
    assert_eq!(gpu(&world), "gpu-0");

    world.edit("ledger", "n0", |ledger| {
        let ids = json!(Vec::from_iter(
            ledger["spec"]["grants"].as_object().unwrap().keys()
        ));
        ledger["status"]["gpus"][0]["mig"] = json!({"mode": "On", "refusal": "it is in use"});
        ledger["status"]["prepared"] = if was_prepared { ids.clone() } else { json!([]) };
        ledger["status"]["refused"] = ids;
    });
    world.settle();
    world.acknowledge("n0");
    world
}

fn enable_mig(world: &mut World, node: &str) {
    world.edit("ledger", node, |ledger| {
        let half = json!({"name": "3g.40gb", "memory": "39Gi", "compute": 42, "size": 4,
            "starts": [0, 4], "most": 2});
        ledger["status"]["migProfiles"] = json!({node: [half]});
        for gpu in ledger["status"]["gpus"].as_array_mut().unwrap() {
            gpu["mig"] = json!({"mode": "OnDemand"});
        }
    });
}

fn gpu(world: &World) -> &Value {
    &world.get("claim", "pod")["status"]["allocation"]["devices"]["results"][0]["device"]
}

#[test]
fn the_pod_gets_another_gpu_of_its_node_at_once() {
    let mut world = refused(2, true, false);
    world.settle();
    assert_eq!(gpu(&world), "gpu-1");
    world.wait(10);
    assert_eq!(world.evicted, [""; 0]);
}

#[test]
fn it_is_evicted_only_once_another_node_has_room() {
    let mut world = refused(1, true, false);
    world.wait(10);
    assert!(gpu(&world).is_null());
    assert_eq!(world.evicted, [""; 0]);
    enable_mig(&mut world, "n1");
    world.wait(2);
    assert_eq!(world.evicted, ["pod"]);
}

#[test]
fn it_is_evicted_if_its_node_still_holds_its_grant() {
    let mut world = refused(2, true, true);
    world.wait(1);
    assert_eq!(gpu(&world), "gpu-0");
    world.wait(9);
    assert_eq!(world.evicted, ["pod"]);
}

#[test]
fn one_that_nothing_would_replace_waits_for_the_gpu_instead() {
    let mut world = refused(1, false, false);
    enable_mig(&mut world, "n1");
    world.wait(10);
    assert!((world.conditions["pod"].message).contains("no MIG instance can be made"));
    world.edit("ledger", "n0", |ledger| {
        ledger["status"]["gpus"][0]["mig"] = json!({"mode": "OnDemand"});
    });
    world.settle();
    assert_eq!(gpu(&world), "gpu-0");
}

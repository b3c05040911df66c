//! GPUs that go out of service and come back, and MIG.

use aliquot_api::CORDONED_ANNOTATION;
use serde_json::{Value, json};

use super::world::World;

pub fn set_health(world: &mut World, node: &str, gpu: usize, trouble: Value) {
    world.edit("ledger", node, |ledger| {
        ledger["status"]["gpus"][gpu]["unhealthy"] = trouble;
    });
    world.settle();
}

fn gpu_of(world: &World, claim: &str) -> String {
    let allocation = &world.get("claim", claim)["status"]["allocation"];
    allocation["devices"]["results"][0]["device"].to_string()
}

#[test]
fn a_waiting_pod_is_served_as_soon_as_a_gpu_is_back() {
    let mut world = World::new(&[2]);
    let cordon = |world: &mut World, gpus: &str| {
        world.edit("node", "n0", |node| {
            node["metadata"]["annotations"] = json!({CORDONED_ANNOTATION: gpus});
        });
        world.settle();
    };
    cordon(&mut world, "0");
    set_health(&mut world, "n0", 1, json!("XID 79"));
    for name in ["first", "second"] {
        world.submit(name, json!({}), json!({}));
    }
    world.settle();
    assert!((world.conditions["first"].message).contains("1 cordoned, 1 unhealthy"));

    set_health(&mut world, "n0", 1, Value::Null);
    assert_eq!(gpu_of(&world, "first"), r#""gpu-1""#);
    assert_eq!(world.node_of("second"), None);
    cordon(&mut world, "");
    assert_eq!(gpu_of(&world, "second"), r#""gpu-0""#);
}

#[test]
fn uncordoning_a_node_is_suggested_only_where_it_would_be_enough() {
    let told = |taints: Value| {
        let mut world = World::new(&[1, 1]);
        world.edit("node", "n1", |node| {
            node["spec"] = json!({"unschedulable": true, "taints": taints});
        });
        for name in ["first", "second"] {
            world.submit(name, json!({}), json!({}));
            world.settle();
        }
        world.conditions["second"].message.clone()
    };
    let cordoned = told(json!([]));
    assert!(cordoned.ends_with("Uncordoning a node would make room for the pod"));
    let tainted = told(json!([{"key": "spare", "effect": "NoSchedule"}]));
    assert!(!tainted.contains("Uncordoning"), "{tainted}");
    assert!(!(cordoned + &tainted).contains("until another claim"));
}

#[test]
fn a_pod_leaves_a_gpu_that_turns_unhealthy_only_until_it_is_bound() {
    let mut world = World::new(&[2]);
    for name in ["bound", "unbound"] {
        world.submit(name, json!({"memory": "1Gi"}), json!({}));
    }
    world.settle();
    world.bind("bound");
    assert_eq!(gpu_of(&world, "unbound"), r#""gpu-0""#);
    set_health(&mut world, "n0", 0, json!("XID 79"));
    assert_eq!(gpu_of(&world, "bound"), r#""gpu-0""#);
    assert_eq!(gpu_of(&world, "unbound"), r#""gpu-1""#);
}

#[test]
fn each_mig_instance_under_mps_takes_a_pod_slot_for_its_daemon() {
    let mut world = World::new(&[1]);
    world.edit("node", "n0", |node| {
        node["status"]["allocatable"]["pods"] = json!("6");
    });
    world.edit("ledger", "n0", |ledger| {
        let quarter = json!({"name": "1g.20gb", "memory": "19Gi", "compute": 25, "size": 1,
            "starts": [0, 1, 2, 3], "most": 4});
        ledger["status"]["migProfiles"] = json!({"n0": [quarter]});
        ledger["status"]["gpus"][0]["mig"] = json!({"mode": "OnDemand"});
    });
    for name in ["a", "b", "c"] {
        let config = json!({"mig": {}, "sharing": {"strategy": "MPS"}});
        world.submit(name, config, json!({}));
        world.settle();
    }
    assert_eq!(world.grants("n0").len(), 2);
    assert_eq!(world.rebook("n0"), Ok(()));
    assert!((world.conditions["c"].message).contains("no pod slot left for an MPS daemon"));
}

#[test]
fn the_clusters_most_claims_on_a_gpu_reach_waiting_pods() {
    let mut world = World::new(&[1]);
    for most in [1, 2] {
        let config = json!({"spec": {"maxClaimsPerGpu": most}});
        world.put("config", "default", config);
        for name in ["a", "b"] {
            let config = json!({"memory": "1Gi"});
            world.submit(&format!("{name}{most}"), config, json!({}));
        }
        world.settle();
        assert_eq!(world.grants("n0").len(), most);
    }
}

//! Claims that change their size while they are allocated.

use aliquot_api::{DRIVER, ResizeState};
use serde_json::{Value, json};

use super::budgets::{limit, tree};
use super::quotas::{self, quota};
use super::world::World;

/// A running pod and its claim.
fn run(world: &mut World, name: &str, config: Value) {
    world.submit(name, config, json!({}));
    world.settle();
    world.bind(name);
}

fn memory(size: &str) -> Value {
    json!({"memory": size})
}

/// Lets the controller and the node finish. Returns the refusal, if there is one.
fn outcome(world: &mut World, claim: &str, size: Value) -> Result<(), String> {
    world.resize(claim, size);
    world.settle();
    world.answer_resizes("n0", None);
    world.settle();
    match world.resize_state(claim).unwrap() {
        ResizeState::Refused { message } => Err(message),
        state => {
            assert_eq!(state, ResizeState::Done);
            Ok(())
        }
    }
}

#[track_caller]
fn assert_refused(world: &mut World, claim: &str, size: Value, cause: &str) {
    let before = world.grants("n0");
    let message = outcome(world, claim, size).unwrap_err();
    assert!(message.contains(cause), "{message}");
    assert_eq!(world.grants("n0"), before);
}

#[test]
fn growth_is_booked_at_once_and_a_shrink_frees_its_room_only_when_the_node_has_made_it() {
    let mut world = World::new(&[1]);
    run(&mut world, "a", memory("10Gi"));
    world.resize("a", memory("70Gi"));
    world.decide();
    world.submit("b", memory("20Gi"), json!({}));
    assert_eq!(outcome(&mut world, "a", memory("70Gi")), Ok(()));
    assert_eq!(world.node_of("b"), None);

    world.resize("a", json!({"memory": "50%", "compute": "30"}));
    world.wait(5);
    assert_eq!((world.booked("a"), world.node_of("b")), (70, None));
    world.answer_resizes("n0", Some("it uses 65Gi"));
    world.wait(5);
    assert_eq!((world.booked("a"), world.node_of("b")), (70, None));

    assert_eq!(outcome(&mut world, "a", json!({})), Ok(()));
    assert_eq!((world.booked("a"), world.node_of("b")), (10, Some("n0")));
    assert_eq!(
        Vec::from_iter(world.events.iter().map(|it| it.message.as_str())),
        [
            "claim a now has memory 70Gi",
            "claim a keeps its size: it uses 65Gi",
            "claim a now has the size that it was allocated"
        ]
    );
}

#[test]
fn a_refusal_for_room_names_only_the_namespaces_own_claims_and_is_not_tried_again() {
    let mut world = tree(&[1], json!({}));
    run(
        &mut world,
        "a/one",
        json!({"memory": "10Gi", "compute": 10}),
    );
    run(&mut world, "a/two", memory("20Gi"));
    run(
        &mut world,
        "b/secret",
        json!({"memory": "30Gi", "compute": 60}),
    );
    assert_refused(&mut world, "a/one", json!({"compute": "41"}), "at most 40");
    assert_eq!(
        outcome(&mut world, "a/one", memory("31Gi")).unwrap_err(),
        "on node n0, GPU 0 has 80Gi, of which 2 other claims book 50Gi, so this one can have at \
         most 30Gi. This namespace's claims there: two"
    );
    world.remove("b/secret");
    world.settle();
    world.acknowledge("n0");
    world.wait(3);
    assert_eq!(world.booked("a/one"), 10);
    assert_refused(&mut world, "a/one", json!({"compute": "100"}), "to itself");
    assert_eq!(outcome(&mut world, "a/one", memory("60Gi")), Ok(()));
}

#[test]
fn budgets_and_quotas_stop_growth_and_never_a_shrink() {
    let mut world = tree(&[1], memory("30Gi"));
    let resource = "aliquot.dev/gpu-memory";
    quotas::submit(&mut world, "a/1", resource, memory("10Gi"), json!({}));
    run(&mut world, "b/1", memory("10Gi"));
    let over =
        "GpuBudget org/total limits memory to 30Gi, with 20Gi in use; the pod needs 11Gi more";
    assert_refused(&mut world, "a/1", memory("21Gi"), over);
    assert_eq!(outcome(&mut world, "a/1", memory("20Gi")), Ok(()));
    world.wait(2);
    let summary = &world.get("budget", "org/total")["status"]["summary"];
    assert_eq!(summary["memory"], "30Gi/30Gi");

    limit(&mut world, "org/total", memory("1Gi"));
    assert_eq!(outcome(&mut world, "a/1", memory("5Gi")), Ok(()));
    limit(&mut world, "org/total", json!({}));
    quota(&mut world, "a/gpus", json!({"hard": {resource: "8Gi"}}));
    assert_refused(&mut world, "a/1", memory("9Gi"), "ResourceQuota gpus");
    assert_eq!(outcome(&mut world, "a/1", memory("8Gi")), Ok(()));
}

#[test]
fn a_class_is_not_escaped() {
    let mut world = World::new(&[1]);
    run(&mut world, "a", memory("10Gi"));
    let fix = |world: &mut World, mut config: Value| {
        config["apiVersion"] = json!(aliquot_api::API_VERSION);
        config["kind"] = json!("GpuConfig");
        world.edit("class", DRIVER, |class| {
            class["spec"]["config"] = json!([{"opaque": {"driver": DRIVER, "parameters": config}}]);
        });
    };
    fix(&mut world, memory("10Gi"));
    assert_refused(&mut world, "a", memory("11Gi"), "fixes it at \"10Gi\"");
    assert_refused(&mut world, "a", json!({"compute": "5"}), "sets the size");
    fix(&mut world, json!({"maxMemory": "25%"}));
    assert_refused(&mut world, "a", memory("21Gi"), "maxMemory of 20Gi");
    assert_eq!(outcome(&mut world, "a", memory("20Gi")), Ok(()));

    world.edit("class", DRIVER, |class| {
        class["metadata"]["annotations"] = json!({"aliquot.dev/entitlement": "gold"});
    });
    assert_eq!(outcome(&mut world, "a", memory("5Gi")), Ok(()));
    assert_refused(&mut world, "a", memory("6Gi"), "entitled");
    world.delete("class", DRIVER);
    assert_refused(&mut world, "a", memory("7Gi"), "is gone");
}

#[test]
fn room_that_is_held_for_a_pod_of_higher_priority_is_not_taken() {
    let mut world = World::new(&[1]);
    run(&mut world, "a", memory("10Gi"));
    let patient = json!({"priority": 1, "preemptionPolicy": "Never"});
    world.submit("large", memory("75Gi"), patient);
    assert_refused(&mut world, "a", memory("11Gi"), "held for a waiting pod");
    world.restart();
    assert_refused(&mut world, "a", memory("12Gi"), "held for a waiting pod");
    assert_eq!(outcome(&mut world, "a", memory("5Gi")), Ok(()));
    assert_eq!(world.node_of("large"), Some("n0"));
}

#[test]
fn a_bad_value_a_closed_gpu_and_a_node_without_its_plugin_are_each_named() {
    let mut world = World::new(&[1]);
    run(&mut world, "a", memory("10Gi"));
    let bad = "annotation aliquot.dev/memory: \"4GB\"";
    assert_refused(&mut world, "a", memory("4GB"), bad);
    world.edit("node", "n0", |node| {
        node["metadata"]["annotations"] = json!({"aliquot.dev/cordoned-gpus": "0"});
    });
    assert_refused(&mut world, "a", memory("11Gi"), "GPU 0 is cordoned");
    assert_eq!(outcome(&mut world, "a", memory("9Gi")), Ok(()));
    world.delete("pod", "aliquot-system/plugin-n0");
    assert_refused(&mut world, "a", memory("8Gi"), "plugin");
}

#[test]
fn what_was_derived_from_a_pods_limits_holds() {
    let mut world = World::new(&[1]);
    let variable = json!({"name": "ALIQUOT_CONTAINER_LIMITS", "value": ""});
    let claims = json!({"claims": [{"name": "aliquot-limits"}]});
    let limited = json!([{"name": "part", "resources": claims, "env": [variable]}]);
    world.claim("aliquot-limits", json!({}), memory("10Gi"));
    world.pod("a", &["aliquot-limits"], json!({"initContainers": limited}));
    let claim = "aliquot-limits";
    assert_eq!(outcome(&mut world, claim, memory("11Gi")), Ok(()));
    world.edit("pod", "a", |pod| {
        pod["metadata"]["labels"]["kueue.x-k8s.io/podset"] = json!("main");
    });
    assert_refused(&mut world, claim, memory("12Gi"), "Kueue");
    world.edit("pod", "a", |pod| pod["spec"]["containers"] = limited);
    assert_refused(&mut world, claim, memory("9Gi"), "container part");
}

#[test]
fn a_deleted_ledger_comes_back_with_the_new_size_or_with_both() {
    let mut world = World::new(&[1]);
    run(&mut world, "a", memory("10Gi"));
    assert_eq!(outcome(&mut world, "a", memory("70Gi")), Ok(()));
    world.submit("b", memory("20Gi"), json!({}));
    for size in ["70Gi", "65Gi", "75Gi"] {
        world.resize("a", memory(size));
        world.settle();
        let before = world.grants("n0");
        world.delete("ledger", "n0");
        world.restart();
        world.settle();
        world.publish_gpus("n0", 1);
        world.settle();
        assert_eq!(world.grants("n0"), before);
        assert_eq!(outcome(&mut world, "a", memory(size)), Ok(()));
        assert_eq!(format!("{}Gi", world.booked("a")), size);
    }
}

#[test]
fn an_api_server_that_drops_the_record_costs_one_try_and_no_room() {
    let mut world = World::new(&[1]);
    world.keeps_device_status = false;
    run(&mut world, "a", memory("10Gi"));
    world.resize("a", memory("70Gi"));
    world.wait(3);
    assert_eq!((world.booked("a"), world.events.len()), (10, 1));
    assert!((world.events[0].message).contains("DRAResourceClaimDeviceStatus"));
}

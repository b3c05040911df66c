//! Nodes that another system has, and nodes whose driver is being replaced.

use serde_json::{Value, json};

use super::world::World;

const STATE: &str = "nvidia.com/gpu-driver-upgrade-state";

fn label(world: &mut World, key: &str, value: &str) {
    world.edit("node", "n0", |node| {
        node["metadata"]["labels"][key] = json!(value);
    });
}

fn allocatable(world: &mut World, resource: &str, amount: &str) {
    world.edit("node", "n0", |node| {
        node["status"]["allocatable"][resource] = json!(amount);
    });
}

fn device_plugins_pod(phase: &str) -> Value {
    let container = json!({"name": "main", "resources": {"limits": {"nvidia.com/gpu": "1"}}});
    json!({"spec": {"nodeName": "n0", "containers": [container]},
        "status": {"phase": phase, "startTime": "2026-01-01T00:00:00Z"}})
}

/// A pod waits between `close` and `open`, and the node's ledger and events have `cause`.
#[track_caller]
fn assert_closes(cause: &str, close: impl FnOnce(&mut World), open: impl FnOnce(&mut World)) {
    let mut world = World::new(&[1]);
    close(&mut world);
    world.submit("pod", json!({}), json!({}));
    world.settle();
    world.restart();
    world.wait(1);
    assert_eq!(world.node_of("pod"), None);
    assert!(world.conditions["pod"].message.contains("doctor"));
    let closed = world.get("ledger", "n0")["spec"]["closed"].to_string();
    assert!(closed.contains(cause), "{closed}");
    assert_eq!(world.events.len(), 1);
    assert!(world.events[0].message.contains(cause));

    open(&mut world);
    world.settle();
    assert_eq!(world.node_of("pod"), Some("n0"));
    assert_eq!(world.get("ledger", "n0")["spec"]["closed"], Value::Null);
    assert_eq!(world.events[1].reason, "Reopened");
}

#[test]
fn a_device_plugin_closes_a_node_until_it_leaves_a_zero() {
    for name in [
        "nvidia.com/gpu",
        "nvidia.com/mig-1g.5gb",
        "aliyun.com/gpu-mem",
    ] {
        assert_closes(
            name,
            |world| allocatable(world, name, "8"),
            |world| allocatable(world, name, "0"),
        );
    }
}

#[test]
fn a_removed_device_plugins_pod_closes_its_node_until_it_ends() {
    assert_closes(
        "pod ns/old holds",
        |world| {
            allocatable(world, "nvidia.com/gpu", "0");
            world.put("pod", "old", device_plugins_pod("Running"));
        },
        |world| world.put("pod", "old", device_plugins_pod("Succeeded")),
    );
}

#[test]
fn another_dra_drivers_slice_or_claim_closes_a_node() {
    let slice = json!({"spec": {"driver": "gpu.nvidia.com", "nodeName": "n0"}});
    assert_closes(
        "gpu.nvidia.com offers",
        |world| world.put("slice", "theirs", slice),
        |world| world.delete("slice", "theirs"),
    );
    let result = json!({"request": "r", "driver": "gpu.nvidia.com", "pool": "n0", "device": "d"});
    let claim = json!({"spec": {}, "status": {"allocation": {"devices": {"results": [result]}}}});
    assert_closes(
        "claim ns/theirs holds",
        |world| world.put("claim", "theirs", claim),
        |world| world.delete("claim", "theirs"),
    );
}

#[test]
fn mig_manager_closes_a_node_until_it_is_switched_off_there() {
    assert_closes(
        "mig-manager",
        |world| label(world, "nvidia.com/mig.config.state", "success"),
        |world| label(world, "nvidia.com/gpu.deploy.mig-manager", "false"),
    );
}

#[test]
fn an_upgrade_closes_a_node_until_it_is_done() {
    for (state, cause) in [
        ("wait-for-jobs-required", "replacing the NVIDIA driver"),
        ("pod-restart-required", "starting the NVIDIA driver's pod"),
        ("validation-required", "validating the NVIDIA driver"),
    ] {
        assert_closes(
            cause,
            |world| label(world, STATE, state),
            |world| label(world, STATE, "upgrade-done"),
        );
    }
}

fn set_vacating(world: &mut World, is_vacating: bool) {
    world.edit("ledger", "n0", |ledger| {
        ledger["status"]["vacating"] = json!(is_vacating);
    });
}

#[test]
fn a_node_stays_closed_between_the_driver_pods_tries() {
    assert_closes(
        "replacing the NVIDIA driver",
        |world| set_vacating(world, true),
        |world| set_vacating(world, false),
    );
}

#[test]
fn the_fix_for_the_operators_device_plugin_spares_its_validator() {
    assert_closes(
        "validator.plugin.env",
        |world| {
            label(world, "nvidia.com/gpu.deploy.device-plugin", "true");
            allocatable(world, "nvidia.com/gpu", "8");
        },
        |world| allocatable(world, "nvidia.com/gpu", "0"),
    );
}

#[test]
fn what_holds_no_gpu_closes_no_node() {
    let mut world = World::new(&[1]);
    allocatable(&mut world, "nvidia.com/hostdev", "4");
    label(&mut world, "nvidia.com/gpu.deploy.mig-manager", "true");
    let slice = json!({"spec": {"driver": "compute-domain.nvidia.com", "nodeName": "n0"}});
    world.put("slice", "links", slice);
    world.put("pod", "pretender", device_plugins_pod("Running"));
    world.submit("pod", json!({}), json!({}));
    world.settle();
    assert_eq!(world.node_of("pod"), Some("n0"));
}

#[test]
fn pods_are_evicted_only_at_the_plugins_word() {
    for (state, vacating, evicted) in [
        ("pod-deletion-required", false, false),
        ("pod-restart-required", false, false),
        ("upgrade-done", true, true),
        ("pod-deletion-required", true, true),
    ] {
        let mut world = World::new(&[1]);
        world.submit("pod", json!({}), json!({}));
        world.settle();
        world.bind("pod");
        label(&mut world, STATE, state);
        set_vacating(&mut world, vacating);
        world.wait(1);
        assert_eq!(world.has("pod", "pod"), !evicted, "{state} {vacating}");
    }
}

#[test]
fn a_protected_pod_is_told_once_and_tried_until_it_may_go() {
    let mut world = World::new(&[1]);
    world.submit("pod", json!({}), json!({}));
    world.settle();
    world.bind("pod");
    world.protected.insert("pod".into());
    label(&mut world, STATE, "pod-deletion-required");
    set_vacating(&mut world, true);
    world.wait(1);
    let before = world.writes;
    world.wait(20);
    assert_eq!(world.writes - before, 4);
    let reasons = Vec::from_iter(world.events.iter().map(|event| event.reason.as_str()));
    assert_eq!(reasons, ["DriverUpgrade", "DriverUpgradeBlocked"]);

    world.protected.clear();
    world.wait(5);
    assert!(!world.has("pod", "pod"));
}

#[test]
fn a_ledger_that_a_deleted_node_has_orphaned_serves_the_next() {
    let mut world = World::new(&[1]);
    let node = world.get("node", "n0").clone();
    world.edit("ledger", "n0", |ledger| {
        ledger["metadata"]["ownerReferences"] = json!([]);
    });
    world.delete("node", "n0");
    world.put("node", "n0", node);
    world.submit("pod", json!({}), json!({}));
    world.settle();
    assert_eq!(world.node_of("pod"), Some("n0"));
}

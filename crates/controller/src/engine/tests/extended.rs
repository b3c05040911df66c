//! Classes that pods ask for as extended resources: their quotas, and the pods that the webhook missed.

use aliquot_api::DRIVER;
use serde_json::{Value, json};

use super::quotas::{quota, submit};
use super::world::World;
use crate::model::EXTENDED_NAME;

const NAMED: &str = "example.com/gpu";
const DIRECT: &str = "deviceclass.resource.kubernetes.io/small";

/// Makes the class `small`. An API server without the feature gate keeps only the annotation.
fn class(world: &mut World, has_gate: bool) {
    let selector = json!({"cel": {"expression": format!("device.driver == '{DRIVER}'")}});
    let spec = json!({"selectors": [selector], "extendedResourceName": has_gate.then_some(NAMED)});
    let metadata = json!({"annotations": {EXTENDED_NAME: NAMED}});
    let class = json!({"metadata": metadata, "spec": spec});
    world.put("class", "small", class);
}

/// Whether a pod gets a share from each of `classes`, for limits that became a claim.
fn ask(world: &mut World, pod: &str, classes: &[&str]) -> bool {
    let config = json!({"memory": "1Gi"});
    submit(world, pod, "aliquot.dev/gpu", config, json!({}));
    world.edit("claim", pod, |claim| {
        let request = |class| json!({"name": class, "exactly": {"deviceClassName": class}});
        claim["spec"]["devices"]["requests"] = classes.iter().map(request).collect();
    });
    world.settle();
    world.node_of(pod).is_some()
}

fn cap(world: &mut World, resource: &str, most: &str, used: &str) {
    let key = format!("requests.{resource}");
    quota(world, "ns/gpus", json!({"hard": {&key: most}}));
    world.edit("quota", "ns/gpus", |quota| {
        quota["status"] = json!({"used": {key: used}})
    });
}

#[test]
fn a_quota_on_either_name_counts_that_class_alone_even_if_it_came_first() {
    for resource in [NAMED, DIRECT] {
        let mut world = World::new(&[4]);
        cap(&mut world, resource, "1", "0");
        class(&mut world, false);
        assert!(ask(&mut world, "plain", &[DRIVER]) && ask(&mut world, "first", &["small"]));
        assert!(!ask(&mut world, "second", &["small"]));
        assert_eq!(world.conditions["second"].reason, "OverQuota");
        world.remove("first");
        world.settle();
        assert!(world.node_of("second").is_some());
    }
}

#[test]
fn what_kubernetes_counts_is_added_only_if_it_cannot_be_the_same_claims() {
    for (resource, has_gate, fits) in [
        (NAMED, true, true),
        (DIRECT, false, true),
        (NAMED, false, false),
    ] {
        let mut world = World::new(&[4]);
        class(&mut world, has_gate);
        cap(&mut world, resource, "1", "1");
        assert_eq!(ask(&mut world, "pod", &["small"]), fits, "{resource}");
    }
}

#[test]
fn a_quota_on_the_count_adds_up_a_pods_classes() {
    let mut world = World::new(&[4]);
    class(&mut world, true);
    cap(&mut world, "aliquot.dev/gpu", "3", "0");
    assert!(ask(&mut world, "first", &["small", DRIVER]));
    assert!(!ask(&mut world, "second", &["small", DRIVER]));
    let message = &world.conditions["second"].message;
    assert!(
        message.ends_with("with 2 in use; the pod needs 2"),
        "{message}"
    );
}

#[test]
fn the_catalog_has_the_name() {
    let mut world = World::new(&[1]);
    class(&mut world, true);
    world.wait(2);
    let classes = &world.get("catalog", "default")["spec"]["classes"];
    assert_eq!(classes[1]["extendedResourceName"], NAMED);
}

/// A pod that still has its limit.
fn unadmitted(world: &mut World, name: &str, resource: &str, mut pod: Value) {
    let resources = json!({"requests": {resource: "1"}, "limits": {resource: "1"}});
    pod["spec"]["containers"] = json!([{"name": "main", "resources": resources}]);
    world.put("pod", name, pod);
}

fn owned() -> Value {
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "web",
        "controller": true});
    json!({"metadata": {"ownerReferences": [owner]}})
}

#[test]
fn a_pod_that_is_older_than_its_class_is_told_and_replaced_if_it_can_be() {
    let mut world = World::new(&[1]);
    unadmitted(&mut world, "bare", DIRECT, json!({}));
    unadmitted(&mut world, "web-1", NAMED, owned());
    unadmitted(&mut world, "web-2", NAMED, owned());
    world.wait(20);
    assert!(world.conditions.is_empty() && world.evicted.is_empty());

    class(&mut world, true);
    world.wait(11);
    assert_eq!(world.conditions["bare"].reason, "NoClaim");
    let message = &world.conditions["bare"].message;
    assert!(message.ends_with("Create the pod again"), "{message}");
    world.evicted.sort();
    assert_eq!(world.evicted, ["web-1", "web-2"]);
    let writes = world.writes;
    world.wait(60);
    assert_eq!(world.writes, writes);
}

#[test]
fn replacements_that_are_missed_too_are_evicted_ever_more_seldom() {
    let mut world = World::new(&[1]);
    class(&mut world, true);
    for _ in 0..50 {
        if !world.has("pod", "web") {
            unadmitted(&mut world, "web", NAMED, owned());
        }
        world.wait(5);
    }
    // At once, and after pauses of 30, 60 and 120 s.
    assert_eq!(world.evicted.len(), 4);
}

#[test]
fn pods_that_another_system_may_serve_are_left_alone() {
    let mut world = World::new(&[1, 0]);
    class(&mut world, true);
    world.edit("node", "n1", |node| {
        node["status"]["allocatable"][NAMED] = "8".into()
    });
    let pinned = || json!({"spec": {"nodeSelector": {"host": "n0"}}});
    let mut opted_out = pinned();
    opted_out["metadata"]["labels"]["aliquot.dev/dialect"] = "none".into();
    unadmitted(&mut world, "plugin", NAMED, owned());
    unadmitted(&mut world, "opted-out", NAMED, opted_out);
    unadmitted(
        &mut world,
        "nic",
        "deviceclass.resource.kubernetes.io/nic",
        owned(),
    );
    unadmitted(&mut world, "fpga", "example.com/fpga", owned());
    unadmitted(&mut world, "pinned", NAMED, pinned());
    world.wait(20);
    assert_eq!(Vec::from_iter(world.conditions.keys()), ["pinned"]);
    assert!(world.evicted.is_empty());
}

const PLUGINS: &str = "nvidia.com/gpu";

fn class_with_a_device_plugins_name(world: &mut World) {
    class(world, true);
    world.edit("class", "small", |class| {
        class["spec"]["extendedResourceName"] = PLUGINS.into()
    });
}

#[test]
fn a_device_plugins_pods_count_under_its_name_though_a_class_has_that_too() {
    let mut world = World::new(&[4]);
    class_with_a_device_plugins_name(&mut world);
    // Kubernetes counts one pod of the device plugin's, and the claim on the class.
    cap(&mut world, PLUGINS, "3", "2");
    assert!(ask(&mut world, "named", &["small"]) && ask(&mut world, "first", &[DRIVER]));
    assert!(!ask(&mut world, "second", &[DRIVER]));

    world.remove("first");
    world.remove("second");
    // It counts a claim before that is allocated.
    cap(&mut world, PLUGINS, "3", "3");
    assert!(ask(&mut world, "last", &["small"]));
}

#[test]
fn a_pod_for_a_device_plugins_empty_pool_is_left_alone() {
    let mut world = World::new(&[1]);
    class_with_a_device_plugins_name(&mut world);
    let mut pooled = owned();
    pooled["spec"]["nodeSelector"]["pool"] = "old".into();
    unadmitted(&mut world, "pooled", PLUGINS, pooled);
    unadmitted(&mut world, "anywhere", PLUGINS, owned());
    world.wait(20);
    assert_eq!(world.evicted, ["anywhere"]);
    assert!(!world.conditions.contains_key("pooled"));
}

#[test]
fn a_missed_pod_that_has_a_node_is_told_unless_a_device_plugin_served_it() {
    let mut world = World::new(&[1, 0]);
    class_with_a_device_plugins_name(&mut world);
    world.edit("node", "n1", |node| {
        node["status"]["allocatable"][PLUGINS] = "0".into()
    });
    for (name, resource, node) in [
        ("direct", DIRECT, "n1"),
        ("named", PLUGINS, "n0"),
        ("plugin", PLUGINS, "n1"),
    ] {
        let mut pod = owned();
        pod["spec"]["nodeName"] = node.into();
        unadmitted(&mut world, name, resource, pod);
    }
    world.wait(20);
    assert_eq!(Vec::from_iter(world.conditions.keys()), ["direct", "named"]);
    assert_eq!(world.conditions["named"].reason, "NoClaim");
    assert!(world.evicted.is_empty());
    let writes = world.writes;
    world.edit("pod", "named", |pod| {
        pod["status"]["phase"] = "Running".into()
    });
    world.wait(20);
    assert_eq!(world.writes, writes);
}

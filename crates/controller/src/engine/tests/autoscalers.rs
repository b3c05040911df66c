//! What node autoscalers see of our nodes, and nodes that they are removing.

use aliquot_api::{DRIVER, ENABLED_LABEL};
use serde_json::{Value, json};

use super::preemption::{URGENT, WHOLE, ask, at, evicted, exit, run, run_plain};
use super::world::World;

const DISABLED: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";
const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
const MANAGED: &str = "aliquot.dev/managed-annotations";

const SLICE: &str = "n0-gpu.aliquot.dev";

fn set(world: &mut World, node: &str, field: &str, key: &str, value: &str) {
    world.edit("node", node, |node| {
        node["metadata"][field][key] = json!(value);
    });
}

/// Cluster Autoscaler's and Karpenter's, after so many seconds.
fn annotations(world: &mut World, seconds: u64) -> [&str; 2] {
    world.wait(seconds);
    let all = &world.get("node", "n0")["metadata"]["annotations"];
    [DISABLED, DO_NOT_DISRUPT].map(|key| all[key].as_str().unwrap_or(""))
}

fn has_slice(world: &mut World, node: &str) -> bool {
    world.wait(2);
    world.has("slice", &format!("{node}-{DRIVER}"))
}

#[test]
fn a_served_node_has_a_slice_which_is_put_back_and_goes_with_the_node() {
    let mut world = World::new(&[1]);
    assert!(has_slice(&mut world, "n0"));
    world.restart();
    world.wait(3);
    assert_eq!(world.node_updates, 1);

    world.delete("slice", SLICE);
    assert!(has_slice(&mut world, "n0"));
    world.delete("node", "n0");
    assert!(!has_slice(&mut world, "n0"));
}

#[test]
fn a_node_that_is_no_longer_served_keeps_its_slice_until_its_last_grant_has_gone() {
    let mut world = World::new(&[1]);
    run(&mut world, "pod", 0, WHOLE, 0);
    set(&mut world, "n0", "labels", ENABLED_LABEL, "false");
    assert!(has_slice(&mut world, "n0"));
    exit(&mut world, "pod");
    assert!(!has_slice(&mut world, "n0"));
}

#[test]
fn the_other_nodes_of_a_served_nodes_group_have_slices_too() {
    let mut world = World::new(&[1, 1, 1]);
    for (node, group, served) in [("n0", "a", "true"), ("n1", "a", ""), ("n2", "b", "")] {
        let label = "eks.amazonaws.com/nodegroup";
        set(&mut world, node, "labels", label, group);
        set(&mut world, node, "labels", ENABLED_LABEL, served);
    }
    assert!(has_slice(&mut world, "n1"));
    assert!(!has_slice(&mut world, "n2"));
    set(&mut world, "n0", "labels", ENABLED_LABEL, "");
    assert!(!has_slice(&mut world, "n1"));
}

#[test]
fn a_node_is_annotated_while_it_has_grants_with_no_write_for_each_pod() {
    let mut world = World::new(&[1]);
    assert_eq!(annotations(&mut world, 2), ["", ""]);
    let before = world.node_updates;
    for pod in ["first", "second", "third"] {
        run(&mut world, pod, 0, WHOLE, 0);
        assert_eq!(annotations(&mut world, 2), ["true", "true"]);
        exit(&mut world, pod);
        world.wait(7);
    }
    world.restart();
    assert_eq!(annotations(&mut world, 12), ["", ""]);
    let left = &world.get("node", "n0")["metadata"]["annotations"];
    assert_eq!(*left, json!({}));
    assert_eq!(world.node_updates - before, 2);
}

#[test]
fn an_admins_own_value_stays_whenever_it_was_set() {
    for value in ["true", "false"] {
        let mut world = World::new(&[1]);
        set(&mut world, "n0", "annotations", DISABLED, value);
        run(&mut world, "pod", 0, WHOLE, 0);
        assert_eq!(annotations(&mut world, 2), [value, "true"]);

        set(&mut world, "n0", "annotations", DO_NOT_DISRUPT, "false");
        assert_eq!(annotations(&mut world, 2), [value, "false"]);
        set(&mut world, "n0", "annotations", DO_NOT_DISRUPT, value);
        exit(&mut world, "pod");
        assert_eq!(annotations(&mut world, 15), [value, value]);
        let left = &world.get("node", "n0")["metadata"]["annotations"];
        assert_eq!(left[MANAGED], Value::Null);
    }
}

#[test]
fn a_value_that_the_watch_has_yet_to_show_is_not_overwritten() {
    let mut world = World::new(&[1]);
    run(&mut world, "pod", 0, WHOLE, 0);
    world.edit_unseen("node", "n0", |node| {
        node["metadata"]["annotations"][DISABLED] = json!("false");
    });
    assert_eq!(annotations(&mut world, 3), ["false", "true"]);
}

#[test]
fn admin_access_keeps_no_node() {
    let mut world = World::new(&[1]);
    world.entitle_to_admin_access("ns");
    world.claim("monitor", json!({"adminAccess": true}), json!({}));
    world.pod("monitor", &["monitor"], json!({}));
    assert_eq!(annotations(&mut world, 2), ["", ""]);
    assert_eq!(world.grants("n0").len(), 1);
}

#[test]
fn a_dead_node_may_be_removed_once_its_pods_have_been_deleted() {
    let mut world = World::new(&[1]);
    run(&mut world, "pod", 0, WHOLE, 0);
    let owner = json!([{"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "d", "controller": true}]);
    world.pod("monitor", &["another-drivers"], json!({"nodeName": "n0"}));
    world.edit("pod", "monitor", |pod| {
        pod["metadata"]["ownerReferences"] = owner
    });
    world.edit("node", "n0", |node| {
        node["status"]["conditions"] = json!([{"type": "Ready", "status": "Unknown"}]);
    });
    assert_eq!(annotations(&mut world, 15), ["true", "true"]);
    world.terminate("pod");
    assert_eq!(annotations(&mut world, 15), ["", ""]);
}

#[test]
fn cluster_autoscaler_keeps_a_node_for_its_cpu_requests_as_it_would_without_the_slice() {
    let mut world = World::new(&[1]);
    run_plain(&mut world, "half", "2", 0);
    assert_eq!(annotations(&mut world, 65), ["", ""]);
    run_plain(&mut world, "more", "100m", 0);
    assert_eq!(annotations(&mut world, 55), ["", ""]);
    assert_eq!(annotations(&mut world, 10), ["true", ""]);

    let gpu_label = "cloud.google.com/gke-accelerator";
    set(&mut world, "n0", "labels", gpu_label, "nvidia-l4");
    assert_eq!(annotations(&mut world, 12), ["", ""]);
}

#[test]
fn a_node_that_is_being_removed_grants_nothing_and_evicts_nobody() {
    for (key, autoscaler) in [
        ("ToBeDeletedByClusterAutoscaler", "Cluster Autoscaler"),
        ("karpenter.sh/disrupted", "Karpenter"),
    ] {
        let mut world = World::new(&[1]);
        run(&mut world, "low", 0, "1Gi", 0);
        world.edit("node", "n0", |node| {
            node["spec"]["taints"] = json!([{"key": key, "effect": "NoSchedule"}]);
        });
        let mut tolerant = at(URGENT);
        tolerant["tolerations"] = json!([{"operator": "Exists"}]);
        ask(&mut world, "fits", "1Gi", tolerant.clone());
        ask(&mut world, "preempts", WHOLE, tolerant);
        assert_eq!(evicted(&mut world), "");
        assert_eq!(world.node_of("fits"), None);
        let message = &world.conditions["fits"].message;
        assert!(message.contains("removed by an autoscaler"), "{message}");
        let closed = world.get("ledger", "n0")["spec"]["closed"].to_string();
        assert!(closed.contains(autoscaler), "{closed}");

        world.remove("fits");
        world.edit("node", "n0", |node| node["spec"]["taints"] = json!([]));
        assert_eq!(evicted(&mut world), "low");
    }
}

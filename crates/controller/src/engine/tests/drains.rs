//! MPS daemons on a node that is being drained.

use aliquot_api::MPS_DAEMON_LABEL;
use serde_json::json;

use super::world::World;
use crate::model::DRAINABLE_LABEL;

fn is_drainable(world: &mut World) -> bool {
    world.wait(3);
    world.get("pod", "daemon")["metadata"]["labels"][DRAINABLE_LABEL].is_string()
}

fn cordon(world: &mut World, is_cordoned: bool) {
    world.edit("node", "n0", |node| {
        node["spec"]["unschedulable"] = json!(is_cordoned)
    });
}

#[test]
fn the_daemons_have_a_disruption_budget_only_while_there_is_one_of_them() {
    const BUDGET: &str = "aliquot-system/aliquot-mps-daemon";
    let mut world = World::new(&[1]);
    let start = |world: &mut World, name: &str| {
        let metadata = json!({"labels": {MPS_DAEMON_LABEL: "id"}});
        let spec = json!({"nodeName": "n0", "containers": []});
        world.put("pod", name, json!({"metadata": metadata, "spec": spec}));
        world.settle();
    };
    start(&mut world, "a-tenants-lookalike");
    assert!(!world.has("pdb", BUDGET));
    start(&mut world, "aliquot-system/first");
    start(&mut world, "aliquot-system/second");
    assert!(world.has("pdb", BUDGET));

    world.delete("pdb", BUDGET);
    world.decide();
    assert!(!world.restart().is_empty(), "that write is lost");
    world.delete("pod", "aliquot-system/first");
    world.settle();
    assert!(world.has("pdb", BUDGET));
    world.delete("pod", "aliquot-system/second");
    world.settle();
    assert!(!world.has("pdb", BUDGET));
}

#[test]
fn the_disruption_budget_that_a_rollback_makes_is_left_alone() {
    const BUDGET: &str = "aliquot-system/aliquot-mps-daemon";
    let mut world = World::new(&[1]);
    let labels = json!({"app.kubernetes.io/managed-by": "Helm"});
    world.put("pdb", BUDGET, json!({"metadata": {"labels": labels}}));
    world.wait(3);
    assert!(world.has("pdb", BUDGET));
}

#[test]
fn a_daemon_may_be_evicted_only_while_a_cordoned_node_has_no_clients_that_a_drain_would_evict() {
    let mut world = World::new(&[1]);
    for name in ["ordinary", "agent"] {
        let config = json!({"memory": "1Gi", "sharing": {"strategy": "MPS"}});
        world.submit(name, config, json!({}));
        world.settle();
        world.bind(name);
    }
    world.edit("pod", "agent", |pod| {
        pod["metadata"]["ownerReferences"] = json!([{"apiVersion": "apps/v1", "kind": "DaemonSet",
            "name": "agent", "uid": "agent", "controller": true}]);
    });
    world.pod("daemon", &[], json!({"nodeName": "n0"}));
    world.edit("pod", "daemon", |pod| {
        pod["metadata"]["labels"][MPS_DAEMON_LABEL] = json!("id")
    });

    cordon(&mut world, true);
    assert!(!is_drainable(&mut world));
    world.remove("ordinary");
    assert!(is_drainable(&mut world));
    cordon(&mut world, false);
    world.restart();
    assert!(!is_drainable(&mut world));

    world.edit("node", "n0", |node| {
        let taint = json!({"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"});
        node["spec"]["taints"] = json!([taint]);
    });
    assert!(is_drainable(&mut world));
}

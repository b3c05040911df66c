//! MPS daemons on a node that is being drained.

use aliquot_api::MPS_DAEMON_LABEL;
use serde_json::json;

use super::world::World;
use crate::writes::DRAINABLE_LABEL;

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
fn a_daemon_may_be_evicted_only_while_a_cordoned_node_has_no_clients_that_a_drain_would_evict() {
    let mut world = World::new(&[1]);
    for name in ["ordinary", "agent"] {
        world.submit(
            name,
            json!({"memory": "1Gi", "sharing": {"strategy": "MPS"}}),
            json!({}),
        );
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

//! Nodes whose kubelet or plugin is away.

use serde_json::{Value, json};

use super::preemption::{URGENT, WHOLE, ask, at, evicted, exit, run};
use super::quotas::{quota, submit};
use super::world::World;

const PLUGIN: &str = "aliquot-system/plugin-n0";

fn set_ready(world: &mut World, status: &str) {
    world.edit("pod", PLUGIN, |pod| {
        pod["status"]["conditions"][0]["status"] = json!(status);
    });
}

fn set_node_ready(world: &mut World, status: &str) {
    world.edit("node", "n0", |node| {
        node["status"]["conditions"] = json!([{"type": "Ready", "status": status}]);
    });
}

fn closed(world: &World) -> &Value {
    &world.get("ledger", "n0")["spec"]["closed"]
}

fn reasons(world: &World) -> Vec<&str> {
    world.events.iter().map(|event| &*event.reason).collect()
}

/// Binds a pod to `n0`, which is the only node with room. Something would replace it.
fn bind_replica(world: &mut World, name: &str, memory: &str, spec: Value) {
    ask(world, name, memory, spec);
    assert_eq!(world.node_of(name), Some("n0"));
    world.bind(name);
    set_owner(world, name, "ReplicaSet");
}

fn set_owner(world: &mut World, pod: &str, kind: &str) {
    world.edit("pod", pod, |pod| {
        pod["metadata"]["ownerReferences"] = json!([{"apiVersion": "apps/v1",
            "kind": kind, "name": "web", "uid": "web", "controller": true}]);
    });
}

#[track_caller]
fn assert_closes(cause: &str, close: impl FnOnce(&mut World), open: impl FnOnce(&mut World)) {
    let mut world = World::new(&[1]);
    world.settle();
    close(&mut world);
    ask(&mut world, "pod", WHOLE, json!({}));
    assert_eq!(world.node_of("pod"), None);
    let condition = &world.conditions["pod"];
    assert_eq!(condition.reason, "PluginUnavailable");
    assert!(condition.message.contains(cause), "{condition:?}");

    world.wait(16);
    assert_eq!(closed(&world)["cause"], cause);
    // A new leader neither opens the node nor tells of it again.
    world.restart();
    world.wait(40);
    let writes = world.writes;
    world.wait(60);
    assert_eq!((world.node_of("pod"), world.writes), (None, writes));
    assert_eq!(world.conditions["pod"].reason, "PluginUnavailable");

    open(&mut world);
    world.settle();
    assert_eq!(world.node_of("pod"), Some("n0"));
    assert_eq!(*closed(&world), Value::Null);
    assert_eq!(reasons(&world), ["PluginUnavailable", "Reopened"]);
}

#[test]
fn a_node_is_closed_until_it_has_a_plugin_that_is_ready() {
    assert_closes(
        "its kubelet plugin has no pod",
        |world| world.delete("pod", PLUGIN),
        |world| world.start_plugin("n0"),
    );
    assert_closes(
        "its kubelet plugin is not ready",
        |world| set_ready(world, "False"),
        |world| set_ready(world, "True"),
    );
    let terminate = |pod: &mut Value| {
        pod["metadata"]["deletionTimestamp"] = json!("2026-01-01T00:00:00Z");
    };
    assert_closes(
        "its kubelet plugin is not ready",
        |world| world.edit("pod", PLUGIN, terminate),
        |world| world.start_plugin("n0"),
    );
    assert_closes(
        "its kubelet is not ready",
        |world| set_node_ready(world, "Unknown"),
        |world| set_node_ready(world, "True"),
    );
}

#[test]
fn a_tenants_copy_of_the_plugins_pod_opens_no_node_and_closes_none() {
    let mut world = World::new(&[1]);
    let mut copy = world.get("pod", PLUGIN).clone();
    world.put("pod", "ready", copy.clone());
    copy["status"]["conditions"] = json!([]);
    world.put("pod", "unready", copy);

    world.delete("pod", PLUGIN);
    ask(&mut world, "pod", WHOLE, json!({}));
    assert_eq!(world.node_of("pod"), None);

    world.delete("pod", "ready");
    world.start_plugin("n0");
    world.settle();
    assert_eq!(world.node_of("pod"), Some("n0"));
}

#[test]
fn a_short_restart_costs_no_write() {
    let mut world = World::new(&[1]);
    world.wait(1);
    let writes = world.writes;
    world.delete("pod", PLUGIN);
    world.wait(14);
    world.start_plugin("n0");
    world.wait(60);
    assert_eq!(world.writes, writes);
}

/// `n0` is idle, and `n1` runs a pod of low priority.
fn with_a_victim_on_n1() -> World {
    let mut world = World::new(&[1, 1]);
    set_ready(&mut world, "False");
    ask(&mut world, "low", WHOLE, at(0));
    assert_eq!(world.node_of("low"), Some("n1"));
    world.bind("low");
    world
}

#[test]
fn a_pod_that_fits_the_node_preempts_elsewhere_only_once_the_node_is_given_up() {
    for (seconds, victims) in [(25, ""), (35, "low")] {
        let mut world = with_a_victim_on_n1();
        ask(&mut world, "urgent", WHOLE, at(URGENT));
        world.wait(seconds);
        set_ready(&mut world, "True");
        assert_eq!(evicted(&mut world), victims);
        assert_eq!(world.node_of("urgent"), Some("n0"));
    }
}

#[test]
fn a_pod_waits_for_a_node_that_is_not_ready_unless_another_taint_keeps_it_away() {
    for (taint, seconds, victims) in [
        ("node.kubernetes.io/unreachable", 25, ""),
        ("node.kubernetes.io/unreachable", 35, "low"),
        ("example.com/reserved", 0, "low"),
    ] {
        let mut world = with_a_victim_on_n1();
        set_node_ready(&mut world, "Unknown");
        world.edit("node", "n0", |node| {
            node["spec"]["taints"] = json!([{"key": taint, "effect": "NoSchedule"}]);
        });
        ask(&mut world, "urgent", WHOLE, at(URGENT));
        world.wait(seconds);
        assert_eq!(evicted(&mut world), victims, "{taint}");
    }
}

#[test]
fn a_pod_that_would_not_fit_the_node_does_not_wait_for_it() {
    let mut world = with_a_victim_on_n1();
    let mut spec = at(URGENT);
    spec["nodeSelector"] = json!({"host": "n1"});
    ask(&mut world, "urgent", WHOLE, spec);
    assert_eq!(evicted(&mut world), "low");
}

#[test]
fn a_pod_that_has_preempted_on_the_node_evicts_no_more_until_the_node_is_given_up() {
    for (has_new_leader, seconds, victims) in [(false, 25, "a"), (true, 25, "a"), (true, 35, "a b")]
    {
        let mut world = World::new(&[1, 1]);
        run(&mut world, "a", 0, WHOLE, 0);
        ask(&mut world, "b", WHOLE, at(1));
        world.bind("b");
        ask(&mut world, "urgent", WHOLE, at(URGENT));
        assert_eq!(evicted(&mut world), "a");

        set_ready(&mut world, "False");
        if has_new_leader {
            let reason = world.conditions["urgent"].reason.clone();
            world.edit("pod", "urgent", |pod| {
                pod["status"]["conditions"] =
                    json!([{"type": aliquot_api::CONDITION, "status": "False", "reason": reason}]);
            });
            world.restart();
        }
        world.wait(seconds);
        set_ready(&mut world, "True");
        exit(&mut world, "a");
        world.settle();
        world.acknowledge("n0");
        assert_eq!(evicted(&mut world), victims);
        assert_eq!(world.node_of("urgent"), Some("n0"));
    }
}

#[test]
fn a_pod_that_is_not_bound_yet_goes_elsewhere() {
    let mut world = World::new(&[1, 0]);
    ask(&mut world, "pod", WHOLE, json!({}));
    world.publish_gpus("n1", 1);
    set_ready(&mut world, "False");
    world.wait(14);
    assert_eq!(world.node_of("pod"), Some("n0"));
    world.wait(2);
    assert_eq!(world.node_of("pod"), Some("n1"));
    assert_eq!(world.grants("n0"), []);
}

#[test]
fn a_pod_that_cannot_start_is_evicted_once_its_replacement_would_have_room() {
    let mut world = World::new(&[2, 0]);
    for pod in ["a", "b"] {
        bind_replica(&mut world, pod, WHOLE, json!({}));
    }
    set_ready(&mut world, "False");
    world.wait(60);
    assert_eq!(evicted(&mut world), "");
    assert_eq!(reasons(&world), ["PluginUnavailable"; 3]);

    // The room is for one.
    world.publish_gpus("n1", 1);
    let is_evicted = (0..5).any(|_| {
        world.wait(1);
        !world.evicted.is_empty()
    });
    assert!(is_evicted);
    ask(&mut world, "replacement", WHOLE, json!({}));
    world.wait(60);
    assert_eq!(world.node_of("replacement"), Some("n1"));
    assert_eq!(world.evicted.len(), 1);
}

/// The pods `a`, `b` and `c` are bound to `n0`, and `n1` has room for them all.
fn with_replicas() -> World {
    let mut world = World::new(&[3, 0]);
    for pod in ["a", "b", "c"] {
        bind_replica(&mut world, pod, WHOLE, json!({}));
    }
    world.publish_gpus("n1", 4);
    world
}

#[test]
fn the_next_pod_is_evicted_only_once_the_last_is_replaced_or_a_minute_has_passed() {
    let mut world = with_replicas();
    set_ready(&mut world, "False");
    world.wait(45);
    ask(&mut world, "stranger", WHOLE, json!({}));
    world.wait(10);
    assert_eq!(world.evicted.len(), 1);

    world.submit("replacement", json!({}), json!({}));
    set_owner(&mut world, "replacement", "ReplicaSet");
    world.wait(55);
    assert_eq!(world.evicted.len(), 2);
    world.wait(10);
    assert_eq!(world.evicted.len(), 3);
}

#[test]
fn a_pod_that_a_disruption_budget_keeps_holds_up_no_other() {
    let mut world = with_replicas();
    world.protected.extend(["a".into(), "b".into()]);
    set_ready(&mut world, "False");
    world.wait(45);
    assert_eq!(evicted(&mut world), "c");
}

#[test]
fn a_pod_that_could_not_end_is_evicted_only_if_its_controller_would_not_wait_for_that() {
    for (kind, node_is_ready, victims) in [
        ("ReplicaSet", "Unknown", "pod"),
        ("StatefulSet", "Unknown", ""),
        ("Job", "Unknown", ""),
        ("Job", "True", "pod"),
    ] {
        let mut world = World::new(&[1, 0]);
        bind_replica(&mut world, "pod", WHOLE, json!({}));
        set_owner(&mut world, "pod", kind);
        world.publish_gpus("n1", 1);
        set_ready(&mut world, "False");
        set_node_ready(&mut world, node_is_ready);
        world.wait(60);
        assert_eq!(evicted(&mut world), victims, "{kind}");
    }
}

#[test]
fn a_pod_is_moved_under_a_full_quota_if_its_end_would_make_room_there() {
    let most = |gpus: &str| json!({"hard": {"requests.aliquot.dev/gpu": gpus}});
    for (gpus, node_is_ready, victims) in [
        ("1", "True", "pod"),
        ("0", "True", ""),
        ("1", "Unknown", ""),
    ] {
        let mut world = World::new(&[1, 0]);
        submit(&mut world, "pod", "aliquot.dev/gpu", json!({}), json!({}));
        world.settle();
        world.bind("pod");
        set_owner(&mut world, "pod", "ReplicaSet");
        quota(&mut world, "ns/gpus", most(gpus));
        world.publish_gpus("n1", 1);
        set_ready(&mut world, "False");
        set_node_ready(&mut world, node_is_ready);
        world.wait(60);
        assert_eq!(evicted(&mut world), victims, "{gpus}, {node_is_ready}");
    }
}

#[test]
fn no_pod_is_evicted_that_has_started_or_could_not_be_replaced_elsewhere() {
    let mut world = World::new(&[1, 0]);
    for pod in [
        "stuck", "running", "pulling", "prepared", "bare", "sharing", "named",
    ] {
        bind_replica(&mut world, pod, "1Gi", json!({}));
    }
    let pinned = json!({"nodeSelector": {"host": "n0"}});
    bind_replica(&mut world, "pinned", "1Gi", pinned);
    world.edit("pod", "running", |pod| {
        pod["status"]["phase"] = json!("Running");
    });
    world.edit("pod", "pulling", |pod| {
        pod["status"]["conditions"] =
            json!([{"type": "PodReadyToStartContainers", "status": "True"}]);
    });
    world.edit("pod", "bare", |pod| {
        pod["metadata"]["ownerReferences"] = json!([]);
    });
    world.edit("pod", "named", |pod| {
        pod["metadata"]["annotations"]["aliquot.dev/grant"] = json!("after its binding");
    });
    world.edit("claim", "sharing", |claim| {
        let pods = claim["status"]["reservedFor"].as_array_mut().unwrap();
        pods.push(json!({"resource": "pods", "name": "other", "uid": "other"}));
    });
    world.edit("ledger", "n0", |ledger| {
        let mut grants = ledger["spec"]["grants"].as_object().unwrap().iter();
        let prepared = grants.find(|(_, grant)| grant["claim"]["name"] == "prepared");
        ledger["status"]["prepared"] = json!([prepared.unwrap().0]);
    });
    world.publish_gpus("n1", 1);

    set_ready(&mut world, "False");
    world.wait(27);
    assert_eq!(evicted(&mut world), "");
    world.wait(60);
    assert_eq!(evicted(&mut world), "stuck");
}

#[test]
fn a_pod_whose_budget_would_not_pay_for_a_replacement_stays() {
    for (gpus, victims) in [(1, ""), (2, "pod")] {
        let mut world = World::new(&[1, 0]);
        let budget = json!({"spec": {"limits": {"gpus": gpus}}});
        world.put("budget", "total", budget);
        bind_replica(&mut world, "pod", WHOLE, json!({}));
        world.publish_gpus("n1", 1);
        set_ready(&mut world, "False");
        world.wait(60);
        assert_eq!(evicted(&mut world), victims);
    }
}

#[test]
fn the_kubelet_is_woken_for_the_pods_that_waited_for_its_plugin() {
    let mut world = World::new(&[2]);
    for pod in ["waiting", "running"] {
        bind_replica(&mut world, pod, WHOLE, json!({}));
    }
    world.edit("pod", "running", |pod| {
        pod["status"]["phase"] = json!("Running");
    });
    let is_woken =
        |world: &World, pod| world.get("pod", pod)["metadata"]["annotations"].is_object();
    set_ready(&mut world, "False");
    world.wait(5);
    assert!(!is_woken(&world, "waiting"));

    set_ready(&mut world, "True");
    world.settle();
    assert!(is_woken(&world, "waiting") && !is_woken(&world, "running"));
}

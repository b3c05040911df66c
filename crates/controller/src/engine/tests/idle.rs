//! When an idle pod gives way, and what becomes of its replacement.

use serde_json::{Value, json};

use super::preemption::{URGENT, WHOLE, ask, at, evicted, exit, protect};
use super::world::World;
use crate::model::REPLACES_IDLE;

fn config(memory: &str) -> Value {
    json!({"memory": (memory != WHOLE).then_some(memory), "idleTimeout": "10s"})
}

fn start(world: &mut World, pod: &str) {
    world.settle();
    world.bind(pod);
    world.start(pod);
}

/// Runs `pods`, whose names are parted by spaces. Each has a timeout.
fn run(world: &mut World, pods: &str, memory: &str, priority: i32) {
    for pod in pods.split(' ') {
        world.submit(pod, config(memory), at(priority));
        start(world, pod);
    }
}

fn rest(world: &mut World, claims: &str) {
    claims.split(' ').for_each(|it| world.set_idle(it, true));
}

/// One GPU, which the idle pod `idle` has to itself.
fn with_an_idle_pod() -> World {
    let mut world = World::new(&[1]);
    run(&mut world, "idle", WHOLE, URGENT);
    rest(&mut world, "idle");
    world.settle();
    world
}

fn reasons(world: &World) -> Vec<String> {
    let events = world.evictions.iter().map(|it| it.event().reason);
    events.collect()
}

#[test]
fn an_idle_pod_stays_until_a_pod_waits_for_its_room_whatever_that_pods_priority_or_policy() {
    let mut never = at(-5);
    never["preemptionPolicy"] = json!("Never");
    for spec in [at(-5), at(URGENT), at(URGENT + 1), never] {
        let mut world = with_an_idle_pod();
        world.submit("too-large", json!({"memory": "100Gi"}), at(0));
        assert_eq!(evicted(&mut world), "");
        ask(&mut world, "next", WHOLE, spec);
        assert_eq!(evicted(&mut world), "idle");
        assert_eq!(reasons(&world), ["IdleReclaimed"]);

        // The node stops reporting a grant before it has released it.
        world.set_idle("idle", false);
        world.restart();
        world.wait(1);
        assert_eq!(world.conditions["next"].reason, "Preempting");
        exit(&mut world, "idle");
        assert_eq!(world.node_of("next"), Some("n0"));
    }
}

#[test]
fn a_waiting_pod_is_woken_once_enough_pods_are_idle_and_evicts_no_more_than_it_needs() {
    let mut world = World::new(&[1]);
    run(&mut world, "a b c d", "25%", 0);
    ask(&mut world, "next", "50%", at(0));
    rest(&mut world, "b");
    assert_eq!(evicted(&mut world), "");
    rest(&mut world, "c d");
    assert!(!evicted(&mut world).contains('a'));
    assert_eq!(world.evicted.len(), 2);
}

#[test]
fn idle_pods_go_before_any_that_works() {
    let mut world = World::new(&[1, 1]);
    run(&mut world, "low", WHOLE, 0);
    run(&mut world, "a b", "50%", URGENT);
    rest(&mut world, "a b");
    ask(&mut world, "next", WHOLE, at(1));
    assert_eq!(evicted(&mut world), "a b");

    for idle in ["a", "b", "c", "d"] {
        let mut world = World::new(&[1]);
        run(&mut world, "a b c d", "25%", 0);
        rest(&mut world, idle);
        ask(&mut world, "next", "50%", at(1));
        assert!(evicted(&mut world).contains(idle));
        let mut reasons = reasons(&world);
        reasons.sort();
        assert_eq!(reasons, ["IdleReclaimed", "Preempted"]);
    }
}

#[test]
fn a_pod_that_may_not_preempt_evicts_nobody_who_works_beside_an_idle_pod() {
    let mut world = World::new(&[1]);
    run(&mut world, "idle busy", "50%", 0);
    rest(&mut world, "idle");
    let mut never = at(URGENT);
    never["preemptionPolicy"] = json!("Never");
    ask(&mut world, "next", WHOLE, never);
    assert_eq!(evicted(&mut world), "");
}

#[test]
fn a_pod_is_idle_only_if_it_has_started_and_all_its_claims_are_idle_and_have_timeouts() {
    for (second, idle, has_started, victims) in [
        (config(WHOLE), "x y", true, "both"),
        (config(WHOLE), "x y", false, ""),
        (config(WHOLE), "x", true, ""),
        (json!({}), "x y", true, ""),
    ] {
        let mut world = World::new(&[2]);
        world.claim("x", json!({}), config(WHOLE));
        world.claim("y", json!({}), second);
        world.pod("both", &["x", "y"], at(0));
        world.settle();
        world.bind_blindly("both", "n0");
        if has_started {
            world.start("both");
        }
        rest(&mut world, idle);
        ask(&mut world, "next", WHOLE, at(0));
        assert_eq!(evicted(&mut world), victims, "{idle}, {has_started}");
    }
}

#[test]
fn a_disruption_budget_or_a_plugin_that_is_away_keeps_an_idle_pod() {
    let mut world = with_an_idle_pod();
    protect(&mut world, "kept", "idle", 0);
    ask(&mut world, "next", WHOLE, at(0));
    assert_eq!(evicted(&mut world), "");
    assert!(
        world.conditions["next"]
            .message
            .contains("DisruptionBudget")
    );

    world.delete("pod", "aliquot-system/plugin-n0");
    world.delete("pdb", "kept");
    world.wait(60);
    assert_eq!(evicted(&mut world), "");
    world.start_plugin("n0");
    assert_eq!(evicted(&mut world), "idle");
}

#[test]
fn a_pod_that_works_again_before_its_eviction_is_sent_stays_and_so_do_the_other_victims() {
    for has_failed in [false, true] {
        let mut world = World::new(&[1]);
        run(&mut world, "a b", "50%", 0);
        rest(&mut world, "a b");
        world.submit("next", config(WHOLE), at(0));
        world.decide();
        world.fails_next_eviction = has_failed;
        while world.fails_next_eviction {
            assert!(world.step());
        }
        world.set_idle("a", false);
        assert_eq!(evicted(&mut world), "");
        assert_eq!(world.conditions["next"].reason, "NoRoom");

        rest(&mut world, "a");
        assert_eq!(evicted(&mut world), "a b");
    }
}

#[test]
fn a_pod_at_work_is_not_evicted_beside_an_idle_one_that_works_again() {
    let mut world = World::new(&[1]);
    run(&mut world, "idle", "50%", URGENT);
    run(&mut world, "low", "50%", 0);
    rest(&mut world, "idle");
    world.submit("next", config(WHOLE), at(1));
    world.decide();
    world.set_idle("idle", false);
    assert_eq!(evicted(&mut world), "");
}

#[test]
fn a_pod_that_works_again_after_its_eviction_was_refused_is_not_asked_again() {
    let mut world = with_an_idle_pod();
    world.protected.insert("idle".into());
    ask(&mut world, "next", WHOLE, at(0));
    world.set_idle("idle", false);
    world.protected.clear();
    world.wait(60);
    assert_eq!(evicted(&mut world), "");
}

#[test]
fn an_eviction_is_not_sent_once_nobody_waits_for_it() {
    let mut world = with_an_idle_pod();
    world.submit("next", config(WHOLE), at(0));
    world.decide();
    world.remove("next");
    assert_eq!(evicted(&mut world), "");
}

/// `web-1`, of a high priority, has been evicted for `batch-1`, which runs. `web-2` replaces it.
fn after_a_reclaim() -> World {
    let mut world = World::new(&[1]);
    world.submit_owned("web-1", "web", config(WHOLE), at(URGENT));
    start(&mut world, "web-1");
    rest(&mut world, "web-1");
    world.submit_owned("batch-1", "batch", config(WHOLE), at(0));
    assert_eq!(evicted(&mut world), "web-1");
    world.submit_owned("web-2", "web", config(WHOLE), at(URGENT));
    exit(&mut world, "web-1");
    assert_eq!(world.node_of("batch-1"), Some("n0"));
    start(&mut world, "batch-1");
    world
}

#[test]
fn a_replacement_takes_the_room_back_neither_by_priority_nor_when_it_is_idle_but_once_it_is_free() {
    let mut world = after_a_reclaim();
    world.restart();
    assert_eq!(evicted(&mut world), "web-1");
    rest(&mut world, "batch-1");
    assert_eq!(evicted(&mut world), "web-1");
    assert!(world.conditions["web-2"].message.contains(REPLACES_IDLE));
    exit(&mut world, "batch-1");
    assert_eq!(world.node_of("web-2"), Some("n0"));

    // Once it runs, it keeps its room by its own priority.
    start(&mut world, "web-2");
    ask(&mut world, "middling", WHOLE, at(URGENT - 1));
    assert_eq!(evicted(&mut world), "web-1");
}

#[test]
fn the_owner_of_a_replacement_gets_room_by_deleting_it_or_its_annotation() {
    let mut world = after_a_reclaim();
    world.remove("web-2");
    world.submit_owned("web-3", "web", config(WHOLE), at(URGENT));
    assert_eq!(evicted(&mut world), "batch-1 web-1");

    let mut world = after_a_reclaim();
    world.edit("pod", "web-2", |pod| {
        pod["metadata"]["annotations"] = json!({})
    });
    assert_eq!(evicted(&mut world), "batch-1 web-1");
}

#[test]
fn a_victim_that_stays_has_no_replacement() {
    let mut world = World::new(&[1]);
    world.submit_owned("web-1", "web", config(WHOLE), at(0));
    start(&mut world, "web-1");
    rest(&mut world, "web-1");
    world.protected.insert("web-1".into());
    ask(&mut world, "next", WHOLE, at(0));
    world.submit_owned("web-2", "web", config(WHOLE), at(0));
    world.settle();
    assert!(world.get("pod", "web-2")["metadata"]["annotations"].is_null());
}

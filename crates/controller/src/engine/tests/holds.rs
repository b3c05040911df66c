//! What becomes of the room that is made for a pod, until the pod has it.

use serde_json::{Value, json};

use super::budgets::tree;
use super::nominations::nominated;
use super::preemption::{
    URGENT, WHOLE, ask, at, evicted, exit, four_quarters, protect, run, run_plain, with_cpu,
};
use super::world::World;

fn two_whole_gpus() -> World {
    let mut world = World::new(&[2]);
    run(&mut world, "a", 0, WHOLE, 0);
    run(&mut world, "b", 1, WHOLE, 1);
    world
}

#[test]
fn neither_replacements_nor_equals_take_the_room_as_it_comes_free() {
    let mut world = four_quarters();
    ask(&mut world, "urgent", WHOLE, at(URGENT));
    ask(&mut world, "replacement", "25%", at(0));
    ask(&mut world, "equal", "25%", at(URGENT));
    for victim in ["a", "b", "c", "d"] {
        assert_eq!(world.node_of("urgent"), None);
        exit(&mut world, victim);
        world.wait(1);
    }
    assert_eq!(world.node_of("urgent"), Some("n0"));
    assert_eq!(evicted(&mut world), "a b c d");
}

#[test]
fn freed_cpu_is_held_too() {
    let mut world = World::new(&[2]);
    run_plain(&mut world, "a", "2", 0);
    run_plain(&mut world, "b", "2", 0);
    let spec = with_cpu(at(URGENT), "urgent", "4");
    ask(&mut world, "urgent", WHOLE, spec);
    assert_eq!(nominated(&world, "urgent"), "n0");
    ask(&mut world, "low", WHOLE, with_cpu(at(0), "low", "1"));
    exit(&mut world, "a");
    assert_eq!(world.node_of("low"), None);
    exit(&mut world, "b");
    assert_eq!(world.node_of("urgent"), Some("n0"));
}

#[test]
fn a_new_leader_evicts_nobody_more() {
    let mut world = two_whole_gpus();
    ask(&mut world, "urgent", WHOLE, at(URGENT));
    world.restart();
    world.wait(50);
    world.remove("a");
    world.restart();
    assert_eq!(evicted(&mut world), "a");
    world.acknowledge("n0");
    world.settle();
    assert_eq!(world.node_of("urgent"), Some("n0"));
}

#[test]
fn a_gpu_that_its_node_is_letting_go_of_is_waited_for() {
    let mut world = World::new(&[1, 1]);
    run(&mut world, "a", 0, WHOLE, 0);
    ask(&mut world, "b", WHOLE, at(0));
    world.bind("b");
    world.remove("a");
    world.settle();
    ask(&mut world, "urgent", WHOLE, at(URGENT));
    assert_eq!(evicted(&mut world), "");
    assert_eq!(nominated(&world, "urgent"), "n0");
}

#[test]
fn two_preemptors_do_not_count_on_the_same_room() {
    let mut world = two_whole_gpus();
    for pod in ["first", "second"] {
        world.submit(pod, json!({}), at(URGENT));
    }
    assert_eq!(evicted(&mut world), "a b");
    exit(&mut world, "b");
    assert_eq!(world.node_of("second"), Some("n0"));
    exit(&mut world, "a");
    assert_eq!(world.node_of("first"), Some("n0"));
}

#[test]
fn preemptors_share_a_victim_that_makes_room_for_all() {
    let mut world = two_whole_gpus();
    let pods = ["p", "q", "r", "s"];
    for pod in pods {
        world.submit(pod, json!({"memory": "25%"}), at(URGENT));
    }
    assert_eq!(evicted(&mut world), "a");
    exit(&mut world, "a");
    assert_eq!(pods.map(|pod| world.node_of(pod)), [Some("n0"); 4]);
    assert_eq!(evicted(&mut world), "a");
}

#[test]
fn pods_that_share_a_claim_make_room_for_it_once() {
    let mut world = two_whole_gpus();
    world.submit("first", json!({}), at(URGENT));
    world.pod("second", &["first"], at(URGENT));
    assert_eq!(evicted(&mut world), "a");
    exit(&mut world, "a");
    assert_eq!(world.node_of("first"), Some("n0"));
}

#[test]
fn a_more_urgent_pod_takes_the_room_over() {
    let mut world = four_quarters();
    ask(&mut world, "urgent", WHOLE, at(URGENT));
    ask(&mut world, "more", WHOLE, at(2 * URGENT));
    assert_eq!(world.conditions["urgent"].reason, "NoRoom");
    assert_eq!(nominated(&world, "urgent"), &Value::Null);
    exit(&mut world, "a b c d");
    assert_eq!(world.node_of("more"), Some("n0"));
}

#[test]
fn two_preemptors_do_not_count_on_the_same_budget() {
    let mut world = tree(&[2], json!({"gpus": 1}));
    run(&mut world, "x", 0, WHOLE, 0);
    run(&mut world, "y", 1, WHOLE, 1);
    for pod in ["a/first", "b/second"] {
        world.submit(pod, json!({}), at(URGENT));
    }
    assert_eq!(evicted(&mut world), "x");

    let mut world = two_whole_gpus();
    protect(&mut world, "one", "a b", 1);
    for pod in ["first", "second"] {
        world.submit(pod, json!({}), at(URGENT));
    }
    world.decide();
    world.edit("pdb", "one", |budget| {
        budget["status"]["disruptionsAllowed"] = json!(0);
    });
    assert_eq!(evicted(&mut world), "a");
}

#[test]
fn the_room_is_given_up_with_the_pod() {
    let mut world = four_quarters();
    let spec = with_cpu(at(URGENT), "urgent", "4");
    ask(&mut world, "urgent", WHOLE, spec);
    ask(&mut world, "low", "25%", with_cpu(at(0), "low", "1"));
    exit(&mut world, "a");
    world.remove("urgent");
    world.settle();
    assert_eq!(world.node_of("low"), Some("n0"));
}

#[test]
fn a_pod_that_the_scheduler_then_refuses_evicts_on_no_other_node() {
    let mut world = World::new(&[1, 1]);
    run(&mut world, "a", 0, WHOLE, 0);
    ask(&mut world, "b", WHOLE, at(1));
    world.bind("b");
    ask(&mut world, "urgent", WHOLE, at(URGENT));
    exit(&mut world, "a");
    world.edit("claim", "urgent", |claim| claim["status"] = json!({}));
    ask(&mut world, "equal", WHOLE, at(URGENT));
    world.wait(10);
    assert_eq!(world.node_of("equal"), Some("n0"));
    assert_eq!(evicted(&mut world), "a");
}

#[test]
fn an_eviction_that_times_out_is_repeated_and_takes_no_other_victim() {
    let mut world = two_whole_gpus();
    world.fails_next_eviction = true;
    ask(&mut world, "urgent", WHOLE, at(URGENT));
    assert_eq!(evicted(&mut world), "a");
}

#[test]
fn a_new_leader_keeps_the_room_of_a_pod_under_a_budget_while_it_fences() {
    let mut world = tree(&[1], json!({"gpus": 1}));
    run(&mut world, "victim", 0, WHOLE, 0);
    ask(&mut world, "a/urgent", WHOLE, at(URGENT));
    world.remove("victim");
    world.step();
    world.acknowledge("n0");
    world.step();
    assert_eq!(world.grants("n0"), []);

    world.submit("replacement", json!({}), at(0));
    world.restart();
    assert_eq!(evicted(&mut world), "victim");
    assert_eq!(
        (world.node_of("a/urgent"), world.node_of("replacement")),
        (Some("n0"), None)
    );
}

#[test]
fn a_failed_write_does_not_keep_a_pod_from_preempting_later() {
    let mut world = World::new(&[1]);
    world.submit("urgent", json!({}), at(URGENT));
    world.time_out().unwrap();
    run(&mut world, "a", 0, WHOLE, 0);
    world.wait(2);
    assert_eq!(evicted(&mut world), "a");
}

#[test]
fn a_failed_write_does_not_give_away_the_room_that_was_made() {
    let mut world = World::new(&[1]);
    run(&mut world, "a", 0, WHOLE, 0);
    ask(&mut world, "urgent", WHOLE, at(URGENT));
    ask(&mut world, "replacement", WHOLE, at(0));
    world.remove("a");
    world.settle();
    world.acknowledge("n0");
    world.step();
    world.time_out().unwrap();
    world.settle();
    assert_eq!(world.node_of("urgent"), Some("n0"));
}

#[test]
fn a_pod_that_the_scheduler_has_refused_may_preempt_again_in_time() {
    let mut world = World::new(&[1]);
    run(&mut world, "a", 0, WHOLE, 0);
    ask(&mut world, "urgent", WHOLE, at(URGENT));
    exit(&mut world, "a");
    world.edit("claim", "urgent", |claim| claim["status"] = json!({}));
    run(&mut world, "b", 0, WHOLE, 0);
    world.wait(290);
    assert_eq!(evicted(&mut world), "a");
    world.wait(10);
    assert_eq!(evicted(&mut world), "a b");
}

#[test]
fn a_pod_preempts_elsewhere_if_the_only_room_is_behind_an_unwritable_ledger() {
    let mut world = World::new(&[1, 1]);
    run(&mut world, "a", 0, WHOLE, 0);
    world.refused_ledgers.insert("n1".into());
    ask(&mut world, "urgent", WHOLE, at(URGENT));
    assert_eq!(evicted(&mut world), "");
    world.wait(20);
    assert_eq!(evicted(&mut world), "a");
}

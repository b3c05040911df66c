//! How long a preemptor waits for room that is on its way, and what it does then.

use serde_json::json;

use super::nominations::nominated;
use super::preemption::{URGENT, WHOLE, ask, at, evicted, exit, run};
use super::world::World;

/// Pods `a`, `b` and so on, with these grace periods. Each has a whole GPU, and outranks the last.
fn running(gpus: &[u32], graces: &[i64]) -> World {
    let mut world = World::new(gpus);
    for ((pod, priority), grace) in ["a", "b", "c", "d", "e"].into_iter().zip(0..).zip(graces) {
        let spec = json!({"priority": priority, "terminationGracePeriodSeconds": grace});
        ask(&mut world, pod, WHOLE, spec);
        world.bind(pod);
    }
    world
}

/// Waits under a new leader every 10 s.
fn wait_through_failovers(world: &mut World, seconds: u64) {
    for _ in 0..seconds / 10 {
        world.restart();
        world.wait(10);
    }
}

const WAITS: [fn(&mut World, u64); 2] = [World::wait, wait_through_failovers];

#[test]
fn a_victim_is_waited_for_until_its_own_grace_period_is_well_over() {
    for wait in WAITS {
        for (gpus, grace) in [(&[3][..], 10), (&[1, 1, 1][..], 120)] {
            let mut world = running(gpus, &[grace, 30, 30]);
            ask(&mut world, "urgent", WHOLE, at(URGENT));
            wait(&mut world, grace.unsigned_abs() + 20);
            assert_eq!(evicted(&mut world), "a");
            wait(&mut world, 10);
            assert_eq!(evicted(&mut world), "a b");

            let node = world.node_of("b").unwrap().to_owned();
            exit(&mut world, "b");
            world.acknowledge(&node);
            assert_eq!(evicted(&mut world), "a b");
            assert_eq!(world.node_of("urgent"), Some(&*node));
        }
    }
}

#[test]
fn a_pod_that_is_stuck_already_is_not_waited_for_and_its_node_comes_last() {
    let mut world = World::new(&[2, 1]);
    run(&mut world, "stuck", 0, WHOLE, 0);
    run(&mut world, "neighbour", 1, WHOLE, 0);
    ask(&mut world, "elsewhere", WHOLE, at(1));
    world.bind("elsewhere");
    world.terminate("stuck");
    world.wait(60);
    ask(&mut world, "urgent", WHOLE, at(URGENT));
    assert_eq!(evicted(&mut world), "elsewhere");
}

#[test]
fn a_pod_that_is_deleted_by_force_leaves_its_deadline_to_its_grant() {
    for wait in WAITS {
        let mut world = running(&[1, 1], &[120, 30]);
        ask(&mut world, "urgent", WHOLE, at(URGENT));
        world.delete("pod", "a");
        assert_eq!(evicted(&mut world), "a");
        world.delete("claim", "a");
        world.settle();
        wait(&mut world, 140);
        assert_eq!(evicted(&mut world), "a");
        wait(&mut world, 10);
        assert_eq!(evicted(&mut world), "a b");
    }
}

#[test]
fn a_claim_whose_pod_has_gone_is_waited_for_but_not_for_ever() {
    for is_seen in [true, false] {
        let mut world = running(&[1, 1], &[30, 30]);
        world.delete("pod", "a");
        if !is_seen {
            world.restart();
        }
        ask(&mut world, "urgent", WHOLE, at(URGENT));
        world.wait(55);
        assert_eq!(evicted(&mut world), "");
        world.wait(5);
        assert_eq!(evicted(&mut world), "b");
    }
}

#[test]
fn a_huge_grace_period_is_waited_for_only_while_no_other_victim_is_quicker() {
    const YEAR: i64 = 365 * 24 * 3600;
    for (graces, victims) in [([YEAR, YEAR, 30], "a c"), ([YEAR, YEAR, YEAR], "a")] {
        let mut world = running(&[3], &graces);
        ask(&mut world, "urgent", WHOLE, at(URGENT));
        world.wait(320);
        assert_eq!(evicted(&mut world), "a");
        wait_through_failovers(&mut world, 20);
        assert_eq!(evicted(&mut world), victims);
        assert_eq!(world.conditions["urgent"].reason, "Preempting");
    }
}

#[test]
fn the_only_victim_is_waited_for_through_all_of_a_long_grace_period() {
    let mut world = running(&[1], &[600]);
    ask(&mut world, "urgent", WHOLE, at(URGENT));
    world.wait(590);
    assert_eq!(world.conditions["urgent"].reason, "Preempting");
    assert_eq!(nominated(&world, "urgent"), "n0");
}

#[test]
fn evictions_that_are_refused_do_not_count_as_rounds() {
    let mut world = running(&[4], &[30; 4]);
    world.protected.extend(["a", "b", "c"].map(String::from));
    ask(&mut world, "urgent", WHOLE, at(URGENT));
    world.wait(2);
    assert_eq!(evicted(&mut world), "d");
}

#[test]
fn a_long_grace_period_that_runs_out_ends_the_wait_too() {
    let mut world = running(&[2], &[400, 400]);
    ask(&mut world, "urgent", WHOLE, at(URGENT));
    world.wait(425);
    assert_eq!(evicted(&mut world), "a");
    world.wait(5);
    assert_eq!(evicted(&mut world), "a b");
}

#[test]
fn where_no_victim_ends_the_rounds_come_ever_more_slowly() {
    let mut world = running(&[5], &[1; 5]);
    ask(&mut world, "urgent", WHOLE, at(URGENT));
    world.wait(350);
    assert_eq!(evicted(&mut world), "a b c");
    assert!((world.conditions["urgent"].message).contains("evicts nobody for a while"));
    world.wait(600);
    assert_eq!(evicted(&mut world), "a b c d");
}

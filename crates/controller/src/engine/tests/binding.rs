//! Pods between their allocation and their binding, and those that are bound to the wrong node.

use serde_json::{Value, json};

use super::world::World;

const HOUR: u64 = 3600;

fn whole() -> Value {
    json!({})
}

fn submit_with_volume(world: &mut World, pod: &str) {
    world.put("pvc", "data", json!({"spec": {}}));
    let volume = json!({"name": "data", "persistentVolumeClaim": {"claimName": "data"}});
    world.submit(pod, whole(), json!({"volumes": [volume]}));
}

pub(super) fn give_owner(world: &mut World, pod: &str) {
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web",
        "uid": "web", "controller": true});
    world.edit("pod", pod, |pod| {
        pod["metadata"]["ownerReferences"] = json!([owner]);
    });
}

fn fill(world: &mut World, node: &str) {
    world.submit(node, whole(), json!({"nodeName": node}));
    world.settle();
    assert_eq!(world.node_of(node), Some(node));
}

fn empty(world: &mut World, node: &str) {
    world.remove(node);
    world.settle();
    world.acknowledge(node);
}

/// Pod `a` is bound to `n0` after the scheduler has cleared its claim, which is now on `n1`.
fn bound_away(spec: Value, is_full: bool) -> World {
    let mut world = World::new(&[1, 1]);
    world.submit("a", whole(), spec);
    give_owner(&mut world, "a");
    world.settle();
    let binding = world.begin_binding("a");
    assert_eq!(binding.node, "n0");
    world.edit("claim", "a", |claim| claim["status"] = json!({}));
    world.wait(1);
    if is_full {
        fill(&mut world, "n0");
    }
    world.finish_binding(binding);
    world
}

#[test]
fn a_pod_keeps_its_gpu_for_as_long_as_its_volume_is_being_made() {
    let mut world = World::new(&[1]);
    submit_with_volume(&mut world, "a");
    world.try_too_early("a");
    world.settle();
    let binding = world.begin_binding("a");
    world.submit("second", whole(), json!({}));
    world.wait(HOUR);
    world.restart();
    world.wait(HOUR);
    world.finish_binding(binding);
    world.settle();
    assert_eq!(world.conditions.get("a"), None);
    assert_eq!(world.node_of("second"), None);
}

#[test]
fn an_earlier_refusal_does_not_count_while_the_volume_is_made_or_just_after() {
    let mut world = World::new(&[1]);
    submit_with_volume(&mut world, "a");
    world.find_unschedulable("a");
    world.settle();
    let _binding = world.begin_binding("a");
    world.wait(600);
    world.edit("pvc", "data", |c| c["spec"]["volumeName"] = json!("disk"));
    world.wait(30);
    assert_eq!(world.conditions.get("a"), None);
    world.wait(16);
    assert_eq!(world.conditions["a"].reason, "NodeRejected");
}

#[test]
fn a_binding_that_is_slow_for_no_visible_reason_gets_longer_than_the_scheduler_would_wait() {
    let mut world = World::new(&[1]);
    world.submit("a", whole(), json!({}));
    world.try_too_early("a");
    world.submit("second", whole(), json!({}));
    world.wait(25 * 60);
    assert_eq!(world.conditions.get("a"), None);
    world.wait(6 * 60);
    assert_eq!(world.node_of("second"), Some("n0"));
}

#[test]
fn a_refusal_from_before_there_was_room_is_not_taken_at_its_word() {
    let mut world = World::new(&[1]);
    fill(&mut world, "n0");
    world.submit("a", whole(), json!({}));
    world.find_unschedulable("a");
    world.wait(10);
    empty(&mut world, "n0");
    world.wait(40);
    assert_eq!(world.conditions["a"].reason, "Allocated");
    world.wait(6);
    assert_eq!(world.conditions["a"].reason, "NodeRejected");
}

#[test]
fn a_refused_pod_does_not_take_a_shared_claim_from_one_that_is_being_bound() {
    let mut world = World::new(&[1]);
    world.submit("shared", whole(), json!({}));
    world.settle();
    world.pod("second", &["shared"], json!({}));
    world.find_unschedulable("second");
    world.wait(60);
    assert_eq!(world.conditions.get("shared"), None);
}

#[test]
fn nor_from_one_that_the_claim_is_not_yet_reserved_for() {
    let mut world = World::new(&[1]);
    world.pod("first", &["a"], json!({}));
    submit_with_volume(&mut world, "a");
    world.settle();
    assert_eq!(
        world.get("claim", "a")["status"]["reservedFor"][0]["name"],
        "first"
    );
    let _binding = world.begin_binding("a");
    world.find_unschedulable("first");
    world.wait(60);
    world.edit("claim", "a", |claim| {
        claim["status"]["reservedFor"] = Value::Null
    });
    world.wait(60);
    assert_eq!(world.conditions.get("first"), None);

    world.delete("pod", "first");
    world.delete("pod", "a");
    world.settle();
    assert_eq!(world.grants("n0"), []);
}

#[test]
fn a_scheduler_that_is_binding_its_first_pod_is_not_taken_for_absent() {
    let mut world = World::new(&[2]);
    submit_with_volume(&mut world, "a");
    world.edit("pod", "a", |pod| {
        pod["spec"]["schedulerName"] = json!("slow")
    });
    world.submit("b", whole(), json!({"schedulerName": "permitting"}));
    world.settle();
    let _binding = world.begin_binding("a");
    world.edit("pod", "b", |pod| {
        pod["status"]["nominatedNodeName"] = json!("n0")
    });
    world.wait(300);
    world.edit("pvc", "data", |c| c["spec"]["volumeName"] = json!("disk"));
    world.wait(30);
    assert!(world.conditions.is_empty(), "{:?}", world.conditions);
}

#[test]
fn a_pod_that_turns_out_to_need_no_claim_is_forgotten() {
    let mut world = World::new(&[1]);
    world.submit("a", whole(), json!({"schedulerName": "other"}));
    world.settle();
    world.edit("pod", "a", |pod| {
        pod["status"]["resourceClaimStatuses"] = json!([{"name": "a"}])
    });
    world.wait(60);
    assert_eq!(world.conditions.get("a"), None);
}

#[test]
fn a_failed_binding_frees_the_gpu_and_the_pod_returns_only_to_its_volumes_node() {
    let mut world = World::new(&[1, 1]);
    submit_with_volume(&mut world, "a");
    world.settle();
    let binding = world.begin_binding("a");
    let node = binding.node.clone();
    world.submit(&node, whole(), json!({"nodeSelector": {"host": node}}));
    world.fail_binding(binding);
    world.wait(10);
    assert_eq!(world.node_of(&node), Some(&*node));
    assert_eq!(world.node_of("a"), None);
    empty(&mut world, &node);
    world.settle();
    assert_eq!(world.node_of("a"), Some(&*node));
}

#[test]
fn a_named_claim_is_freed_if_its_pod_goes_after_a_failed_binding() {
    let mut world = World::new(&[1]);
    world.submit("a", whole(), json!({}));
    world.settle();
    let binding = world.begin_binding("a");
    world.fail_binding(binding);
    world.delete("pod", "a");
    world.settle();
    assert_eq!(world.grants("n0"), []);
}

#[test]
fn a_pod_that_is_bound_away_from_its_gpu_gets_one_on_its_node() {
    let mut world = bound_away(json!({}), false);
    assert_eq!(world.node_of("a"), Some("n1"));
    world.settle();
    world.acknowledge("n1");
    world.wait(10);
    assert_eq!(world.node_of("a"), Some("n0"));
    assert_eq!((world.grants("n1"), world.evicted.len()), (vec![], 0));
}

#[test]
fn it_is_evicted_if_only_another_node_has_room_even_by_a_new_leader() {
    let mut world = bound_away(json!({}), true);
    world.settle();
    assert_eq!(world.conditions["a"].reason, "WrongNode");
    world.restart();
    world.acknowledge("n1");
    world.wait(10);
    assert_eq!(world.evicted, ["a"]);
}

#[test]
fn an_eviction_that_got_no_answer_is_not_repeated_once_the_pod_has_gpus() {
    let mut world = bound_away(json!({}), true);
    world.settle();
    world.acknowledge("n1");
    world.fails_next_eviction = true;
    world.wait(7);
    assert!(!world.fails_next_eviction, "it was asked for");
    empty(&mut world, "n0");
    world.wait(20);
    assert_eq!((world.node_of("a"), world.evicted.len()), (Some("n0"), 0));
}

/// Binds a pod that has a controller to `n0`, without GPUs.
fn displace(world: &mut World, pod: &str, spec: Value) {
    world.submit(pod, whole(), spec);
    give_owner(world, pod);
    world.bind_blindly(pod, "n0");
}

#[test]
fn one_that_a_disruption_budget_keeps_leaves_the_room_elsewhere_to_another() {
    let mut world = World::new(&[1, 1]);
    fill(&mut world, "n0");
    displace(&mut world, "a", json!({}));
    displace(&mut world, "b", json!({}));
    world.protected.insert("a".into());
    world.wait(10);
    assert_eq!(world.evicted, ["b"]);
}

#[test]
fn nobody_is_preempted_for_room_that_needs_such_a_pod_to_go() {
    let mut world = World::new(&[1, 1]);
    fill(&mut world, "n0");
    let needing_most_cpu = |pod: &str, mut spec: Value| {
        let resources = json!({"requests": {"cpu": "3"}, "claims": [{"name": pod}]});
        spec["containers"] = json!([{"name": "main", "resources": resources}]);
        spec
    };
    let kept = json!({"priority": 9, "preemptionPolicy": "Never"});
    displace(&mut world, "a", needing_most_cpu("a", kept));
    world.protected.insert("a".into());
    let urgent = json!({"priority": 5, "nodeSelector": {"host": "n0"}});
    world.submit("urgent", whole(), needing_most_cpu("urgent", urgent));
    // Any change makes the pod look for victims again at the next tick.
    for tick in 0..60 {
        world.put("namespace", &format!("other-{tick}"), json!({}));
        world.tick();
    }
    assert_eq!(world.evicted, [""; 0]);
}

#[test]
fn it_is_not_evicted_once_it_has_preempted_on_its_node() {
    let mut world = bound_away(json!({"priority": 9}), true);
    world.edit("pod", "n0", |pod| {
        pod["spec"]["terminationGracePeriodSeconds"] = json!(30)
    });
    world.settle();
    world.acknowledge("n1");
    world.wait(20);
    assert_eq!(world.evicted, ["n0"]);
}

#[test]
fn replacements_that_are_bound_to_the_same_node_are_evicted_ever_more_slowly() {
    let mut world = bound_away(json!({}), true);
    for _ in 0..120 {
        world.wait(1);
        world.acknowledge("n1");
        if !world.has("pod", "a") {
            world.delete("claim", "a");
            world.submit("a", whole(), json!({}));
            give_owner(&mut world, "a");
            world.bind_blindly("a", "n0");
        }
    }
    // After 5, 10, 20 and 40 s.
    assert_eq!(world.evicted.len(), 4);
}

#[test]
fn it_stays_while_its_replacement_could_go_to_no_other_node() {
    let mut world = bound_away(json!({"nodeSelector": {"host": "n0"}}), true);
    world.wait(60);
    assert_eq!(world.evicted, [""; 0]);
    empty(&mut world, "n0");
    world.settle();
    assert_eq!(world.node_of("a"), Some("n0"));
}

#[test]
fn a_pod_that_was_created_on_a_full_node_is_not_evicted() {
    let mut world = World::new(&[1, 1]);
    fill(&mut world, "n0");
    world.submit("a", whole(), json!({"nodeName": "n0"}));
    give_owner(&mut world, "a");
    world.edit("pod", "a", |pod| {
        pod["status"] = json!({"phase": "Pending", "startTime": "2026-01-01T00:00:00Z"});
    });
    world.wait(60);
    assert_eq!(world.conditions["a"].reason, "NoRoom");
    assert_eq!(world.evicted, [""; 0]);
}

#[test]
fn pods_whose_schedulers_nobody_runs_all_give_way_within_a_minute() {
    let mut world = World::new(&[1]);
    for name in ["typo", "gone", "absent"] {
        world.submit(name, whole(), json!({"schedulerName": name}));
    }
    world.submit("sound", whole(), json!({}));
    world.wait(59);
    assert_eq!(world.node_of("sound"), Some("n0"));
    assert_eq!(world.conditions["typo"].reason, "NoScheduler");
    assert!(world.conditions["gone"].message.contains("named gone"));
}

#[test]
fn such_a_pod_gets_gpus_again_when_its_scheduler_answers_and_now_and_then() {
    let mut world = World::new(&[1]);
    world.submit("a", whole(), json!({"schedulerName": "late"}));
    world.wait(590);
    assert_eq!(world.node_of("a"), None);
    world.wait(20);
    assert_eq!(world.node_of("a"), Some("n0"));
    world.wait(60);
    assert_eq!(world.node_of("a"), None);
    world.try_too_early("a");
    world.wait(300);
    assert_eq!(world.node_of("a"), Some("n0"));
}

#[test]
fn a_scheduler_that_is_busy_with_other_pods_is_not_taken_for_absent() {
    let mut world = World::new(&[2]);
    for name in ["a", "b"] {
        world.submit(name, whole(), json!({"schedulerName": "busy"}));
    }
    world.wait(30);
    world.bind("b");
    world.wait(300);
    assert_eq!(world.conditions.get("a"), None);
}

#[test]
fn a_pod_preempts_only_once_its_scheduler_has_answered() {
    let mut world = World::new(&[1]);
    fill(&mut world, "n0");
    let spec = json!({"schedulerName": "late", "priority": 9});
    world.submit("a", whole(), spec);
    world.wait(30);
    assert_eq!(world.evicted, [""; 0]);
    world.try_too_early("a");
    world.wait(1);
    assert_eq!(world.evicted, ["n0"]);
}

#[test]
fn a_ledger_write_that_loses_a_race_does_not_count_against_the_node() {
    let mut world = World::new(&[1]);
    world.settle();
    world.edit_unseen("ledger", "n0", |ledger| {
        ledger["spec"]["grants"] = json!({});
        ledger["metadata"]["generation"] = json!(9);
    });
    world.submit("a", whole(), json!({}));
    world.settle();
    assert_eq!(world.node_of("a"), Some("n0"));
}

#[test]
fn one_that_a_policy_refuses_does() {
    let mut world = World::new(&[1]);
    world.settle();
    world.refused_ledgers.insert("n0".into());
    world.submit("a", whole(), json!({}));
    world.settle();
    assert!(world.conditions["a"].message.contains("denied request"));
}

//! One tenant's costly claims, among others'.

use serde_json::{Value, json};

use super::world::World;

const UUID: &str = "device.attributes['gpu.aliquot.dev'].uuid";

fn selecting(expressions: impl IntoIterator<Item = String>) -> Value {
    let selector = |text| json!({"cel": {"expression": text}});
    json!({"selectors": Value::from_iter(expressions.into_iter().map(selector))})
}

/// Spends 18,000 steps on each GPU, and matches none. No two are the same selector.
fn submit_costly(world: &mut World, nth: usize) {
    let name = format!("costly-{nth}");
    let expression = format!("{UUID}.size() + lists.range(18000).size() == {nth}");
    world.claim(&name, selecting([expression]), json!({}));
    world.pod(&name, &[&name], json!({}));
}

#[test]
fn a_namespace_full_of_costly_claims_waits_for_itself_and_holds_up_no_other() {
    let mut world = World::new(&[64]);
    (0..8).for_each(|nth| submit_costly(&mut world, nth));
    world.submit("late", json!({"memory": "1Gi"}), json!({}));
    world.put("namespace", "other", json!({}));
    world.claim("other/web", json!({}), json!({"memory": "1Gi"}));
    world.pod("other/web", &["web"], json!({}));
    world.settle();
    let refused = |world: &World| {
        let told = world.conditions.keys();
        told.filter(|pod| pod.starts_with("costly")).count()
    };
    assert!(world.node_of("other/web").is_some());
    assert_eq!((refused(&world), world.node_of("late")), (4, None));

    world.wait(3);
    assert_eq!((refused(&world), world.node_of("late")), (8, Some("n0")));
}

#[test]
fn a_paced_namespace_is_served_by_priority() {
    let mut world = World::new(&[64]);
    (0..8).for_each(|nth| submit_costly(&mut world, nth));
    for (name, priority) in [("early", -1), ("urgent", 9)] {
        world.claim(name, json!({"count": 32}), json!({}));
        world.claim(&format!("{name}-too"), json!({}), json!({}));
        let spec = json!({"priority": priority, "preemptionPolicy": "Never"});
        world.pod(name, &[name, &format!("{name}-too")], spec);
        world.settle();
    }
    world.wait(3);
    assert_eq!(world.node_of("urgent"), Some("n0"));
    assert_eq!(world.node_of("early"), None);
}

#[test]
fn a_pod_keeps_its_hold_while_its_namespace_is_paced() {
    let mut world = World::new(&[64, 2]);
    let on_n1 = |priority| json!({"nodeSelector": {"host": "n1"}, "priority": priority});
    world.put("namespace", "other", json!({}));
    world.submit("other/first", json!({}), on_n1(0));
    world.settle();
    world.claim("large", json!({"count": 2}), json!({}));
    world.pod("large", &["large"], on_n1(9));
    world.settle();
    (0..8).for_each(|nth| submit_costly(&mut world, nth));
    world.settle();

    world.edit("pod", "large", |pod| {
        pod["metadata"]["labels"]["a"] = json!("b")
    });
    world.submit("other/second", json!({}), on_n1(0));
    world.settle();
    assert_eq!(world.node_of("other/second"), None);
}

#[test]
fn a_selector_that_was_cut_short_gets_to_the_last_node_in_the_end() {
    let mut world = World::new(&[64, 64, 64, 64, 64, 64, 1]);
    let expression = format!("{UUID}.size() + lists.range(18000).size() > 0");
    world.claim("pod", selecting([expression]), json!({}));
    world.pod("pod", &["pod"], json!({"nodeSelector": {"host": "n6"}}));
    world.settle();
    assert_eq!(world.node_of("pod"), None);
    world.wait(5);
    assert_eq!(world.node_of("pod"), Some("n6"));
}

#[test]
fn a_pod_with_too_much_cel_is_refused_before_any_is_compiled() {
    let mut world = World::new(&[1]);
    let long = (0..7).map(|nth| format!("not CEL {nth:10000}"));
    world.claim("pod", selecting(long), json!({}));
    world.pod("pod", &["pod"], json!({}));
    world.settle();
    assert!(world.conditions["pod"].message.contains("more than 64 KiB"));
}

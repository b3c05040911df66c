//! What classes allow, and what is posted for tenants.

use aliquot_api::{API_VERSION, DRIVER};
use serde_json::{Value, json};

use super::budgets::{limit, tree};
use super::world::World;

/// The class `small`, of 10Gi shares.
fn put_class(world: &mut World, annotations: Value) {
    let parameters = json!({"apiVersion": API_VERSION, "kind": "GpuConfig", "memory": "10Gi"});
    let spec = json!({
        "selectors": [{"cel": {"expression": format!("device.driver == '{DRIVER}'")}}],
        "config": [{"opaque": {"driver": DRIVER, "parameters": parameters}}],
    });
    let class = json!({"metadata": {"annotations": annotations}, "spec": spec});
    world.put("class", "small", class);
}

fn claim(world: &mut World, name: &str, count: u32) {
    let request = json!({"deviceClassName": "small", "count": count});
    world.claim(name, request, json!({}));
}

/// Returns the reason that the pod waits, if it does.
fn order<'a>(world: &'a mut World, pod: &str, claims: &[&str]) -> Option<&'a str> {
    world.pod(pod, claims, json!({}));
    world.settle();
    Some(&world.conditions.get(pod)?.reason)
}

fn entitle(world: &mut World, namespace: &str) {
    world.edit("namespace", namespace, |namespace| {
        namespace["metadata"]["labels"]["entitlement.aliquot.dev/gold"] = json!("true");
    });
    world.settle();
}

#[test]
fn a_namespace_is_entitled_only_if_its_ancestors_are_too() {
    let mut world = tree(&[1], json!({"gpus": 1}));
    put_class(&mut world, json!({"aliquot.dev/entitlement": "gold"}));
    entitle(&mut world, "a");
    for name in ["a/c", "b/c"] {
        claim(&mut world, name, 1);
        assert_eq!(order(&mut world, name, &["c"]), Some("NotEntitled"));
    }
    entitle(&mut world, "org");
    assert!(world.node_of("a/c").is_some() && world.node_of("b/c").is_none());
}

#[test]
fn an_alternative_that_is_not_allowed_is_passed_over() {
    let mut world = World::new(&[1]);
    put_class(&mut world, json!({"aliquot.dev/entitlement": "gold"}));
    let alternatives = json!([
        {"name": "first", "deviceClassName": "small"},
        {"name": "second", "deviceClassName": DRIVER},
    ]);
    let requests = json!([{"name": "gpu", "firstAvailable": alternatives}]);
    let claim = json!({"spec": {"devices": {"requests": requests}}});
    world.put("claim", "c", claim);
    assert_eq!(order(&mut world, "p", &["c"]), None);
    assert_eq!(world.grants("n0")[0].requests[0].name, "gpu/second");
}

#[test]
fn the_maximum_per_pod_covers_all_its_claims_even_one_that_is_allocated() {
    let mut world = World::new(&[8]);
    put_class(&mut world, json!({"aliquot.dev/max-per-pod": "2"}));
    for (name, count) in [("two", 2), ("one", 1), ("three", 3)] {
        claim(&mut world, name, count);
    }
    let over = Some("OverClassMaximum");
    assert_eq!(order(&mut world, "large", &["three"]), over);
    assert_eq!(order(&mut world, "split", &["two", "one"]), over);
    assert_eq!(order(&mut world, "modest", &["two"]), None);
    assert_eq!(order(&mut world, "joining", &["two", "one"]), over);
    assert!(world.conditions["joining"].message.ends_with("asks for 3"));
}

#[test]
fn a_maximum_that_cannot_be_read_closes_its_class_alone() {
    let mut world = World::new(&[1]);
    put_class(&mut world, json!({"aliquot.dev/max-per-pod": "two"}));
    claim(&mut world, "c", 1);
    assert_eq!(order(&mut world, "p", &["c"]), Some("InvalidClaim"));
    world.wait(2);
    let classes = world.get("catalog", "default")["spec"]["classes"].clone();
    assert_eq!(
        (&classes[0]["name"], &classes[1]),
        (&json!(DRIVER), &Value::Null)
    );
}

#[test]
fn a_class_budget_counts_each_gpu_of_a_claim() {
    let mut world = tree(&[4], json!({"classes": {"small": 2}}));
    put_class(&mut world, json!({}));
    claim(&mut world, "a/c", 3);
    assert_eq!(order(&mut world, "a/p", &["c"]), Some("OverBudget"));
}

#[test]
fn a_budget_that_names_a_missing_class_says_so_and_gives_nothing_until_it_exists() {
    let mut world = tree(&[1], json!({"classes": {"small": 2}}));
    world.submit("a/p", json!({}), json!({}));
    let problem = |world: &mut World| {
        world.wait(2);
        world.get("budget", "org/total")["status"]["problem"].clone()
    };
    let missing =
        r#"GpuBudget org/total limits "small", but Aliquot has no DeviceClass of that name"#;
    assert_eq!(problem(&mut world), missing);
    assert_eq!(world.conditions["a/p"].reason, "InvalidBudget");

    put_class(&mut world, json!({}));
    assert_eq!(problem(&mut world), Value::Null);
    assert_eq!(world.node_of("a/p"), Some("n0"));
    world.delete("class", "small");
    assert_eq!(problem(&mut world), missing);
}

#[test]
fn no_way_of_asking_gets_more_than_a_classs_size_for_each_unit() {
    let mut world = tree(&[4], json!({"classes": {"small": 2}}));
    put_class(&mut world, json!({}));
    let capacity = json!({"requests": {"memory": "20Gi"}});
    for (mut request, config, reason, field) in [
        (
            json!({}),
            json!({"compute": 100}),
            "InvalidClaim",
            "compute:",
        ),
        (
            json!({"capacity": capacity}),
            json!({}),
            "InvalidClaim",
            "capacity.requests.memory:",
        ),
        (
            json!({"allocationMode": "All"}),
            json!({}),
            "OverBudget",
            "classes.small",
        ),
    ] {
        request["deviceClassName"] = json!("small");
        world.claim("a/c", request.clone(), config);
        for is_alternative in [false, true] {
            if is_alternative {
                request["name"] = json!("only");
                world.edit("claim", "a/c", |claim| {
                    claim["spec"]["devices"]["requests"] =
                        json!([{"name": "gpu", "firstAvailable": [request]}]);
                });
            }
            assert_eq!(order(&mut world, "a/p", &["c"]), Some(reason));
            let message = &world.conditions["a/p"].message;
            assert!(message.contains(field), "{message}");
        }
    }
}

#[test]
fn the_catalog_counts_what_is_free_on_nodes_that_take_pods() {
    let mut world = World::new(&[2, 1, 4]);
    put_class(&mut world, json!({"aliquot.dev/display-name": "Small"}));
    world.edit("node", "n2", |node| {
        node["spec"]["unschedulable"] = json!(true)
    });
    let spec = json!({"nodeSelector": {"host": "n0"}});
    world.submit("p", json!({"memory": "15Gi"}), spec);
    world.wait(2);
    let small = &world.get("catalog", "default")["spec"]["classes"][1];
    assert_eq!(small["displayName"], "Small");
    assert_eq!([&small["free"], &small["maxFreePerNode"]], [22, 14]);
    assert_eq!(
        small["units"][0]["cost"],
        json!({"memory": "10Gi", "gpus": 0.125})
    );
}

#[test]
fn room_under_an_mps_daemon_is_posted_for_its_namespace_alone() {
    let mut world = World::new(&[2]);
    put_class(&mut world, json!({}));
    world.edit("class", "small", |class| {
        class["spec"]["config"][0]["opaque"]["parameters"]["sharing"] = json!({"strategy": "MPS"});
    });
    world.wait(3);
    let free = |world: &World| {
        let classes = &world.get("catalog", "default")["spec"]["classes"];
        classes[1]["free"].as_u64().unwrap()
    };
    let all = free(&world);
    claim(&mut world, "c", 1);
    assert_eq!(order(&mut world, "p", &["c"]), None);
    world.wait(3);
    assert_eq!(free(&world), all / 2);
    let own = &world.get("allowance", "ns/default")["spec"]["ownRoom"];
    assert_eq!(
        *own,
        json!({"small": {"free": all / 2 - 1, "maxFreePerNode": all - 1}})
    );

    let before = world.published;
    world.restart();
    world.wait(3);
    assert_eq!(world.published, before);
    world.edit("node", "n0", |node| {
        node["spec"]["unschedulable"] = json!(true)
    });
    world.wait(3);
    assert!(!world.has("allowance", "ns/default"));
}

#[test]
fn an_allowance_is_the_least_over_all_ancestors_and_goes_with_the_last_budget() {
    let mut world = tree(&[1], json!({"memory": "40Gi", "compute": 100}));
    limit(&mut world, "a/own", json!({"compute": 30}));
    world.submit("b/p", json!({"memory": "15Gi", "compute": 20}), json!({}));
    world.wait(2);
    for (allowance, compute) in [("a/default", 30), ("b/default", 80)] {
        let remaining = &world.get("allowance", allowance)["spec"]["remaining"];
        assert_eq!(*remaining, json!({"memory": "25Gi", "compute": compute}));
    }
    let limits = &world.get("allowance", "a/default")["spec"]["limits"];
    assert_eq!(*limits, json!({"memory": "40Gi", "compute": 30}));
    world.delete("budget", "org/total");
    world.wait(2);
    assert!(world.has("allowance", "a/default"));
    assert!(!world.has("allowance", "b/default") && !world.has("allowance", "ns/default"));
}

#[test]
fn a_burst_costs_one_write_of_each_status_and_rest_costs_none() {
    let mut world = tree(&[8], json!({"gpus": 8}));
    world.wait(3);
    let before = world.published;
    for n in 0..30 {
        world.submit(&format!("a/{n}"), json!({"memory": "20Gi"}), json!({}));
        world.settle();
    }
    world.wait(5);
    // The catalog, the budget, and the allowances of three namespaces.
    assert_eq!(world.published - before, 5);
    world.restart();
    world.wait(5);
    assert_eq!(world.published - before, 5);

    world.delete("catalog", "default");
    world.wait(2);
    assert!(world.has("catalog", "default"));
}

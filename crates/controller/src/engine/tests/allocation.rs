//! From a claim to its grant and back, whatever happens on the way.

use serde_json::{Value, json};

use super::world::World;

fn whole() -> Value {
    json!({})
}

fn any() -> Value {
    json!({})
}

fn mps_share() -> Value {
    json!({"memory": "1Gi", "sharing": {"strategy": "MPS"}})
}

#[test]
fn a_burst_of_claims_does_not_overbook_and_shares_its_ledger_writes() {
    let mut world = World::new(&[1]);
    world.writes = 0;
    for name in ["a", "b", "c", "d", "e"] {
        world.submit(name, json!({"memory": "25%"}), any());
    }
    world.settle();
    assert_eq!(world.grants("n0").len(), 4);
    assert_eq!(world.conditions["e"].reason, "NoRoom");
    assert_eq!(
        world.writes,
        1 + 4 + 1,
        "the ledger, four claims and one condition"
    );
}

#[test]
fn a_gpu_is_free_only_once_its_node_has_let_go() {
    let mut world = World::new(&[1]);
    world.submit("a", whole(), any());
    world.submit("b", whole(), any());
    world.settle();
    world.bind("a");
    world.remove("a");
    world.wait(60);
    assert!(world.grants("n0")[0].releasing);
    assert_eq!(world.node_of("b"), None);

    world.acknowledge("n0");
    world.settle();
    assert_eq!(world.node_of("b"), Some("n0"));
    assert!(world.conditions["b"].allocated);
}

#[test]
fn a_claim_does_not_return_to_a_node_that_still_holds_it() {
    let mut world = World::new(&[2]);
    world.submit("a", whole(), any());
    world.settle();
    world.bind("a");
    world.delete("pod", "a");
    world.edit("claim", "a", |claim| claim["status"] = json!({}));
    world.pod("next", &["a"], any());
    world.wait(10);
    let message = &world.conditions["next"].message;
    assert!(message.contains("still letting go"), "{message}");

    world.acknowledge("n0");
    world.settle();
    assert_eq!(world.node_of("a"), Some("n0"));
}

#[test]
fn the_gpu_of_a_pod_that_was_never_bound_is_free_at_once() {
    let mut world = World::new(&[1]);
    world.submit("a", whole(), any());
    world.settle();
    world.remove("a");
    world.settle();
    assert!(world.grants("n0").is_empty());
}

#[test]
fn a_grant_that_another_leader_wrote_unseen_is_not_overbooked() {
    let mut other = World::new(&[1]);
    other.submit("theirs", whole(), any());
    other.settle();

    let mut world = World::new(&[1]);
    world.edit_unseen("ledger", "n0", |ledger| {
        ledger["spec"] = other.get("ledger", "n0")["spec"].clone()
    });
    world.submit("ours", whole(), any());
    world.settle();
    assert_eq!(world.grants("n0").len(), 1);
    assert_eq!(world.node_of("ours"), None);
}

#[test]
fn a_deleted_ledger_gets_its_grants_back_before_a_waiting_pod_gets_its_gpus() {
    let mut world = World::new(&[1]);
    world.submit("a", whole(), any());
    world.submit("b", whole(), any());
    world.settle();
    let grants = world.grants("n0");
    world.delete("ledger", "n0");
    world.settle();
    world.publish_gpus("n0", 1);
    world.settle();
    assert_eq!(world.grants("n0"), grants);
    assert_eq!(world.node_of("b"), None);
}

#[test]
fn a_claim_that_the_scheduler_clears_tries_every_other_node_first() {
    let mut world = World::new(&[1, 1, 1]);
    world.submit("a", whole(), any());
    let mut tried = Vec::new();
    for _ in 0..3 {
        world.wait(30);
        tried.push(world.node_of("a").unwrap().to_owned());
        world.edit("claim", "a", |claim| claim["status"] = json!({}));
    }
    tried.sort();
    assert_eq!(tried, ["n0", "n1", "n2"]);
}

#[test]
fn a_pod_that_the_scheduler_cannot_bind_gives_its_gpu_back() {
    let mut world = World::new(&[1, 1]);
    world.submit("a", whole(), any());
    world.find_unschedulable("a");
    world.wait(6);
    assert_eq!(world.conditions["a"].reason, "NodeRejected");
    assert!(world.grants("n0").is_empty() && world.grants("n1").is_empty());
    world.wait(2);
    assert!(world.node_of("a").is_some());
}

#[test]
fn a_pod_keeps_its_gpu_while_the_scheduler_works_through_pods_that_are_ahead_of_it() {
    let mut world = World::new(&[8]);
    let ahead = ["b", "c", "d", "e"];
    for pod in ahead {
        world.pod(pod, &[pod], any());
    }
    world.submit("a", whole(), any());
    world.find_unschedulable("a");
    for pod in ahead {
        world.claim(pod, json!({}), whole());
        world.wait(3);
        world.bind(pod);
    }
    assert_eq!(world.conditions.get("a"), None);
    world.wait(6);
    assert_eq!(world.conditions["a"].reason, "NodeRejected");
}

#[test]
fn a_pod_whose_containers_name_no_claim_is_warned() {
    let mut world = World::new(&[2]);
    world.submit("sound", whole(), any());
    world.submit("forgot", whole(), json!({"containers": [{"name": "main"}]}));
    world.settle();
    let messages = Vec::from_iter(world.events.iter().map(|event| &event.message));
    assert!(matches!(messages[..], [one] if one.ends_with("claims: [{name: forgot}]")));
}

#[test]
fn a_config_for_a_misspelt_driver_is_refused_rather_than_given_a_whole_gpu() {
    let mut world = World::new(&[1]);
    world.submit("a", json!({"memory": "1Gi"}), any());
    world.edit("claim", "a", |claim| {
        claim["spec"]["devices"]["config"][0]["opaque"]["driver"] = json!("aliquot.dev");
    });
    world.settle();
    assert_eq!(world.node_of("a"), None);
    let message = &world.conditions["a"].message;
    assert!(message.contains("is for gpu.aliquot.dev"), "{message}");
}

#[test]
fn a_second_claim_follows_the_one_that_is_allocated() {
    let mut world = World::new(&[2, 2]);
    world.submit("shared", whole(), json!({"nodeSelector": {"host": "n1"}}));
    world.settle();
    world.claim("own", json!({}), json!({"placement": {"node": "Spread"}}));
    world.pod("second", &["shared", "own"], any());
    world.settle();
    assert_eq!(world.node_of("own"), Some("n1"));
}

#[test]
fn another_drivers_claim_is_left_alone_and_its_node_respected() {
    let mut world = World::new(&[1, 1]);
    world.claim("nic", json!({"deviceClassName": "nic"}), whole());
    let on_n1 = json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": "host", "operator": "In", "values": ["n1"]}]}]});
    world.edit("claim", "nic", |claim| {
        claim["status"] = json!({"allocation": {"nodeSelector": on_n1}})
    });
    world.claim("idle", json!({"deviceClassName": "nic"}), whole());
    world.claim("gpu", json!({}), whole());
    let before = [
        world.get("claim", "nic").clone(),
        world.get("claim", "idle").clone(),
    ];
    world.pod("p", &["nic", "idle", "gpu"], any());
    world.settle();
    assert_eq!(world.node_of("gpu"), Some("n1"));
    let after = ["nic", "idle"].map(|claim| world.get("claim", claim).clone());
    assert_eq!(after, before);
}

#[test]
fn a_selector_and_a_capacity_request_are_honoured() {
    let mut world = World::new(&[1, 1]);
    let selector =
        json!({"cel": {"expression": "device.attributes['gpu.aliquot.dev'].productName == 'n1'"}});
    let request = json!({"selectors": [selector], "capacity": {"requests": {"memory": "4Gi"}}});
    world.claim("a", request, whole());
    world.pod("a", &["a"], any());
    world.settle();
    let request = &world.grants("n1")[0].requests[0];
    assert_eq!(
        request.gpus.values().next().unwrap().memory.to_string(),
        "4Gi"
    );
}

#[test]
fn admin_access_is_not_given_a_gpu_below_its_capacity_request() {
    let mut world = World::new(&[1]);
    world.entitle_to_admin_access("ns");
    for (name, memory) in [("enough", "81Gi"), ("more", "82Gi")] {
        let request = json!({"adminAccess": true, "capacity": {"requests": {"memory": memory}}});
        world.claim(name, request, whole());
        world.pod(name, &[name], any());
    }
    world.settle();
    assert_eq!(world.node_of("enough"), Some("n0"));
    assert_eq!(world.node_of("more"), None);
}

#[test]
fn an_alternative_gets_its_own_config_over_its_requests() {
    let mut world = World::new(&[1]);
    world.submit("a", json!({"memory": "1Gi", "compute": 10}), any());
    world.edit("claim", "a", |claim| {
        let devices = &mut claim["spec"]["devices"];
        let sub = |name, count| json!({"name": name, "deviceClassName": "gpu.aliquot.dev", "count": count});
        devices["requests"] = json!([{"name": "gpu", "firstAvailable": [sub("two", 2), sub("one", 1)]}]);
        let mut own = devices["config"][0].clone();
        own["requests"] = json!(["gpu/one"]);
        own["opaque"]["parameters"]["memory"] = json!("2Gi");
        devices["config"].as_array_mut().unwrap().insert(0, own);
    });
    world.settle();
    let request = &world.grants("n0")[0].requests[0];
    assert_eq!(request.name, "gpu/one");
    assert_eq!(
        request.gpus.values().next().unwrap().memory.to_string(),
        "2Gi"
    );
}

#[test]
fn the_clusters_policy_applies_unless_a_claim_has_its_own() {
    let mut world = World::new(&[1, 1]);
    let config = json!({"spec": {"placement": {"node": "Spread"}}});
    world.put("config", "default", config);
    world.submit("a", json!({"memory": "1Gi"}), any());
    world.settle();
    let config = json!({"memory": "1Gi", "placement": {"node": "Binpack"}});
    world.submit("b", config, any());
    world.submit("c", json!({"memory": "1Gi"}), any());
    world.settle();
    assert_eq!(world.node_of("a"), world.node_of("b"));
    assert_ne!(world.node_of("a"), world.node_of("c"));
}

#[test]
fn a_configs_selectors_and_alternatives_mean_what_a_requests_do() {
    let mut world = World::new(&[2, 2]);
    let selectors = |test: &str| json!([{"cel": {"expression": format!("device.attributes['gpu.aliquot.dev'].{test}")}}]);
    let config = json!({
        "selectors": selectors("productName == 'n1'"),
        "firstAvailable": [{"memory": "50Gi", "selectors": selectors("index == 1")}, {"memory": "45Gi"}],
    });
    let booked = ["a", "b", "c"].map(|name| {
        world.submit(name, config.clone(), any());
        world.settle();
        let mut grants = world.grants("n1").into_iter();
        let grant = grants.find(|it| it.claim.name == name);
        grant.map(|grant| {
            let request = &grant.requests[0];
            let (gpu, booking) = request.gpus.first_key_value().unwrap();
            format!("{}: {} of {gpu}", request.name, booking.memory)
        })
    });
    assert_eq!(
        booked.each_ref().map(Option::as_deref),
        [
            Some("gpu: 50Gi of GPU-n1-1"),
            Some("gpu: 45Gi of GPU-n1-0"),
            None
        ]
    );
    assert_eq!(world.conditions["c"].reason, "NoRoom");
}

#[test]
fn what_cannot_be_served_is_refused_with_the_reason() {
    let refusal = |set_up: &dyn Fn(&mut World)| {
        let mut world = World::new(&[2]);
        set_up(&mut world);
        world.settle();
        assert!(world.grants("n0").is_empty());
        assert_eq!(world.conditions["a"].reason, "InvalidClaim");
        world.conditions["a"].message.clone()
    };
    let of_claim = |request: Value, config: Value| {
        refusal(&|world| {
            world.claim("a", request.clone(), config.clone());
            world.pod("a", &["a"], any());
        })
    };
    let two_claims = refusal(&|world| {
        world.claim("a", json!({}), mps_share());
        world.claim("b", json!({}), whole());
        world.pod("a", &["a", "b"], any());
    });
    let two_users = refusal(&|world| {
        let container = |user: u32| json!({"name": format!("c{user}"), "securityContext": {"runAsUser": user}, "resources": {"claims": [{"name": "a"}]}});
        let spec = json!({"containers": [container(1), container(2)]});
        world.submit("a", mps_share(), spec);
    });
    let two_drivers = refusal(&|world| {
        world.submit("a", whole(), any());
        let nic = json!({"name": "nic", "exactly": {"deviceClassName": "nic"}});
        world.edit("claim", "a", |claim| {
            let requests = &mut claim["spec"]["devices"]["requests"];
            requests.as_array_mut().unwrap().push(nic)
        });
    });
    let two_lists = refusal(&|world| {
        world.submit("a", json!({"firstAvailable": [{}]}), any());
        let only = json!({"name": "only", "deviceClassName": "gpu.aliquot.dev"});
        world.edit("claim", "a", |claim| {
            claim["spec"]["devices"]["requests"] =
                json!([{"name": "gpu", "firstAvailable": [only]}]);
        });
    });
    let long = json!([{"cel": {"expression": " ".repeat(65 << 10)}}]);

    for (message, part) in [
        (two_lists, "a firstAvailable of its own"),
        (
            of_claim(json!({}), json!({"firstAvailable": [{"selectors": long}]})),
            "more than 64 KiB",
        ),
        (
            of_claim(json!({}), json!({"memory": "4GB"})),
            r#"claim a: memory: "4GB""#,
        ),
        (
            of_claim(json!({"count": i64::MAX}), whole()),
            "more than 32 GPUs",
        ),
        (
            of_claim(json!({"capacity": {"requests": {"cores": "4"}}}), whole()),
            "names cores",
        ),
        (
            of_claim(
                json!({"capacity": {"requests": {"memory": "2Gi"}}}),
                mps_share(),
            ),
            "different amounts",
        ),
        (two_claims, "only one MPS daemon"),
        (two_users, "container c2 runs as user 2"),
        (two_drivers, "DeviceClass nic is not one of Aliquot's"),
    ] {
        assert!(message.contains(part), "{message}");
    }
}

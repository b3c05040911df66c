//! DeviceTaintRules, and the tolerations that get past them.

use aliquot_api::DRIVER;
use serde_json::{Value, json};

use super::preemption::{URGENT, WHOLE, ask, at, evicted, exit, run};
use super::world::World;

fn taint(world: &mut World, selector: Value, effect: &str) {
    let taint = json!({"key": "repair", "value": "fan", "effect": effect});
    let spec = json!({"deviceSelector": selector, "taint": taint});
    world.put("taint", "rule", json!({"spec": spec}));
    world.settle();
}

fn results<'a>(world: &'a World, claim: &str) -> &'a Value {
    &world.get("claim", claim)["status"]["allocation"]["devices"]["results"]
}

/// The GPUs that get a pod each, when more pods than that ask.
fn usable(world: &mut World) -> String {
    let pods = ["a", "b", "c", "d", "e"];
    pods.iter().for_each(|pod| ask(world, pod, WHOLE, at(0)));
    let mut gpus = Vec::from_iter(pods.iter().filter_map(|pod| {
        let device = results(world, pod)[0]["device"].as_str()?;
        Some(format!("{}/{device}", world.node_of(pod)?))
    }));
    gpus.sort();
    gpus.join(" ")
}

#[test]
fn a_rule_closes_the_gpus_that_match_all_of_its_selector_if_its_effect_is_known() {
    let all = "n0/gpu-0 n0/gpu-1 n1/gpu-0 n1/gpu-1";
    let cel = |test: &str| json!({"selectors": [{"cel": {"expression": test}}]});
    let of_n0 = cel("device.attributes['gpu.aliquot.dev'].productName == 'n0'");
    for (selector, effect, left) in [
        (json!({}), "NoSchedule", ""),
        (json!({"driver": DRIVER}), "NoExecute", ""),
        (json!({}), "None", all),
        (json!({}), "PreferNoSchedule", all),
        (Value::Null, "NoSchedule", all),
        (json!({"driver": "gpu.nvidia.com"}), "NoSchedule", all),
        (json!({"pool": "n1"}), "NoSchedule", "n0/gpu-0 n0/gpu-1"),
        (
            json!({"device": "gpu-0"}),
            "NoSchedule",
            "n0/gpu-1 n1/gpu-1",
        ),
        (
            json!({"pool": "n0", "device": "gpu-1"}),
            "NoSchedule",
            "n0/gpu-0 n1/gpu-0 n1/gpu-1",
        ),
        // Only Kubernetes 1.34 has these.
        (json!({"deviceClassName": DRIVER}), "NoSchedule", ""),
        (json!({"deviceClassName": "nic"}), "NoSchedule", all),
        (of_n0, "NoSchedule", "n1/gpu-0 n1/gpu-1"),
        (
            cel("device.attributes['nic.example.com'].fast"),
            "NoSchedule",
            all,
        ),
    ] {
        let mut world = World::new(&[2, 2]);
        taint(&mut world, selector.clone(), effect);
        assert_eq!(usable(&mut world), left, "{selector} {effect}");
    }
}

#[test]
fn every_kind_of_request_is_told_the_taint_and_is_served_when_the_rule_lets_go() {
    let requests = [
        (json!({}), json!({})),
        (json!({}), json!({"memory": "1Gi"})),
        (json!({}), json!({"mig": {}})),
        (json!({"adminAccess": true}), json!({})),
        (json!({"allocationMode": "All"}), json!({})),
    ];
    let releases: [fn(&mut World); 3] = [
        |world| world.delete("taint", "rule"),
        |world| taint(world, json!({"pool": "n9"}), "NoSchedule"),
        |world| taint(world, json!({"pool": "n0"}), "None"),
    ];
    for ((request, config), release) in requests.into_iter().zip(releases.iter().cycle()) {
        let mut world = World::new(&[1]);
        world.edit("ledger", "n0", |ledger| {
            let half = json!({"name": "3g.40gb", "memory": "39Gi", "compute": 50, "size": 1,
                "starts": [0, 1], "most": 2});
            ledger["status"]["migProfiles"] = json!({"n0": [half]});
            ledger["status"]["gpus"][0]["mig"] = json!({"mode": "OnDemand"});
        });
        taint(&mut world, json!({"pool": "n0"}), "NoSchedule");
        world.entitle_to_admin_access("ns");
        world.claim("pod", request, config);
        world.pod("pod", &["pod"], json!({}));
        world.restart();
        world.settle();
        let message = &world.conditions["pod"].message;
        let told =
            "1 tainted. Device taints that the request does not tolerate: repair=fan:NoSchedule";
        assert!(message.contains(told), "{message}");

        release(&mut world);
        world.settle();
        assert_eq!(world.node_of("pod"), Some("n0"));
    }
}

#[test]
fn each_result_carries_the_tolerations_of_the_alternative_that_was_served() {
    let mut world = World::new(&[3]);
    taint(&mut world, json!({"device": "gpu-0"}), "NoExecute");
    let tolerating = |key: &str| json!([{"key": key, "operator": "Exists", "value": "", "effect": "NoExecute", "tolerationSeconds": 60}]);
    let alternative = |key| json!({"name": key, "deviceClassName": DRIVER, "count": 2, "tolerations": tolerating(key)});
    let requests = json!([
        {"name": "pair", "firstAvailable": [alternative("other"), alternative("repair")]},
        {"name": "plain", "exactly": {"deviceClassName": DRIVER}},
    ]);
    let claim = json!({"spec": {"devices": {"requests": requests}}});
    world.put("claim", "pod", claim);
    world.pod("pod", &["pod"], json!({}));
    world.settle();
    let results = results(&world, "pod").as_array().unwrap().iter();
    let copies = results.map(|result| json!([result["request"], result["tolerations"]]));
    let pair = json!(["pair/repair", tolerating("repair")]);
    assert_eq!(
        Value::from_iter(copies),
        json!([pair, pair, ["plain", null]])
    );
}

#[test]
fn an_allocated_claim_keeps_its_gpu_and_takes_more_pods() {
    let mut world = World::new(&[2]);
    run(&mut world, "first", 0, "1Gi", 0);
    let before = results(&world, "first").clone();
    taint(&mut world, json!({"device": "gpu-0"}), "NoSchedule");
    world.pod("joiner", &["first"], at(0));
    ask(&mut world, "neighbour", "1Gi", at(0));
    assert_eq!(evicted(&mut world), "");
    assert_eq!(*results(&world, "first"), before);
    assert!(!world.conditions.contains_key("joiner"));
    assert_eq!(results(&world, "neighbour")[0]["device"], "gpu-1");
}

#[test]
fn nobody_is_evicted_from_a_gpu_that_the_preemptor_could_not_have() {
    let mut world = World::new(&[2]);
    run(&mut world, "least", 0, WHOLE, 0);
    run(&mut world, "middle", 1, WHOLE, 1);
    taint(&mut world, json!({"device": "gpu-0"}), "NoSchedule");
    ask(&mut world, "urgent", WHOLE, at(URGENT));
    assert_eq!(evicted(&mut world), "middle");
}

#[test]
fn a_waiting_pod_moves_its_hold_off_a_gpu_that_is_tainted() {
    let mut world = World::new(&[2]);
    run(&mut world, "small", 0, "10Gi", 0);
    run(&mut world, "large", 1, "40Gi", 0);
    let patient = json!({"priority": URGENT, "preemptionPolicy": "Never"});
    ask(&mut world, "urgent", WHOLE, patient);
    taint(&mut world, json!({"device": "gpu-0"}), "NoSchedule");

    ask(&mut world, "intolerant", "1Gi", at(0));
    let tolerations = json!({"tolerations": [{"operator": "Exists"}]});
    world.claim("tolerant", tolerations, json!({"memory": "1Gi"}));
    world.pod("tolerant", &["tolerant"], at(0));
    world.settle();
    assert_eq!(world.node_of("intolerant"), None);
    assert_eq!(results(&world, "tolerant")[0]["device"], "gpu-0");
    exit(&mut world, "large");
    assert_eq!(results(&world, "urgent")[0]["device"], "gpu-1");
}

#[test]
fn a_rule_follows_the_class_that_it_names() {
    let mut world = World::new(&[1]);
    let selector = json!({"deviceClassName": "later"});
    taint(&mut world, selector, "NoSchedule");
    let class = world.get("class", DRIVER).clone();
    world.put("class", "later", class);
    assert_eq!(usable(&mut world), "");
    world.delete("class", "later");
    world.settle();
    assert_eq!(world.node_of("a"), Some("n0"));
}

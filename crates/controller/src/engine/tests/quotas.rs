//! ResourceQuotas on the names that become claims.

use k8s_openapi::api::core::v1 as core;
use serde_json::{Value, from_value, json};

use super::budgets::{limit, tree};
use super::world::World;
use crate::model::{GENERATED, ORIGIN, Origin};

const MEMORY: &str = "aliquot.dev/gpu-memory";

pub fn quota(world: &mut World, name: &str, spec: Value) {
    world.put("quota", name, json!({"spec": spec}));
}

/// A pod whose limit `resource` became a claim with `config`.
pub fn submit(world: &mut World, pod: &str, resource: &str, config: Value, spec: Value) {
    let mut written = json!({"spec": spec});
    written["spec"]["containers"] = json!([]);
    let origin = Origin::new(
        &from_value::<core::Pod>(written).unwrap(),
        [resource.into()].into(),
    );
    world.submit(pod, config, spec);
    world.edit("claim", pod, |claim| {
        claim["metadata"]["annotations"] =
            json!({GENERATED: "aliquot-limits", ORIGIN: json!(origin).to_string()});
    });
}

/// Returns whether the pod got its GPU.
fn ask_as(world: &mut World, pod: &str, resource: &str, config: Value) -> bool {
    submit(world, pod, resource, config, json!({}));
    world.settle();
    world.node_of(pod).is_some()
}

fn ask(world: &mut World, pod: &str, memory: &str) -> bool {
    ask_as(world, pod, MEMORY, json!({"memory": memory}))
}

fn memory(most: &str) -> Value {
    json!({"hard": {"requests.aliquot.dev/gpu-memory": most, "requests.cpu": "1"}})
}

#[test]
fn a_quota_holds_under_a_larger_budget_and_wakes_pods_when_it_has_room() {
    let mut world = tree(&[2], json!({"memory": "1Ti"}));
    assert!(ask(&mut world, "a/older", "1Gi"));
    quota(&mut world, "a/gpus", memory("4Gi"));
    assert!(ask(&mut world, "a/1", "2Gi") && !ask(&mut world, "a/2", "2Gi"));
    assert_eq!(world.conditions["a/2"].reason, "OverQuota");
    assert_eq!(
        world.conditions["a/2"].message,
        "ResourceQuota gpus limits requests.aliquot.dev/gpu-memory to 4Gi, with 3Gi in use; \
         the pod needs 2Gi"
    );
    assert!(ask(&mut world, "b/1", "9Gi"));
    assert!(!ask_as(&mut world, "a/whole", "aliquot.dev/gpu", json!({})));

    world.remove("a/older");
    world.settle();
    assert!(world.node_of("a/2").is_some() && !ask(&mut world, "a/3", "1Gi"));
    quota(&mut world, "a/gpus", memory("5Gi"));
    world.settle();
    assert!(world.node_of("a/3").is_some());
    limit(&mut world, "org/total", json!({}));
    world.delete("quota", "a/gpus");
    world.settle();
    assert!(world.node_of("a/whole").is_some());
}

#[test]
fn each_kind_of_key_counts_in_its_own_unit() {
    let half = json!({"memory": "50%", "compute": 20});
    for (key, most) in [
        ("requests.nvidia.com/gpu", "2"),
        ("limits.nvidia.com/gpumem", "90000"),
        ("nvidia.com/gpumem-percentage", "100"),
        ("requests.nvidia.com/gpucores", "59"),
        ("requests.aliyun.com/gpu-mem", "90"),
    ] {
        let mut world = World::new(&[2]);
        quota(&mut world, "ns/gpus", json!({"hard": {key: most}}));
        let got =
            ["1", "2", "3"].map(|pod| ask_as(&mut world, pod, "nvidia.com/gpu", half.clone()));
        assert_eq!(got, [true, true, false], "{key}");
    }
}

#[test]
fn a_pod_is_counted_under_other_names_only_if_its_own_have_no_quota() {
    let mut world = World::new(&[1]);
    let spec = json!({"hard": {"requests.nvidia.com/gpu": "0"}});
    quota(&mut world, "ns/old", spec);
    assert!(!ask(&mut world, "short-form", "1Gi"));
    quota(&mut world, "ns/new", memory("1Gi"));
    world.submit("written-claim", json!({"memory": "9Gi"}), json!({}));
    world.settle();
    assert!(world.node_of("short-form").is_some() && world.node_of("written-claim").is_some());
}

#[test]
fn a_mig_instance_counts_as_a_gpu_unless_its_profile_has_a_key() {
    let (gpu, named) = ("requests.nvidia.com/gpu", "nvidia.com/mig-1g.10gb");
    for (hard, running) in [
        (json!({gpu: "1"}), 1),
        (json!({"requests.aliquot.dev/gpu": "1"}), 1),
        (json!({gpu: "3", "requests.nvidia.com/gpumem": "10240"}), 1),
        (
            json!({"nvidia.com/mig-7g.80gb": "3", "aliquot.dev/gpu": "1"}),
            1,
        ),
        (json!({gpu: "0", named: "2"}), 2),
    ] {
        let mut world = World::new(&[1]);
        world.edit("ledger", "n0", |ledger| {
            let profile = json!({"name": "1g.10gb", "memory": "10Gi", "compute": 14,
                "size": 1, "starts": [0, 1, 2], "most": 3});
            ledger["status"]["migProfiles"] = json!({"n0": [profile]});
            ledger["status"]["gpus"][0]["mig"] = json!({"mode": "OnDemand"});
        });
        quota(&mut world, "ns/gpus", json!({"hard": hard}));
        let instance = json!({"mig": {"profile": "1g.10gb"}});
        let got = ["1", "2", "3"].map(|pod| ask_as(&mut world, pod, named, instance.clone()));
        assert_eq!(got, [0, 1, 2].map(|at| at < running), "{hard}");
        assert_eq!(world.conditions["3"].reason, "OverQuota");
    }
}

#[test]
fn what_kubernetes_counts_of_another_systems_pods_is_in_use_too() {
    let mut world = World::new(&[4]);
    let gpus = |count: &str| json!({"requests.nvidia.com/gpu": count});
    let status = json!({"used": gpus("1")});
    let quota = json!({"spec": {"hard": gpus("2")}, "status": status});
    world.put("quota", "ns/gpus", quota);
    let got = ["1", "2"].map(|pod| ask_as(&mut world, pod, "nvidia.com/gpu", json!({})));
    assert_eq!(got, [true, false]);
}

#[test]
fn a_scoped_quota_counts_only_the_pods_in_its_scopes() {
    let class = |operator: &str| {
        let scope = json!({"scopeName": "PriorityClass", "operator": operator, "values": ["high"]});
        json!({"scopeSelector": {"matchExpressions": [scope]}})
    };
    let (high, timed) = (
        json!({"priorityClassName": "high"}),
        json!({"activeDeadlineSeconds": 9}),
    );
    for (mut spec, inside, outside) in [
        (class("In"), &high, &timed),
        (class("NotIn"), &timed, &high),
        (json!({"scopes": ["Terminating"]}), &timed, &high),
        (
            json!({"scopes": ["NotTerminating", "NotBestEffort"]}),
            &high,
            &timed,
        ),
    ] {
        let mut world = World::new(&[1]);
        spec["hard"] = memory("1Gi")["hard"].clone();
        quota(&mut world, "ns/gpus", spec.clone());
        let pods = [("1", outside), ("2", inside), ("3", inside), ("4", outside)];
        let got = pods.map(|(pod, spec)| {
            let config = json!({"memory": "1Gi"});
            submit(&mut world, pod, MEMORY, config, spec.clone());
            world.settle();
            world.node_of(pod).is_some()
        });
        assert_eq!(got, [true, true, false, true], "{spec}");
    }
}

#[test]
fn a_claim_counts_while_any_pod_has_it_and_one_of_0_1_0_in_every_scope() {
    let mut world = World::new(&[1]);
    let mut spec = memory("1Gi");
    spec["scopes"] = json!(["NotTerminating"]);
    quota(&mut world, "ns/gpus", spec);
    world.submit("old", json!({"memory": "1Gi"}), json!({}));
    world.edit("claim", "old", |claim| {
        claim["metadata"]["annotations"] = json!({GENERATED: "aliquot-limits"});
    });
    world.settle();
    world.bind("old");
    world.pod("heir", &["old"], json!({"nodeName": "n0"}));
    world.delete("pod", "old");
    assert!(!ask(&mut world, "new", "1Gi"));
}

#[test]
fn a_pods_own_claims_do_not_count_against_the_quota_on_its_limits() {
    let mut world = World::new(&[2]);
    quota(&mut world, "ns/gpus", memory("2Gi"));
    world.claim("own", json!({}), json!({"memory": "9Gi"}));
    let config = json!({"memory": "2Gi"});
    submit(&mut world, "both", MEMORY, config, json!({}));
    world.pod("both", &["both", "own"], json!({}));
    world.settle();
    assert!(world.node_of("own").is_some() && !ask(&mut world, "more", "1Gi"));
}

#[test]
fn a_quota_is_not_spent_twice_when_an_earlier_leaders_write_lands_late() {
    let mut world = World::new(&[1, 1]);
    quota(&mut world, "ns/gpus", memory("1Gi"));
    world.settle();
    let on = |node: &str| json!({"nodeSelector": {"host": node}});
    let config = json!({"memory": "1Gi"});
    submit(&mut world, "first", MEMORY, config, on("n0"));
    world.decide();
    let late = world.restart();
    assert!(!late.is_empty());
    let mut urgent = on("n1");
    urgent["priority"] = json!(1);
    let config = json!({"memory": "1Gi"});
    submit(&mut world, "second", MEMORY, config, urgent);
    world.settle();
    assert!(world.node_of("second").is_some());
    for write in late {
        world.carry_out(write);
    }
    assert_eq!(world.grants("n0").len() + world.grants("n1").len(), 1);
}

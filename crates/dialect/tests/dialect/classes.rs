//! Limits that name a DeviceClass, and the annotation that names a strategy.

use aliquot_api::GpuConfig;
use aliquot_dialect::{Class, Dialects, LimitRanges, reapply};
use serde_json::{Value, json};

use crate::ranges::with_defaults;
use crate::{container, items, pod, requests, yaml};

/// With a class of any GPU under two names, one of MPS shares, and one of time-sliced ones.
fn dialects() -> Dialects {
    let class = |name: &str, fields: &str| {
        let fields = yaml(fields).as_object().cloned().expect("it is a map");
        let config = GpuConfig::parse(&GpuConfig::parameters(fields)).expect("it is valid");
        Class::new(name, &config)
    };
    let classes = [
        ("a.com/any", class("any", "{}")),
        ("nvidia.com/gpu", class("any", "{}")),
        (
            "a.com/mps",
            class("mps", "{memory: 4Gi, sharing: {strategy: MPS}}"),
        ),
        ("aliquot.dev/small", class("small", "{memory: 4Gi}")),
    ];
    Dialects::built_in().with_classes(classes.map(|(name, class)| (name.into(), class)).into())
}

fn admit(pod: &Value) -> Result<Value, String> {
    let admitted = dialects().admit(pod, None, "a");
    Ok(admitted
        .map_err(|refusal| refusal.to_string())?
        .expect("it has GPUs")
        .pod)
}

/// The requests of the claim that is made for it, with no class but those that it has recorded.
#[track_caller]
fn assert_owed(admitted: &Value, expected: &str) {
    let owed = Dialects::built_in().owed(admitted).expect("it is valid");
    let claim = owed.expect("it was admitted").spec;
    let mut found = requests(&claim);
    for (at, request) in items(&claim["devices"]["requests"]).enumerate() {
        found[at]["class"] = request["exactly"]["deviceClassName"].clone();
    }
    assert_eq!(found, yaml(expected));
}

#[track_caller]
fn assert_claim(pod: &Value, expected: &str) {
    assert_owed(&admit(pod).expect("it is valid"), expected);
}

fn several(init: &[&str], main: &[&str]) -> Value {
    let list = |all: &[&str]| Value::from_iter(all.iter().map(|limits| container("c", limits)));
    json!({"spec": {"initContainers": list(init), "containers": list(main)}})
}

fn sharing(strategy: &str, mut pod: Value) -> Value {
    pod["metadata"]["annotations"]["aliquot.dev/strategy"] = strategy.into();
    pod
}

#[test]
fn a_class_stands_in_place_of_the_count() {
    assert_claim(&pod("a.com/any: 2"), "[{class: any, count: 2}]");
    assert_claim(&pod("aliquot.dev/small: 1"), "[{class: small}]");
    assert_claim(
        &pod("a.com/any: 2, a.com/mps: 0, aliquot.dev/gpu: 0, aliquot.dev/gpu-memory: 1Gi"),
        "[{class: any, count: 2, memory: 1Gi}]",
    );
    assert_claim(
        &several(&[], &["a.com/mps: 1", "aliquot.dev/gpu: 1"]),
        "[{class: mps}, {class: gpu.aliquot.dev}]",
    );
}

#[test]
fn other_extended_resources_stay() {
    let admitted = admit(&pod("a.com/any: 1, a.com/nic: 1")).unwrap();
    let limits = &admitted["spec"]["containers"][0]["resources"]["limits"];
    assert_eq!(*limits, yaml("a.com/nic: 1"));
}

#[test]
fn limits_that_do_not_go_together_are_refused() {
    let mut unequal = pod("a.com/any: 2");
    unequal["spec"]["containers"][0]["resources"]["requests"] = yaml("a.com/any: 1");
    for (pod, reason) in [
        (pod("a.com/any: 1, a.com/mps: 1"), "each name a DeviceClass"),
        (
            pod("a.com/any: 1, aliquot.dev/gpu: 1"),
            "leave aliquot.dev/gpu out",
        ),
        (pod("a.com/any: 500m"), "not a whole number"),
        (pod("a.com/any: 33"), "at most 32"),
        (unequal, "a request of 1 and a limit of 2"),
        (
            sharing("MSP", pod("a.com/any: 1")),
            "neither TimeSlicing nor MPS",
        ),
    ] {
        let refusal = admit(&pod).unwrap_err();
        assert!(refusal.contains(reason), "{refusal}");
    }
}

#[test]
fn init_containers_use_the_units_of_later_ones_unless_that_would_take_two_mps_daemons() {
    assert_claim(
        &several(&["a.com/any: 3"], &["a.com/any: 1", "nvidia.com/gpu: 1"]),
        "[{class: any}, {class: any}, {class: any}]",
    );
    assert_claim(
        &several(&["a.com/mps: 1"], &["a.com/mps: 1"]),
        "[{class: mps}]",
    );
    assert_claim(
        &several(&["a.com/mps: 2"], &["a.com/mps: 1"]),
        "[{class: mps}, {class: mps, count: 2}]",
    );
    assert_claim(
        &several(&["a.com/any: 1"], &["aliquot.dev/small: 1"]),
        "[{class: small}, {class: any}]",
    );

    let mut beside = several(&["a.com/any: 1"], &["a.com/any: 1"]);
    beside["spec"]["initContainers"][0]["restartPolicy"] = "Always".into();
    assert_claim(&beside, "[{class: any}, {class: any}]");
}

#[test]
fn a_unit_of_a_class_is_never_taken_for_all_of_a_gpu() {
    assert_claim(
        &pod("aliquot.dev/small: 1, aliquot.dev/gpu-memory-percentage: 100"),
        "[{class: small, memory: 100%}]",
    );
    let repeated = "aliquot.dev/small: 1, aliquot.dev/gpu-memory: 4Gi";
    assert_claim(
        &several(&["aliquot.dev/small: 1"], &[repeated]),
        "[{class: small, memory: 4Gi}, {class: small}]",
    );
}

#[test]
fn the_annotation_asks_for_mps_on_shares_and_on_whole_gpus() {
    let mps = "class: gpu.aliquot.dev, sharing: {strategy: MPS}";
    let share = "aliquot.dev/gpu-memory: 2Gi";
    let shares = several(&["aliquot.dev/gpu-memory: 4Gi"], &[share, share]);
    assert_claim(
        &sharing("MPS", shares.clone()),
        &format!("[{{{mps}, memory: 4Gi}}, {{{mps}, memory: 2Gi}}]"),
    );
    assert_claim(
        &sharing("TimeSlicing", shares),
        "[{class: gpu.aliquot.dev, memory: 4Gi}]",
    );
    assert_claim(
        &sharing("mps", pod("aliquot.dev/gpu: 1")),
        &format!("[{{{mps}}}]"),
    );
    // The class's own check then refuses the contradiction.
    assert_claim(
        &sharing("TimeSlicing", pod("a.com/mps: 1")),
        "[{class: mps, sharing: {strategy: TimeSlicing}}]",
    );
}

#[test]
fn a_dialect_that_is_on_keeps_its_own_names() {
    let pod = pod("nvidia.com/gpu: 1, nvidia.com/gpumem: 1024");
    let admitted = dialects().admit(&pod, Some("hami"), "a").unwrap().unwrap();
    assert_owed(&admitted.pod, "[{class: gpu.aliquot.dev, memory: 1Gi}]");
}

#[test]
fn a_pod_may_be_applied_again_or_copied_while_its_class_has_the_name() {
    let written = pod("a.com/any: '1'");
    let once = admit(&written).unwrap();
    assert_eq!(admit(&once).unwrap(), once);
    let mut applied = once.clone();
    applied["spec"]["containers"][0]["resources"] =
        written["spec"]["containers"][0]["resources"].clone();
    assert_eq!(
        reapply(&once, &applied)["spec"]["containers"],
        once["spec"]["containers"]
    );

    let refusal = Dialects::built_in().admit(&once, None, "b").unwrap_err();
    assert!(
        refusal.to_string().contains("asked for a.com/any"),
        "{refusal}"
    );
}

#[test]
fn a_limit_range_bounds_a_classes_count_and_gives_only_the_defaults_that_it_leaves_open() {
    let defaults = json!({"aliquot.dev/gpu": "2", "aliquot.dev/gpu-memory": "1Gi"});
    let item = json!({"type": "Container", "default": defaults, "max": {"aliquot.dev/gpu": "2"}});
    let ranges = LimitRanges(vec![json!({"spec": {"limits": [item]}})]);
    let admit = |limits| {
        let dialects = dialects();
        let pod = with_defaults(pod(limits), &defaults);
        let written = ranges.without_false_defaults(&dialects, &pod);
        let admitted = dialects.admit(&written, None, "a").unwrap().unwrap();
        ranges.check(&dialects, &admitted).map(|()| admitted.pod)
    };
    assert_owed(
        &admit("a.com/any: 1").unwrap(),
        "[{class: any, memory: 1Gi}]",
    );
    assert_owed(&admit("a.com/mps: 1").unwrap(), "[{class: mps}]");
    let refusal = admit("a.com/any: 3").unwrap_err().to_string();
    assert!(
        refusal.contains("is 2, but container main asks for 3"),
        "{refusal}"
    );
}

//! Pods under LimitRanges, which pass through the webhook twice.

use aliquot_dialect::{Dialects, LimitRanges, reapply};
use serde_json::{Value, json};

use crate::{container, pod, requests, yaml};

const MEMORY: &str = "nvidia.com/gpumem";

fn range(items: &str) -> Value {
    json!({"metadata": {"name": "gpus"}, "spec": {"limits": yaml(items)}})
}

fn admit(ranges: &[Value], pod: &Value) -> Result<Value, String> {
    admit_in(Some("hami"), ranges, pod)
}

fn admit_in(dialect: Option<&str>, ranges: &[Value], pod: &Value) -> Result<Value, String> {
    let (dialects, ranges) = (Dialects::built_in(), LimitRanges(ranges.into()));
    let written = ranges.without_false_defaults(&dialects, pod);
    let mut pod = match dialects.admit(&written, dialect, "a").expect("it is valid") {
        Some(admitted) => {
            let checked = ranges.check(&dialects, &admitted);
            checked.map_err(|refusal| refusal.to_string())?;
            admitted.pod
        }
        None => dialects
            .without_limits(&written, dialect)
            .expect("it is valid"),
    };
    ranges.leave_zeros(&written, &mut pod);
    Ok(pod)
}

/// What Kubernetes does with a default of 2000.
fn with_default(pod: Value) -> Value {
    with_defaults(pod, &json!({MEMORY: "2k"}))
}

pub fn with_defaults(mut pod: Value, defaults: &Value) -> Value {
    let resources = &mut pod["spec"]["containers"][0]["resources"];
    let mut notes = Vec::new();
    for kind in ["request", "limit"] {
        for (name, default) in defaults.as_object().into_iter().flatten() {
            let amount = &mut resources[format!("{kind}s")][name];
            if amount.is_null() {
                *amount = default.clone();
                notes.push(format!("cpu, {name} {kind} for container main"));
            }
        }
    }
    if !notes.is_empty() {
        let note = format!("LimitRanger plugin set: {}", notes.join("; "));
        pod["metadata"]["annotations"]["kubernetes.io/limit-ranger"] = note.into();
    }
    pod
}

fn asking(key: &str, amount: &str) -> Value {
    let mut pod = pod("cpu: 1");
    for key in [key, "requests"] {
        pod["spec"]["containers"][0]["resources"][key][MEMORY] = amount.into();
    }
    pod
}

fn owed(pod: &Value) -> Value {
    let owed = Dialects::built_in().owed(pod).expect("it is valid");
    owed.map_or(Value::Null, |owed| requests(&owed.spec))
}

#[test]
fn a_default_is_only_for_a_container_that_names_nothing() {
    let known = [range(
        "[{type: Container, default: {nvidia.com/gpumem: 2k}}]",
    )];
    for (pod, expected) in [
        (asking("limits", "8000"), "[{memory: 8000Mi}]"),
        (asking("requests", "8000"), "[{memory: 8000Mi}]"),
        (pod("cpu: 1"), "[{memory: 2000Mi}]"),
    ] {
        // The webhook may hear of the LimitRange later than the API server does.
        for ranges in [&known[..], &[]] {
            let once = admit(ranges, &with_default(pod.clone())).unwrap();
            let twice = admit(ranges, &with_default(once)).unwrap();
            assert_eq!(owed(&twice), yaml(expected));
        }
    }
    let once = admit(&known, &with_default(asking("limits", "0"))).unwrap();
    assert!(owed(&admit(&known, &with_default(once)).unwrap()).is_null());
}

#[test]
fn a_copy_keeps_its_size_unless_its_author_writes_another() {
    let ranges = [range(
        "[{type: Container, default: {nvidia.com/gpumem: 2k}}]",
    )];
    let older = admit(&[], &asking("limits", "8000")).unwrap();
    let copy = admit(&ranges, &with_default(older)).unwrap();
    assert_eq!(owed(&copy), yaml("[{memory: 8000Mi}]"));

    let mut edited = admit(&ranges, &with_default(pod("cpu: 1"))).unwrap();
    edited["spec"]["containers"][0]["resources"]["limits"][MEMORY] = "500".into();
    let edited = admit(&ranges, &edited).unwrap();
    assert_eq!(owed(&edited), yaml("[{memory: 500Mi}]"));
}

#[test]
fn applying_a_manifest_again_leaves_its_zeros() {
    let ranges = [range("[{type: Pod, max: {nvidia.com/gpumem: 9k}}]")];
    let old = admit(&ranges, &asking("limits", "8000")).unwrap();
    let mut new = old.clone();
    let amount = &mut new["spec"]["containers"][0]["resources"]["limits"][MEMORY];
    assert_eq!(std::mem::replace(amount, "8000".into()), "0");
    assert_eq!(reapply(&old, &new), old);
}

#[test]
fn bounds_hold_for_each_container_and_for_the_most_that_runs_at_once() {
    let written = range(
        "[{type: Container, min: {nvidia.com/gpumem: 10, cpu: 1}, max: {nvidia.com/gpumem: 60}},
          {type: Pod, min: {nvidia.com/gpumem: 30}, max: {nvidia.com/gpumem: 100},
           maxLimitRequestRatio: {nvidia.com/gpumem: 1}}]",
    );
    let dialects = Dialects::built_in();
    let moved = dialects.move_bounds(&written, Some("hami")).unwrap();
    assert_eq!(dialects.move_bounds(&moved, Some("hami")).unwrap(), moved);
    assert_eq!(dialects.move_bounds(&written, None).unwrap(), written);
    let left = yaml("{nvidia.com/gpumem: '0', cpu: 1}");
    assert_eq!(moved["spec"]["limits"][0]["min"], left);

    let verdict = |range: &Value, init: u64, main: &[u64]| {
        let one = |name, size: &u64| container(name, &format!("{MEMORY}: {size}"));
        let main = Vec::from_iter(main.iter().map(|size| one("main", size)));
        let pod = json!({"spec": {"initContainers": [one("init", &init)], "containers": main}});
        admit(std::slice::from_ref(range), &pod).err()
    };
    assert_eq!(verdict(&moved, 60, &[50, 50]), None);
    assert_eq!(verdict(&moved, 30, &[10]), None);
    for (range, init, main, reason) in [
        (
            &moved,
            61,
            &[50][..],
            "max of nvidia.com/gpumem is 60, but container init asks for 61",
        ),
        (
            &moved,
            50,
            &[9],
            "min of nvidia.com/gpumem is 10, but container main asks for 9",
        ),
        (&moved, 10, &[50, 51], "is 100, but the pod asks for 101"),
        (&moved, 20, &[20], "is 30, but the pod asks for 20"),
        (
            &written,
            50,
            &[50],
            "move it to an item of type aliquot.dev/Container",
        ),
    ] {
        let refusal = verdict(range, init, main).unwrap_or_default();
        assert!(refusal.contains(reason), "{reason}: {refusal}");
    }
}

/// What a pod gets in a namespace labelled `hami`, where it passes the short form's webhook and then
/// the dialect's, twice. Kubernetes takes a `max` for the default if there is none.
fn under(field: &str, amounts: &str, limits: &str) -> Result<Value, String> {
    let amounts = yaml(&format!("{{{amounts}}}"));
    let item = json!({"type": "Container", field: amounts, "default": amounts});
    let ranges = [range(&json!([item]).to_string())];
    let mut pod = pod(limits);
    let resources = &mut pod["spec"]["containers"][0]["resources"];
    resources["requests"] = resources["limits"].clone();
    for _ in 0..2 {
        pod = admit_in(None, &ranges, &with_defaults(pod, &amounts))?;
        pod = admit(&ranges, &pod)?;
    }
    let left = pod["spec"]["containers"][0]["resources"]["limits"].as_object();
    let mut left = left.into_iter().flatten();
    assert!(
        left.all(|(name, amount)| name == "cpu" || amount == "0"),
        "{pod}"
    );
    Ok(owed(&pod))
}

#[test]
fn a_default_in_one_dialect_leaves_the_other_alone() {
    let (short, both) = (
        "aliquot.dev/gpu-memory: 8Gi",
        "nvidia.com/gpumem: 9k, aliquot.dev/gpu-memory: 10Gi",
    );
    let zeros = "nvidia.com/gpu: '0', aliquot.dev/gpu: '0'";
    for (field, amounts, limits, expected) in [
        ("default", "nvidia.com/gpu: '0'", short, "[{memory: 8Gi}]"),
        ("default", "nvidia.com/gpu: '1'", short, "[{memory: 8Gi}]"),
        (
            "default",
            "aliquot.dev/gpu-compute: '5'",
            short,
            "[{memory: 8Gi, compute: 5}]",
        ),
        ("default", zeros, "cpu: 1", "null"),
        ("max", both, short, "[{memory: 8Gi}]"),
        ("max", both, "nvidia.com/gpumem: 1k", "[{memory: 1000Mi}]"),
        ("max", both, "cpu: 1", "[{memory: 10Gi}]"),
    ] {
        assert_eq!(
            under(field, amounts, limits),
            Ok(yaml(expected)),
            "{amounts}: {limits}"
        );
    }
}

#[test]
fn a_dialect_without_a_max_is_held_to_those_of_the_others() {
    let (size, part) = (
        "nvidia.com/gpumem: 9k",
        "nvidia.com/gpumem-percentage: '50'",
    );
    let either = &*format!("{size}, {part}");
    let own = &*format!("{size}, aliquot.dev/gpu-memory: 70Gi");
    for (max, limit, reason) in [
        (size, "gpu-memory: 9000Mi", None),
        (
            size,
            "gpu-memory: 70Gi",
            Some("is 9k, but container main asks for 71680"),
        ),
        (size, "gpu: 1", Some("cannot be compared")),
        (
            size,
            "gpu-memory-percentage: 90",
            Some("cannot be compared"),
        ),
        (part, "gpu-memory: 70Gi", Some("cannot be compared")),
        (either, "gpu-memory: 1Gi", None),
        (either, "gpu-memory-percentage: 50", None),
        (either, "gpu: 1", Some("asks for 100")),
        ("nvidia.com/gpu: '1'", "gpu: 2", Some("asks for 2")),
        (
            "nvidia.com/gpucores: '30'",
            "gpu-compute: 31",
            Some("asks for 31"),
        ),
        (own, "gpu-memory: 70Gi", None),
    ] {
        let refusal = under("max", max, &format!("aliquot.dev/{limit}")).err();
        let is_expected = |why: &String| reason.is_some_and(|reason| why.contains(reason));
        assert!(
            refusal.as_ref().map_or(reason.is_none(), is_expected),
            "{max}: {limit}: {refusal:?}"
        );
    }

    let dodging = pod("nvidia.com/gpumem: '0', aliquot.dev/gpu-memory: 70Gi");
    for kind in ["Container", "Pod"] {
        let ranges = [range(&format!("[{{type: {kind}, max: {{{size}}}}}]"))];
        assert!(
            admit_in(None, &ranges, &dodging)
                .unwrap_err()
                .contains("asks for 71680")
        );
    }
}

#[test]
fn a_default_for_borrowing_reaches_only_shares() {
    let most = json!({"aliquot.dev/gpu-max-memory": "30Gi"});
    let ranges = [range(&format!("[{{type: Container, default: {most}}}]"))];
    for (limits, borrows) in [
        ("aliquot.dev/gpu-memory: 4Gi", true),
        ("aliquot.dev/gpu: 1", false),
        ("nvidia.com/gpumem: 1024", false),
        ("cpu: 1", false),
    ] {
        let admitted = admit(&ranges, &with_defaults(pod(limits), &most)).unwrap();
        let owed = Dialects::built_in().owed(&admitted).unwrap();
        let has_max = format!("{owed:?}").contains("maxMemory");
        assert_eq!(has_max, borrows, "{limits}");
    }
}

#[test]
fn a_resize_keeps_the_bounds_that_its_pod_was_admitted_under() {
    let own = "[{type: Pod, max: {aliquot.dev/gpu-memory: 8Gi, aliquot.dev/gpu-compute: 50}}, \
        {type: aliquot.dev/Container, min: {aliquot.dev/gpu-memory: 2Gi}}]";
    let other =
        "[{type: Container, max: {nvidia.com/gpumem: 4096}, min: {nvidia.com/gpumem: 2048}}]";
    let both = "[{type: Container, \
        max: {aliquot.dev/gpu-memory: 8Gi, aliquot.dev/gpu-memory-percentage: 10, nvidia.com/gpumem: 1}}]";
    for (items, size, refusal) in [
        (own, "{memory: 8Gi, compute: 50}", None),
        (
            own,
            "{memory: 9Gi}",
            Some("is 8Gi, but the claim would have 9Gi"),
        ),
        (
            own,
            "{memory: 1Gi}",
            Some("the min of aliquot.dev/gpu-memory"),
        ),
        (
            own,
            "{compute: 51}",
            Some("the max of aliquot.dev/gpu-compute"),
        ),
        (own, "{memory: 5%}", Some("cannot be compared")),
        (other, "{memory: 1Gi, compute: 100}", None),
        (other, "{memory: 5Gi}", Some("the max of nvidia.com/gpumem")),
        (both, "{memory: 10%}", None),
        (both, "{memory: 11%}", Some("would have 11")),
    ] {
        let resources = ["aliquot.dev/gpu-memory".into()].into();
        let asked = serde_json::from_value(yaml(size)).unwrap();
        let ranges = LimitRanges(vec![range(items)]);
        let checked = ranges.check_resize(&Dialects::built_in(), &resources, asked);
        let error = checked.err().map(|error| error.to_string());
        let is_as_expected = match (&error, refusal) {
            (Some(error), Some(words)) => error.contains(words),
            (error, words) => error.is_none() && words.is_none(),
        };
        assert!(is_as_expected, "{size} under {items}: {error:?}");
    }
}

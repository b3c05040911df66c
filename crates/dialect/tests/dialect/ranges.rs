//! Pods under LimitRanges, as they come by twice.

use aliquot_dialect::{Dialects, LimitRanges, reapply};
use serde_json::{Value, json};

use crate::{container, pod, requests, yaml};

const MEMORY: &str = "nvidia.com/gpumem";

fn range(items: &str) -> Value {
    json!({"metadata": {"name": "gpus"}, "spec": {"limits": yaml(items)}})
}

fn admit(ranges: &[Value], pod: &Value) -> Result<Value, String> {
    let (dialects, ranges) = (Dialects::built_in(), LimitRanges(ranges.into()));
    let written = ranges.without_false_defaults(&dialects, pod);
    let mut pod = match dialects
        .admit(&written, Some("hami"), "a")
        .expect("it is valid")
    {
        Some(admitted) => {
            let checked = ranges.check(&dialects, &admitted);
            checked.map_err(|refusal| refusal.to_string())?;
            admitted.pod
        }
        None => dialects
            .without_limits(&written, Some("hami"))
            .expect("it is valid"),
    };
    ranges.leave_zeros(&written, &mut pod);
    Ok(pod)
}

/// What Kubernetes does with a default of 2000.
fn with_default(mut pod: Value) -> Value {
    let resources = &mut pod["spec"]["containers"][0]["resources"];
    let mut notes = Vec::new();
    for kind in ["request", "limit"] {
        let amount = &mut resources[format!("{kind}s")][MEMORY];
        if amount.is_null() {
            *amount = "2k".into();
            notes.push(format!("cpu, {MEMORY} {kind} for container main"));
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

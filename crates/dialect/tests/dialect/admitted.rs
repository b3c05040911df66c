//! Pods that pass through the webhook more than once.

use aliquot_dialect::{Dialects, reapply};
use serde_json::{Value, json};

use crate::{container, pod, requests, yaml};

fn admit(pod: &Value, dialect: Option<&str>, claim: &str) -> Value {
    let admitted = Dialects::built_in().admit(pod, dialect, claim);
    admitted.expect("it is valid").expect("it has GPUs").pod
}

/// The name and the requests of the claim that is made for it.
fn owed(pod: &Value) -> Option<(String, Value)> {
    let owed = Dialects::built_in().owed(pod).expect("it is valid")?;
    Some((owed.name, requests(&owed.spec)))
}

#[test]
fn admitting_twice_changes_nothing() {
    let once = admit(&pod("aliyun.com/gpu-mem: 2"), Some("gpushare"), "a");
    assert_eq!(admit(&once, Some("gpushare"), "a"), once);
    assert_eq!(admit(&once, None, "a"), once);
}

#[test]
fn a_copy_without_metadata_gets_a_claim_of_its_own() {
    let mut copy = admit(&pod("nvidia.com/gpumem: 1024"), Some("hami"), "a");
    copy["metadata"] = json!({});
    let expected = ("b".into(), yaml("[{memory: 1Gi}]"));
    assert_eq!(owed(&admit(&copy, None, "b")), Some(expected));
}

#[test]
fn a_container_that_is_injected_later_joins_the_claim() {
    let mut pod = admit(&pod("aliquot.dev/gpu-memory: 1Gi"), None, "a");
    let containers = pod["spec"]["containers"].as_array_mut().unwrap();
    containers.insert(0, container("injected", "nvidia.com/gpumem: 2048"));
    let (_, requests) = owed(&admit(&pod, Some("hami"), "a")).unwrap();
    assert_eq!(requests, yaml("[{memory: 2Gi}, {memory: 1Gi}]"));
}

#[test]
fn a_forged_record_is_read_as_limits_and_no_more() {
    let mut pod = admit(&pod("aliquot.dev/gpu: 1"), None, "a");
    let forged = json!({
        "dialect": "aliquot", "adminAccess": true, "deviceClassName": "other",
        "limits": {"aliquot.dev/gpu": 2, "example.com/nic": 1},
    });
    pod["spec"]["containers"][0]["env"][0]["value"] = forged.to_string().into();
    let claim = Dialects::built_in().owed(&pod).unwrap().unwrap().spec;
    let plain = "devices:
        requests: [{name: gpu-0, exactly: {deviceClassName: gpu.aliquot.dev, count: 2}}]";
    assert_eq!(claim, yaml(plain));
}

#[test]
fn the_claim_without_its_record_is_refused() {
    let mut pod = admit(&pod("aliquot.dev/gpu: 1"), None, "a");
    pod["spec"]["containers"][0]["env"] = json!([]);
    let refusal = Dialects::built_in().admit(&pod, None, "b").unwrap_err();
    assert!(
        refusal.to_string().contains("write the limits"),
        "{refusal}"
    );
}

#[test]
fn applying_again_is_no_change_unless_the_limits_differ() {
    let old = admit(&pod("nvidia.com/gpu: '1'"), Some("hami"), "a");
    let applied = |count: &str| {
        let mut new = old.clone();
        new["spec"]["schedulerName"] = "hami-scheduler".into();
        new["spec"]["containers"][0]["resources"] = json!({"limits": {"nvidia.com/gpu": count}});
        reapply(&old, &new)
    };
    assert_eq!(applied("1"), old);
    assert_ne!(applied("2"), old);
}

//! Shares that take turns on a GPU.

use aliquot_api::DRIVER;
use aliquot_e2e::{Node, gpu, opaque, until};
use nvidia_sim_protocol::Timeslice;
use serde_json::json;

use crate::assert_mentions;

const LONG: &str = "{memory: 1Gi, sharing: {timeSlicingConfig: {interval: Long}}}";

#[test]
#[ignore = "needs a cluster"]
fn four_quarters_fill_a_gpu_and_a_fifth_starts_when_one_leaves() {
    let node = Node::lease();
    let namespace = node.namespace();
    let uuid = node.leave_one_gpu(&namespace);
    let quarter = namespace.template(&[gpu("{memory: 25%}")]);
    let create = |name| namespace.pod(name).claim(&quarter).holding().create();

    let four = ["a", "b", "c", "d"].map(create);
    for pod in &four {
        assert_eq!(pod.report()[0].uuid, uuid);
    }
    assert_eq!(node.driver_gpu(&uuid).processes.len(), 4);
    let fifth = create("e");
    assert_mentions(&fifth.wait_for_verdict("NoRoom"), &["1 short of memory"]);

    let [first, ..] = four;
    first.delete();
    assert_eq!(fifth.report()[0].uuid, uuid);
    fifth.wait_for_verdict("Allocated");
    assert_eq!(node.driver_gpu(&uuid).processes.len(), 4);
}

#[test]
#[ignore = "needs a cluster"]
fn two_namespaces_share_a_gpu_whose_settings_stay_untouched() {
    let node = Node::lease();
    let (one, other) = (node.namespace(), node.namespace());
    let uuid = node.leave_one_gpu(&one);
    let _preset = node.preset(&uuid, "--timeslice Short");
    let changes = || Vec::from_iter(node.driver().gpus.iter().map(|g| g.setting_changes));
    let before = changes();

    let pods = [&one, &other].map(|n| n.pod("pod").gpu("{memory: 50%}").holding().create());
    for pod in pods {
        let seen = pod.report().remove(0);
        assert_eq!((&seen.uuid, seen.mps), (&uuid, false));
    }
    assert_eq!(node.driver_gpu(&uuid).processes.len(), 2);

    one.clear();
    other.clear();
    until("the grants to go", || node.grants().is_empty());
    assert_eq!(changes(), before);
}

#[test]
#[ignore = "needs a cluster"]
fn an_interval_lasts_as_long_as_its_claims_and_then_the_admins_returns() {
    let node = Node::lease();
    let namespace = node.namespace();
    let uuid = node.leave_one_gpu(&namespace);
    let _preset = node.preset(&uuid, "--timeslice Short");
    let timeslice = || node.driver_gpu(&uuid).timeslice;

    let [a, b] = ["a", "b"].map(|name| namespace.pod(name).gpu(LONG).start());
    assert_eq!(timeslice(), Timeslice::Long);
    let grants = node.grants().len();
    a.delete();
    until("its grant to go", || node.grants().len() < grants);
    assert_eq!(timeslice(), Timeslice::Long);
    b.delete();
    until("the admin's interval", || timeslice() == Timeslice::Short);
}

#[test]
#[ignore = "needs a cluster"]
fn a_gpu_that_refuses_an_interval_serves_other_claims_and_its_pod_gets_another() {
    let node = Node::lease();
    let namespace = node.namespace();
    let (uuid, other) = (
        node.gpus()[0].uuid.to_string(),
        node.gpus()[1].uuid.to_string(),
    );
    let fault = node.fault(&uuid, "set-timeslice");
    // The plugin changes this before the interval, so there is something to roll back.
    let _preset = node.preset(&uuid, "--compute-mode Prohibited");
    let before = node.driver_gpu(&uuid);

    let on = |name: &str, uuid: &str| {
        let expression = format!("device.attributes['{DRIVER}'].uuid == '{uuid}'");
        json!({"name": name, "deviceClassName": DRIVER, "selectors": [{"cel": {"expression": expression}}]})
    };
    let either = namespace.claim_for(json!({
        "requests": [{"name": "gpu", "firstAvailable": [on("first", &uuid), on("second", &other)]}],
        "config": [{"opaque": opaque(LONG)}],
    }));
    let asking = namespace.pod("asking").claim(&either).holding().create();
    let cause = asking.wait_for_failed_prepare();
    assert_mentions(&cause, &[&uuid, "--set-timeslice", "Not Supported"]);
    assert_eq!(asking.report()[0].uuid, other);
    assert!(node.driver_gpu(&uuid).setting_changes > before.setting_changes);

    let plain = namespace.pod("plain").gpu(gpu("{memory: 1Gi}").on(&uuid));
    assert_eq!(plain.holding().create().report()[0].uuid, uuid);
    namespace.clear();
    drop(fault);
    until("the interval to be offered again", || {
        node.inventory().gpus[0].no_interval.is_none()
    });
    until("the admin's mode", || {
        node.driver_gpu(&uuid).compute_mode == before.compute_mode
    });
}

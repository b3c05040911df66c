//! Selectors, alternatives, `All`, admin access, and claims that involve other drivers.

use std::collections::BTreeSet;

use aliquot_api::{DRIVER, Gpu};
use aliquot_e2e::{DeviceClass, FakeNode, Fleet, Node, gpu};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::ResourceExt;
use nvidia_sim_protocol::{Model, Timeslice};
use serde_json::json;

use crate::assert_mentions;

const ATTRIBUTES: &str = "device.attributes['gpu.aliquot.dev']";

fn is(gpu: &Gpu) -> String {
    format!("{ATTRIBUTES}.uuid == '{}'", gpu.uuid)
}

fn uuids(gpus: &[Gpu]) -> BTreeSet<String> {
    gpus.iter().map(|gpu| gpu.uuid.to_string()).collect()
}

#[test]
#[ignore = "needs a cluster"]
fn a_selector_picks_its_gpu_and_an_alternative_stands_in_once_that_is_taken() {
    let node = Node::lease().with_gpus(4);
    let namespace = node.namespace();
    let [_, third, first, second, ..] = node.gpus() else {
        unreachable!("the node has four GPUs");
    };
    let model = format!("{ATTRIBUTES}.productName == '{}'", first.product_name);
    let picky = gpu("{}").selecting(&model).selecting(&is(first));
    let picky = namespace.pod("picky").gpu(picky).holding().create();
    picky.wait_until_bound();

    let alternatives = [
        ("absent", format!("{ATTRIBUTES}.productName == 'none'")),
        ("taken", is(first)),
        ("free", is(second)),
        ("also-free", is(third)),
    ];
    let alternatives = alternatives.map(|(name, expression)| {
        json!({"name": name, "deviceClassName": DRIVER, "selectors": [{"cel": {"expression": expression}}]})
    });
    let requests = json!([{"name": "gpu", "firstAvailable": alternatives}]);
    let claim = namespace.claim_for(json!({"requests": requests}));
    let flexible = namespace.pod("flexible").declare(&claim);
    let flexible = flexible.container("user", &[claim.request("gpu")]).start();

    assert_eq!(picky.report()[0].uuid, first.uuid.as_str());
    let seen = flexible.container("user").listed_gpus();
    assert_eq!(seen, [second.uuid.to_string()].into());
}

#[test]
#[ignore = "needs a cluster"]
fn all_waits_until_every_matching_gpu_is_free() {
    let node = Node::lease().with_gpus(4);
    let namespace = node.namespace();
    let wanted = &node.gpus()[1..];
    let holder = gpu("{memory: 1Gi}").selecting(&is(&wanted[0]));
    let holder = namespace.pod("holder").gpu(holder).start();

    let all = gpu("{}").with("allocationMode: All");
    let all = all.selecting(&format!("{ATTRIBUTES}.index > 0"));
    let pod = namespace.pod("all").gpu(all).create();
    pod.wait_for_verdict("NoRoom");
    holder.delete();
    pod.wait_until_running();
    assert_eq!(pod.listed_gpus(), uuids(wanted));
}

#[test]
#[ignore = "needs a cluster"]
fn admin_access_sees_gpus_that_others_hold_and_disturbs_nobody() {
    let node = Node::lease().with_gpus(2);
    let namespace = node.namespace().with_admin_access();
    let config = "{sharing: {timeSlicingConfig: {interval: Long}}}";
    let holder = namespace.pod("holder").gpu(config).holding().create();
    let uuid = holder.report().remove(0).uuid;
    let assert_undisturbed = || {
        let gpu = node.driver_gpu(&uuid);
        assert_eq!((gpu.timeslice, gpu.processes.len()), (Timeslice::Long, 1));
    };

    let everything = gpu("{}").with("{allocationMode: All, adminAccess: true}");
    let monitor = namespace.pod("monitor").gpu(everything).start();
    assert_eq!(monitor.listed_gpus(), uuids(node.gpus()));
    assert_undisturbed();
    let rest = gpu("{}").count(node.gpus().len() - 1);
    namespace.pod("rest").gpu(rest).start();

    monitor.delete();
    assert_undisturbed();
}

/// On fake nodes, because a kubelet would wait for the other driver's plugin.
#[test]
#[ignore = "needs a cluster"]
fn another_drivers_devices_can_be_had_in_a_claim_of_their_own_but_not_in_ours() {
    const NIC: &str = "nic.example.com";
    let real = Node::lease();
    let class = DeviceClass::of_driver(NIC);
    let fleet = Fleet::new(&real, 2, |_, name| FakeNode::new(name, &[Model::H100]));
    let connected = &fleet.nodes[1];
    fleet.publish(NIC, [(connected, json!([{"name": "a"}, {"name": "b"}]))]);
    let namespace = real.namespace();
    let nic = || gpu("{}").named("nic").class(&class);

    let mixed = namespace.claim(&[gpu("{}"), nic()]);
    let mixed = namespace.pod("mixed").among(&fleet).claim(&mixed).create();
    assert_mentions(
        &mixed.wait_for_verdict("InvalidClaim"),
        &[NIC, "a claim of their own"],
    );

    let theirs = namespace.claim(&[nic()]);
    let pod = namespace.pod("both").among(&fleet).gpu("{}").claim(&theirs);
    assert_eq!(pod.create().wait_until_bound(), connected.name);
    let theirs: ResourceClaim = namespace.get(theirs.name());
    let writers = theirs.managed_fields().iter();
    let writers = writers.filter(|entry| entry.subresource.as_deref() == Some("status"));
    let writers = Vec::from_iter(writers.filter_map(|entry| entry.manager.as_deref()));
    assert_eq!(writers, ["kube-scheduler"]);
}

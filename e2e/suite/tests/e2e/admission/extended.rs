//! Classes that pods ask for as extended resources, and MPS in the short form.

use aliquot_api::DRIVER;
use aliquot_e2e::{
    DeviceClass, Namespace, Node, Undo, controller, dry_run, kubectl_line, opaque, until, yaml,
};
use k8s_openapi::api::core::v1::{self as core, ResourceQuota};
use k8s_openapi::api::resource::v1 as resource;
use kube::Api;
use serde_json::{Value, json};

use super::{limited, sizes};
use crate::assert_mentions;

const PREFIX: &str = "deviceclass.resource.kubernetes.io";

/// A class whose extended resource is `example.com/NAME`.
fn class(name: &str, driver: &str, config: &str) -> Value {
    let selector = json!({"cel": {"expression": format!("device.driver == {driver:?}")}});
    let config = Vec::from_iter((driver == DRIVER).then(|| json!({"opaque": opaque(config)})));
    let resource = format!("example.com/{name}");
    let spec = json!({"selectors": [selector], "config": config, "extendedResourceName": resource});
    json!({"metadata": {"name": name}, "spec": spec})
}

/// Whether the webhook would turn the pod's limits into a claim.
fn is_served(namespace: &Namespace<'_>, pod: Value) -> bool {
    let admitted = namespace.dry_run::<core::Pod>(pod).expect("it is admitted");
    (admitted.spec).is_some_and(|spec| spec.resource_claims.is_some())
}

#[test]
#[ignore = "needs a cluster"]
fn a_class_is_served_under_both_its_names_and_counted_once() {
    let node = Node::lease();
    let namespace = node.namespace();
    let name = namespace.name();
    let [named, direct] = ["example.com", PREFIX].map(|domain| format!("{domain}/{name}"));
    let _class = DeviceClass::from_manifest(class(name, DRIVER, "{memory: 2Gi}"));
    let first = limited(&namespace, "first", &format!("{named}: '1'")).create();
    let hard = json!({format!("requests.{named}"): "2"});
    namespace.create::<ResourceQuota>(json!({"metadata": {"name": "two"}, "spec": {"hard": hard}}));
    let second = limited(&namespace, "second", &format!("{direct}: '1'")).create();
    let share = format!("{PREFIX}/{DRIVER}: '1', aliquot.dev/gpu-memory: 3Gi");
    let mps = limited(&namespace, "mps", &share).annotation("aliquot.dev/strategy", "MPS");
    assert_eq!(
        [&first, &second, &mps.create()].map(sizes),
        [[2048], [2048], [3072]]
    );
    assert_eq!(node.daemons().len(), 1);

    // Kubernetes 1.36 may refuse the claim before the controller can.
    let third = limited(&namespace, "third", &format!("{direct}: '1'")).create();
    until("the quota to stop the third", || {
        let reasons = ["OverQuota", "FailedResourceClaimCreation"];
        (reasons.iter().flat_map(|reason| third.events(reason))).any(|event| event.contains("two"))
    });

    for (limits, parts) in [
        (
            format!("{named}: '1', aliquot.dev/gpu-memory: 3Gi"),
            ["memory", "fixes it at"],
        ),
        (
            format!("{PREFIX}/absent: '1', aliquot.dev/gpu-memory: 3Gi"),
            ["no DeviceClass", "absent"],
        ),
    ] {
        let refused = namespace.dry_run::<core::Pod>(limited(&namespace, "a", &limits).manifest());
        assert_mentions(&refused.unwrap_err(), &parts);
    }
    let item = json!({"type": "Container", "min": {&direct: "1"}});
    let range = json!({"metadata": {"name": "least"}, "spec": {"limits": [item]}});
    let moved = json!(namespace.dry_run::<core::LimitRange>(range).unwrap());
    assert_eq!(moved["spec"]["limits"][1]["type"], "aliquot.dev/Container");

    let mut taken = class("taken", DRIVER, "{}");
    taken["spec"]["extendedResourceName"] = "aliquot.dev/gpu".into();
    let refused = dry_run(
        &Api::<resource::DeviceClass>::all(aliquot_e2e::client()),
        taken,
    );
    assert_mentions(&refused.unwrap_err(), &["short form"]);
}

#[test]
#[ignore = "needs a cluster"]
fn other_drivers_and_device_plugins_keep_their_pods() {
    let node = Node::lease();
    let namespace = node.namespace();
    let (ours, theirs) = (namespace.name(), &format!("nic-{}", namespace.name()));
    let _classes = [(ours, DRIVER), (theirs, "nic.example.com")]
        .map(|(name, driver)| DeviceClass::from_manifest(class(name, driver, "{}")));
    let pod = |domain: &str, name: &str| limited(&namespace, "a", &format!("{domain}/{name}: '1'"));
    for domain in ["example.com", PREFIX] {
        assert!(is_served(&namespace, pod(domain, ours).manifest()));
        assert!(!is_served(&namespace, pod(domain, theirs).manifest()));
        assert!(!is_served(&namespace, pod(domain, "absent").manifest()));
    }
    let named = || pod("example.com", ours);
    let opted_out = named().label(super::DIALECT, "none");
    assert!(!is_served(&namespace, opted_out.manifest()));

    let offer = |amount: Value| {
        let list = json!({format!("example.com/{ours}"): amount});
        let patch = json!({"status": {"capacity": list, "allocatable": list}});
        kubectl_line(&format!(
            "patch node {} --subresource=status -p {patch}",
            node.name()
        ));
    };
    offer("1".into());
    let _plugin = Undo::new(|| offer(Value::Null));
    until("the device plugin to keep the pod", || {
        !is_served(&namespace, named().manifest())
    });
    let mut elsewhere = named().manifest();
    elsewhere["spec"]["nodeSelector"] = yaml("pool: other");
    assert!(is_served(&namespace, elsewhere));
    assert!(is_served(&namespace, pod(PREFIX, ours).manifest()));
}

#[test]
#[ignore = "needs a cluster"]
fn while_the_webhook_is_down_others_are_admitted_and_a_pod_that_it_missed_is_told() {
    let nodes = Node::lease_all();
    let namespace = nodes[0].namespace();
    let ours = DeviceClass::new("{memory: 2Gi}");
    let pod = |resource: &str| limited(&namespace, "a", &format!("{resource}: '1'"));

    let stopped = controller::scale(&nodes, 0);
    for resource in [&format!("{PREFIX}/nic.example.com"), "example.com/fpga"] {
        assert!(!is_served(&namespace, pod(resource).manifest()));
    }
    let default = pod(&format!("{PREFIX}/{DRIVER}")).manifest();
    let classes = Api::<resource::DeviceClass>::all(aliquot_e2e::client());
    for refusal in [
        namespace.dry_run::<core::Pod>(default).unwrap_err(),
        dry_run(&classes, class("new", DRIVER, "{}")).unwrap_err(),
    ] {
        assert_mentions(&refusal, &["failed calling webhook"]);
    }
    dry_run(&classes, class("new", "nic.example.com", "{}")).unwrap();
    let missed = pod(&format!("{PREFIX}/{}", ours.name())).create();

    drop(stopped);
    let reason = missed.wait_for_verdict("NoClaim");
    assert_mentions(&reason, &[ours.name(), "Create the pod again"]);
}

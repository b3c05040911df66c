//! The webhook's outages, and its certificates.

use aliquot_api::DRIVER;
use aliquot_e2e::{
    DeviceClass, Node, SYSTEM_NAMESPACE, block_on, client, controller, gpu, kubectl_line, until,
    yaml,
};
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::{self as core, Secret};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::Api;
use serde_json::{Value, json};

use super::{claim_count, limited, sizes};
use crate::assert_mentions;
use crate::refusals::assert_refused;

const NAME: &str = "aliquot-webhook";

#[test]
#[ignore = "needs a cluster"]
fn while_it_is_down_only_what_would_be_misread_waits() {
    let nodes = Node::lease_all();
    let class = DeviceClass::new("{memory: 2Gi}");
    let namespace = nodes[0].namespace().speaking("hami");
    let sized = namespace.template(&[gpu("{}").with("capacity: {requests: {memory: 3Gi}}")]);
    let pod = |name| namespace.pod(name);

    let theirs = DeviceClass::of_driver("memory.example.com");
    until("the other driver's class to be exempt", || {
        kubectl_line(&format!("get mutatingwebhookconfiguration {NAME} -o json"))
            .contains(theirs.name())
    });

    let stopped = controller::scale(&nodes, 0);
    pod("plain").main("resources: {limits: {cpu: '1'}}").start();
    let sized = pod("sized").claim(&sized).create();
    let invalid = [
        (
            pod("typo").gpu("{memroy: 1Gi}"),
            ["memroy", "unknown field"],
        ),
        (pod("unit").gpu("{memory: 4GB}"), ["memory", "4GB"]),
        (
            pod("class").gpu(gpu("{memory: 4Gi}").class(&class)),
            ["memory", "DeviceClass fixes it at \"2Gi\""],
        ),
    ];
    let invalid = invalid.map(|(pod, parts)| (pod.create(), parts));
    until("claims from templates", || claim_count(&namespace) == 4);

    for limits in ["aliquot.dev/gpu: '1'", "nvidia.com/gpu: '1'"] {
        let refused = namespace.dry_run::<core::Pod>(limited(&namespace, "a", limits).manifest());
        assert_mentions(&refused.unwrap_err(), &["failed calling webhook"]);
    }
    let claim = |class: &str, capacity: &str| {
        namespace.dry_run::<ResourceClaim>(yaml(&format!(
            "{{metadata: {{name: a}}, spec: {{devices: {{requests: [{{name: a, exactly:
                {{deviceClassName: {class}, capacity: {{requests: {{{capacity}: 1Gi}}}}}}}}]}}}}}}"
        )))
    };
    for class in [DRIVER, class.name()] {
        let refusal = claim(class, "memory").unwrap_err();
        assert_mentions(&refusal, &["failed calling webhook"]);
    }
    claim("nic.example.com", "bandwidth").unwrap();
    claim(theirs.name(), "memory").unwrap();

    drop(stopped);
    for (pod, parts) in invalid {
        assert_refused(&pod, "InvalidClaim", &parts);
    }
    assert_eq!(sizes(&sized), [3072]);
}

/// The certificates that the API server trusts for the short form.
fn trusted() -> String {
    let configurations = Api::<MutatingWebhookConfiguration>::all(client());
    let configuration = block_on(configurations.get(NAME)).expect("it exists");
    let mut webhooks = configuration.webhooks.into_iter().flatten();
    let bundle = webhooks
        .next()
        .and_then(|hook| hook.client_config.ca_bundle);
    String::from_utf8(bundle.unwrap_or_default().0).expect("it is PEM")
}

/// Makes every certificate seem older.
fn age(hours: u64) {
    const KEY: &str = "certificates.json";
    let secrets = Api::<Secret>::namespaced(client(), SYSTEM_NAMESPACE);
    let data = block_on(secrets.get(NAME)).expect("it exists").data;
    let stored = serde_json::from_slice(&data.expect("it is filled in")[KEY].0);
    let mut certificates: Vec<Value> = stored.expect("it is JSON");
    for certificate in &mut certificates {
        let issued = certificate["issued"].as_u64().expect("it is a time");
        certificate["issued"] = (issued - hours * 3600).into();
    }
    let patch = json!({"data": {KEY: ByteString(json!(certificates).to_string().into())}});
    let patch = kube::api::Patch::Merge(patch);
    block_on(secrets.patch(NAME, &Default::default(), &patch)).expect("it can be patched");
}

#[test]
#[ignore = "needs a cluster"]
fn replicas_renew_their_certificate_without_a_gap_and_repair_what_is_lost() {
    let nodes = Node::lease_all();
    let _two = controller::scale(&nodes, 2);
    let first = trusted();
    let count = || trusted().matches("BEGIN CERTIFICATE").count();
    let keeps_serving_until = |what, certificates| {
        until(what, || {
            let is_done = count() == certificates;
            (0..10).for_each(|_| assert_eq!(controller::try_webhook(), Ok(())));
            is_done
        });
    };

    age(61 * 24);
    keeps_serving_until("a second certificate", 2);
    age(2);
    keeps_serving_until("its turn", 2);
    age(30 * 24);
    keeps_serving_until("the first to go", 1);
    let second = trusted();
    assert_ne!(second, first);

    let remove = json!([{"op": "remove", "path": "/webhooks/0/clientConfig/caBundle"}]);
    kubectl_line(&format!(
        "patch mutatingwebhookconfiguration {NAME} --type=json -p {remove}"
    ));
    until("the bundle to come back", || trusted() == second);

    kubectl_line(&format!(
        "delete secret {NAME} -n {SYSTEM_NAMESPACE} --wait=false"
    ));
    until("a new certificate", || trusted() != second);
    until("both replicas to serve it", || {
        (0..20).all(|_| controller::try_webhook().is_ok())
    });
}

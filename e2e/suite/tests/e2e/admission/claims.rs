//! Claims, templates and classes.

use aliquot_api::DRIVER;
use aliquot_e2e::{DeviceClass, Node, dry_run, eventually, gpu, opaque, yaml};
use k8s_openapi::api::resource::v1::{self as resource, ResourceClaim, ResourceClaimTemplate};
use kube::Api;
use serde_json::{Value, json};

use super::sizes;
use crate::assert_mentions;

fn config(fields: &str) -> Value {
    json!([{"opaque": opaque(fields)}])
}

/// This passes whether or not the API server has `DRAConsumableCapacity`.
#[test]
#[ignore = "needs a cluster"]
fn capacity_requests_give_the_same_share_on_every_api_server() {
    let node = Node::lease();
    let class = DeviceClass::new("{placement: {gpu: Binpack}}");
    let namespace = node.namespace();
    let sized = |size| gpu("{}").with(&format!("capacity: {{requests: {{memory: {size}}}}}"));
    let claim = namespace.claim(&[sized("2Gi")]);
    let named = namespace.pod("named").claim(&claim).create();
    let templated = namespace.pod("templated").gpu(sized("3Gi").class(&class));
    assert_eq!(sizes(&templated.create()), [3072]);
    assert_eq!(sizes(&named), [2048]);

    let stored = json!(namespace.get::<ResourceClaim>(claim.name()).spec);
    let config = &stored["devices"]["config"][0];
    assert_eq!(config["opaque"]["parameters"]["memory"], "2Gi");
}

#[test]
#[ignore = "needs a cluster"]
fn an_invalid_config_is_refused_in_a_claim_a_template_and_a_class() {
    let node = Node::lease();
    let class = DeviceClass::new("{memory: 2Gi}");
    let namespace = node.namespace();
    let metadata = json!({"name": "invalid"});
    let spec = |class: &str, fields| {
        let request = json!({"name": "gpu", "exactly": {"deviceClassName": class}});
        json!({"devices": {"requests": [request], "config": config(fields)}})
    };
    let claim =
        |spec| namespace.dry_run::<ResourceClaim>(json!({"metadata": metadata, "spec": spec}));

    let unit = claim(spec(DRIVER, "memory: 4GB")).unwrap_err();
    assert_mentions(&unit, &["config[0]", "memory", "4GB", "use Mi or Gi"]);
    for (fields, cause) in [
        ("{memory: 8Gi, maxMemory: 4Gi}", "maxMemory: 4Gi is less"),
        ("{maxMemory: 4Gi}", "maxMemory: needs memory"),
        ("{memory: 1Gi, maxMemory: 4Gi, mig: {}}", "maxMemory: "),
        ("{idleTimeout: 600}", "idleTimeout: "),
    ] {
        assert_mentions(&claim(spec(DRIVER, fields)).unwrap_err(), &[cause]);
    }
    let fixed = eventually("the class", || {
        claim(spec(class.name(), "memory: 4Gi")).err()
    });
    assert_mentions(&fixed, &["memory", "DeviceClass fixes it at \"2Gi\""]);
    let added = claim(spec(class.name(), "compute: 100")).unwrap_err();
    assert_mentions(&added, &["compute: the DeviceClass sets the size"]);
    let mut larger = spec(class.name(), "{}");
    larger["devices"]["requests"][0]["exactly"]["capacity"] =
        json!({"requests": {"memory": "4Gi"}});
    assert_mentions(&claim(larger).unwrap_err(), &["capacity.requests.memory"]);
    let mut misspelt = spec(DRIVER, "memory: 4Gi");
    misspelt["devices"]["config"][0]["opaque"]["driver"] = "aliquot.dev".into();
    assert_mentions(&claim(misspelt).unwrap_err(), &["driver", DRIVER]);
    claim(spec("not-there-yet", "sharing: {mpsConfig: {}}")).unwrap();

    let spec = json!({"spec": spec(DRIVER, "sharing: {mpsConfig: {}}")});
    let template = json!({"metadata": metadata, "spec": spec});
    let template = namespace
        .dry_run::<ResourceClaimTemplate>(template)
        .unwrap_err();
    assert_mentions(&template, &["sharing.mpsConfig", "sharing.strategy: MPS"]);

    let classes = Api::<resource::DeviceClass>::all(aliquot_e2e::client());
    let class = json!({"metadata": metadata, "spec": {"config": config("memroy: 1Gi")}});
    let class = dry_run(&classes, class).unwrap_err();
    assert_mentions(&class, &["memroy", "expected one of `memory`"]);
}

/// This passes whichever of the API server's feature gates are off.
#[test]
#[ignore = "needs a cluster"]
fn a_field_behind_a_feature_gate_is_obeyed_or_refused() {
    let node = Node::lease();
    let namespace = node.namespace().with_admin_access();
    let devices = |exactly: &str, constraints: &str| {
        yaml(&format!(
            "{{requests: [{{name: gpu, exactly: {{deviceClassName: {DRIVER}, {exactly}}}}}],
                constraints: [{constraints}]}}"
        ))
    };
    let apply = |devices| {
        let claim = json!({"metadata": {"name": "gated"}, "spec": {"devices": devices}});
        namespace.dry_run::<ResourceClaim>(claim)
    };

    match apply(devices("adminAccess: true", "")) {
        Ok(mut stored) => {
            let request = &mut stored.spec.as_mut().unwrap().devices.as_mut().unwrap();
            let request = request.requests.as_mut().unwrap()[0]
                .exactly
                .as_mut()
                .unwrap();
            assert_eq!(request.admin_access.take(), Some(true));
            namespace.dry_run::<ResourceClaim>(json!(stored)).unwrap();
        }
        Err(refusal) => assert_mentions(&refusal, &["adminAccess", "DRAAdminAccess"]),
    }

    let distinct = format!("distinctAttribute: {DRIVER}/brand");
    let both = format!("{{{distinct}, matchAttribute: {DRIVER}/architecture}}");
    let both = apply(devices("count: 2", &both)).unwrap_err();
    assert_mentions(&both, &["both matchAttribute and distinctAttribute"]);
    let distinct = devices("count: 2", &format!("{{{distinct}}}"));
    match apply(distinct.clone()) {
        Ok(_) => {
            let pod = namespace
                .pod("two-brands")
                .claim(&namespace.claim_for(distinct));
            assert_mentions(&pod.create().wait_for_verdict("NoRoom"), &["brand"]);
        }
        Err(refusal) => assert_mentions(&refusal, &["constraints[0].matchAttribute"]),
    }
}

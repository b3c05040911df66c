//! What `kubectl aliquot explain` says of the usual mistakes in a manifest.

use std::time::Duration;

use aliquot_e2e::{Node, aliquot, gpu, kubectl, within};
use k8s_openapi::api::batch::v1::Job;
use serde_json::json;

use crate::budgets::limit;

#[test]
#[ignore = "needs a cluster"]
fn each_mistake_is_named() {
    let node = Node::lease();
    let namespace = node.namespace();
    limit(&namespace, "{memory: 6Gi}");
    let shared = namespace.claim(&[gpu("{memory: 4Gi}")]);
    namespace.pod("user").claim(&shared).start();
    namespace.pod("forgetful").declare(&shared).create();
    let template = namespace.template(&[gpu("{}")]);
    let as_claim = format!(
        "resourceClaims: [{{name: a, resourceClaimName: {}}}]",
        template.name()
    );
    namespace.pod("confused").spec(&as_claim).create();
    let classless = gpu("{}").with("deviceClassName: no-such-class");
    namespace.pod("classless").gpu(classless).create();
    let greedy = namespace.pod("greedy").gpu("{memory: 3Gi}").manifest();
    namespace.create::<Job>(json!({"metadata": {"name": "greedy"}, "spec": {"template": greedy}}));

    for (target, expected) in [
        ("user", "2 pods share claim"),
        ("forgetful", "No container names claim"),
        ("confused", "name it as resourceClaimTemplateName"),
        ("classless", "no DeviceClass no-such-class"),
        ("job/greedy", "is memory 2Gi"),
    ] {
        within(Duration::from_secs(20), || {
            let ran = aliquot(&format!("explain {target} -n {} -o json", namespace.name()));
            (ran.stdout.contains(expected).then_some(())).ok_or(format!("{target}: {ran:?}"))
        });
    }
    kubectl(&["delete", "job", "greedy", "-n", namespace.name()]);
}

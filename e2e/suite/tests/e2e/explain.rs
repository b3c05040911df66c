//! What `kubectl aliquot explain` says of the usual mistakes in a manifest.

use std::time::Duration;

use aliquot_e2e::{Node, aliquot, gpu, kubectl, kubectl_line, until, within};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;

use crate::assert_mentions;
use crate::budgets::limit;
use crate::queue::high_priority;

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
    let classless = gpu("{}").with("deviceClassName: gpu.alqiuot.dev");
    namespace.pod("classless").gpu(classless).create();
    let greedy = namespace.pod("greedy").gpu("{memory: 3Gi}").manifest();
    namespace.create::<Job>(json!({"metadata": {"name": "greedy"}, "spec": {"template": greedy}}));
    let limited = |name, limit| {
        let limits = format!("resources: {{limits: {{{limit}: '1'}}}}");
        namespace.pod(name).main(&limits)
    };
    limited("missed", "nvidia.com/gpu").create();
    limited("replica", "nvidia.com/gpu.shared").create();
    let later = limited("later", "nvidia.com/gpu.shared").manifest();
    let namespace = namespace.speaking("nvidia");
    until("the webhook to refuse a replica", || {
        let refusal = namespace.dry_run::<Pod>(later.clone()).err();
        refusal.is_some_and(|refusal| refusal.contains("nvidia.com/gpu.shared is a replica"))
    });

    for (target, expected) in [
        ("user", "2 pods share claim"),
        ("forgetful", "No container names claim"),
        ("confused", "name it as resourceClaimTemplateName"),
        (
            "classless",
            "no DeviceClass gpu.alqiuot.dev; the nearest of Aliquot's is gpu.aliquot.dev",
        ),
        ("missed", "before the namespace had the label"),
        ("replica", "nvidia.com/gpu.shared is a replica"),
        ("job/greedy", r#""pending": 1"#),
        ("job/greedy", "is memory 2Gi"),
    ] {
        within(Duration::from_secs(20), || {
            let ran = aliquot(&format!("explain {target} -n {} -o json", namespace.name()));
            (ran.stdout.contains(expected).then_some(())).ok_or(format!("{target}: {ran:?}"))
        });
    }
    kubectl(&["delete", "job", "greedy", "-n", namespace.name()]);
}

#[test]
#[ignore = "needs a cluster"]
fn a_victim_is_named_only_to_those_who_may_see_it() {
    let node = Node::lease().with_cards("A100-40:1");
    let (batch, serving) = (node.namespace(), node.namespace());
    let (_class, high) = high_priority(&serving, "PreemptLowerPriority");
    let own = serving.name();
    kubectl_line(&format!(
        "create role reader -n {own} --verb=get,list --resource=pods,resourceclaims"
    ));
    kubectl_line(&format!(
        "create rolebinding reader -n {own} --role=reader --user=tenant"
    ));
    let stubborn = batch.pod("stubborn").gpu("{}");
    let stubborn = stubborn.spec("terminationGracePeriodSeconds: 120");
    let script = "until [ -e /dev/shm/end ]; do sleep 0.2; done";
    let stubborn = stubborn.main(&format!("command: [sh, -c, '{script}']"));
    let stubborn = stubborn.start();
    let urgent = serving.pod("urgent").gpu("{}").spec(&high).create();
    let condition = urgent.wait_for_verdict("Preempting");

    let explain = |flags| aliquot(&format!("explain urgent -n {own} -o json {flags}")).text();
    let victim = format!("{}/stubborn is still leaving", batch.name());
    until("the victim to be named", || explain("").contains(&victim));
    let tenants = explain("--as tenant");
    assert_mentions(&tenants, &["Preempting", "other namespaces"]);
    for text in [tenants, condition] {
        assert!(!text.contains("stubborn") && !text.contains(batch.name()));
    }
    stubborn.sh("(sleep 1; touch /dev/shm/end) >/dev/null 2>&1 &");
    urgent.wait_until_running();
}

//! Limits that another system's webhook adds.

use aliquot_e2e::{Local, Node, Undo, create_global, eventually, kubectl, until};
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1 as core;
use serde_json::json;

use super::sizes;
use crate::assert_mentions;

/// Serves a webhook on `$address` that gives a pod the limits in its annotation `limits`, and prints
/// its certificate.
const OPERATOR: &str = r#"
    mkdir -p /run/operator
    cd /run/operator
    openssl req -x509 -newkey ed25519 -noenc -keyout key -out certificate \
        -subj /CN=operator -addext "subjectAltName=IP:$address"
    cat >answer <<'SCRIPT'
        while read -r name value && [[ $value ]]; do
            [[ $name != Content-Length: ]] || length=${value%?}
        done
        read -r -N "$length" review
        [[ $review =~ \"uid\":(\"[^\"]*\").*\"limits\":\"([^=]*)=([^\"]*)\" ]]
        patch=$(printf '[{"op": "add", "path": "/spec/containers/0/resources", "value": {"limits": {"%s": "%s"}}}]' \
            "${BASH_REMATCH[@]:2}" | base64 -w0)
        printf 'HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n'
        printf '{"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response":
            {"uid": %s, "allowed": true, "patchType": "JSONPatch", "patch": "%s"}}' "${BASH_REMATCH[1]}" "$patch"
SCRIPT
    socat "OPENSSL-LISTEN:8443,bind=$address,reuseaddr,fork,verify=0,key=key,cert=certificate" \
        'EXEC:bash answer' &>log &
    echo $! >pid
    cat certificate
"#;

#[test]
#[ignore = "needs a cluster"]
fn limits_that_a_later_webhook_adds_become_a_claim() {
    let Some(local) = Local::cluster() else {
        return;
    };
    let node = Node::lease();
    let namespace = node.namespace().speaking("gpushare");
    let address = "--output=jsonpath={.status.addresses[?(@.type=='InternalIP')].address}";
    let address = kubectl(&["get", "node", node.name(), address]);
    let certificate = local.sh(&node, &format!("address={address}{OPERATOR}"));
    let _stop = Undo::new(|| drop(local.sh(&node, "kill $(</run/operator/pid)")));
    let certificate = ByteString(certificate.into());
    let configure = |name: &str| {
        create_global::<MutatingWebhookConfiguration>(json!({
            "metadata": {"name": name},
            "webhooks": [{
                "name": "limits.example.com",
                "clientConfig": {"url": format!("https://{address}:8443"), "caBundle": certificate},
                "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}],
                "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace.name()}},
                "admissionReviewVersions": ["v1"],
                "sideEffects": "None",
            }],
        }))
    };
    let configuration = configure("workload-operator");

    let short_form = || {
        let pod = namespace.pod("short-form");
        pod.annotation("limits", "aliquot.dev/gpu-memory=2Gi")
    };
    until("the added limits to become a claim", || {
        let pod = namespace.dry_run::<core::Pod>(short_form().manifest());
        pod.is_ok_and(|pod| pod.spec.is_some_and(|spec| spec.resource_claims.is_some()))
    });
    let dialect = namespace.pod("dialect");
    let dialect = dialect.annotation("limits", "aliyun.com/gpu-mem=3");
    let pods = [short_form().create(), dialect.create()];
    assert_eq!(pods.each_ref().map(sizes), [[2048], [3072]]);

    drop(configuration);
    let _last = configure("zzz-operator");
    let late = || {
        namespace
            .pod("late")
            .annotation("limits", "aliyun.com/gpu-mem=3")
    };
    let refusal = eventually("a refusal", || {
        namespace.dry_run::<core::Pod>(late().manifest()).err()
    });
    assert_mentions(&refusal, &["too late", "zz-aliquot-webhook"]);
}

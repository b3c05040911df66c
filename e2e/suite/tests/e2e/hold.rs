//! Keeps writes inside the API server, with a webhook that is slow to fail.

use aliquot_e2e::{Namespace, Node, Pod, Undo, create_global, eventually, kubectl_line, until};
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use serde_json::json;

const LISTENER: &str = "command: [nc, -ll, -p, '8443', -e, sh, -c,
    'touch /tmp/called; while [ -e /tmp/hold ]; do sleep 0.1; done']";

pub struct Hold {
    listener: Pod,
    _webhooks: Undo<'static>,
}

impl Hold {
    pub fn ledger_writes_of(writer: &Pod, node: &Node, namespace: &Namespace<'_>) -> Self {
        let is_writers = format!(
            "'{}' in request.userInfo.?extra['authentication.kubernetes.io/pod-name'].orValue([])",
            writer.name()
        );
        Self::new(&is_writers, node, namespace)
    }

    pub fn bindings_in(namespace: &Namespace<'_>, node: &Node) -> Self {
        let is_theirs = format!("request.?namespace.orValue('') == '{}'", namespace.name());
        Self::new(&is_theirs, node, namespace)
    }

    /// Holds the ledger writes and bindings that meet a CEL condition. Each is held for at most 30 s,
    /// which is twice the leader's lease.
    fn new(condition: &str, node: &Node, namespace: &Namespace<'_>) -> Self {
        let listener = namespace.pod("listener").main(LISTENER).start();
        let address = eventually("its address", || listener.get().status?.pod_ip);
        // The API server gives up on a handshake after 10 s, and calls these one after another.
        let webhooks = ["a", "b", "c"].map(|name| {
            json!({
                "name": format!("{name}.example.com"),
                "clientConfig": {"url": format!("https://{address}:8443")},
                "rules": [{"apiGroups": ["aliquot.dev"], "apiVersions": ["*"],
                    "resources": ["nodeallocationstates"], "operations": ["UPDATE"]},
                    {"apiGroups": [""], "apiVersions": ["*"],
                    "resources": ["pods/binding"], "operations": ["CREATE"]}],
                "matchConditions": [{"name": "held", "expression": format!("request.dryRun || {condition}")}],
                "failurePolicy": "Ignore",
                "sideEffects": "None",
                "admissionReviewVersions": ["v1"],
            })
        });
        let configuration = json!({"metadata": {"name": namespace.name()}, "webhooks": webhooks});
        let hold = Self {
            listener,
            _webhooks: create_global::<MutatingWebhookConfiguration>(configuration),
        };
        let dry_run = format!(
            "annotate nodeallocationstate {} a=b --dry-run=server",
            node.name()
        );
        until("the API server to call the webhook", || {
            kubectl_line(&dry_run);
            hold.was_called()
        });
        hold.listener.sh("rm /tmp/called; touch /tmp/hold");
        hold
    }

    pub fn wait_for_a_write(&self) {
        until("a write to be held", || self.was_called());
    }

    pub fn release(self) {
        self.listener.sh("rm /tmp/hold");
    }

    fn was_called(&self) -> bool {
        self.listener.sh("ls /tmp").contains("called")
    }
}

/// How many patches to ledgers have failed one of their own tests.
pub fn refused_ledger_writes() -> u64 {
    let labels = [r#"resource="nodeallocationstates""#, r#"code="422""#];
    let metrics = kubectl_line("get --raw /metrics");
    (metrics.lines())
        .filter(|line| line.starts_with("apiserver_request_total{"))
        .filter(|line| labels.iter().all(|label| line.contains(label)))
        .filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok())
        .sum()
}

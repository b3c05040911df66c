//! The chart's PodMonitor, alerts and dashboard, against a real Prometheus that scrapes the real
//! programs.

#![cfg(test)]

mod prometheus;

use aliquot_e2e::{Node, controller, eventually, gpu};
use serde_json::Value;

use prometheus::{Prometheus, chart_object, list};

const GIB: f64 = (1 << 30) as f64;

/// Waits for a query to return something, and gives the first value.
#[track_caller]
fn value(prometheus: &Prometheus, query: &str) -> f64 {
    eventually(query, || prometheus.query(query).first().copied())
}

/// With Grafana's variables as they are when it opens.
fn dashboard_queries() -> Vec<String> {
    let text = chart_object("dashboard")["data"]["aliquot.json"].take();
    let dashboard: Value = serde_json::from_str(text.as_str().unwrap()).unwrap();
    let targets = list(&dashboard["panels"]).flat_map(|panel| list(&panel["targets"]));
    let expand = |target: &Value| {
        (target["expr"].as_str().unwrap())
            .replace("$namespace", ".*")
            .replace("$node", ".*")
            .replace("$__rate_interval", "1m")
    };
    let variables = list(&dashboard["templating"]["list"]).filter_map(|variable| {
        let arguments = variable["query"].as_str()?.strip_prefix("label_values(")?;
        let (metric, label) = arguments.strip_suffix(')')?.split_once(", ")?;
        Some(format!("{metric}{{{label}!=''}}"))
    });
    targets.map(expand).chain(variables).collect()
}

fn alert_expressions() -> Vec<String> {
    let alerts = chart_object("alerts");
    let rules = list(&alerts["spec"]["groups"]).flat_map(|group| list(&group["rules"]));
    rules
        .map(|rule| rule["expr"].as_str().unwrap().into())
        .collect()
}

#[test]
#[ignore = "needs a cluster"]
fn prometheus_has_all_that_the_dashboard_and_the_alerts_ask_for() {
    let node = Node::lease();
    let namespace = node.namespace();
    let tenant = namespace
        .pod("tenant")
        .gpu("{memory: 512Mi, maxMemory: 2Gi, compute: 50%, idleTimeout: 2h}");
    let tenant = tenant
        .main("command: [cuda-probe, --allocate=512, --hold]")
        .create();
    let too_many = gpu("{}").count(node.gpus().len());
    let uuid = tenant.report().remove(0).uuid;
    namespace
        .pod("waiter")
        .gpu(too_many)
        .create()
        .wait_for_verdict("NoRoom");
    node.control(&uuid, "xid 31");

    let dcgm =
        format!("DCGM_FI_DEV_POWER_USAGE{{gpu=\"0\",UUID=\"{uuid}\",pod=\"exporter\"}} 321\n");
    let prometheus = Prometheus::scraping(&[node.plugin(), controller::leader()], &dcgm);
    let value = |query: &str| value(&prometheus, query);

    // The labels are the tenant's, not those of the pod that was scraped.
    let labels = format!("{{namespace='{}', pod='tenant'}}", namespace.name());
    assert_eq!(
        value(&format!("aliquot_claim_memory_granted_bytes{labels}")),
        0.5 * GIB
    );
    assert_eq!(
        value(&format!("aliquot_claim_compute_granted_ratio{labels}")),
        0.5
    );
    assert_eq!(
        value(&format!("aliquot_claim_memory_used_bytes{labels} > 0")),
        0.75 * GIB
    );
    for (name, expected) in [
        ("memory_borrowed_bytes", 0.25 * GIB),
        ("memory_peak_bytes", 0.75 * GIB),
        ("idle_timeout_seconds", 7200.0),
    ] {
        assert_eq!(
            value(&format!("aliquot_claim_{name}{labels} > 0")),
            expected
        );
    }
    let join = "* on (UUID) group_left () DCGM_FI_DEV_POWER_USAGE";
    assert_eq!(
        value(&format!("aliquot_gpu_pod_info{labels} {join}")),
        321.0
    );
    let up = format!("up{{job='aliquot-kubelet-plugin', node='{}'}}", node.name());
    assert_eq!(value(&up), 1.0);

    let (queries, alerts) = (dashboard_queries(), alert_expressions());
    assert!(!queries.is_empty() && !alerts.is_empty());
    for query in queries {
        value(&query);
    }
    // An alert's expression is empty while all is well, so its series are asked for by name.
    for alert in alerts {
        prometheus.query(&alert);
        let words = alert.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        for name in words.filter(|word| word.starts_with("aliquot_")) {
            value(name);
        }
    }
    prometheus.lint_targets();
}

//! Every YAML block of the manual. What a block holds decides how it is run.

use std::fs;

use aliquot_api::API_VERSION;
use aliquot_dialect::Dialects;
use aliquot_e2e::{Namespace, Node, Undo, aliquot, kubectl, yaml};
use serde_json::Value;

use super::Page;
use crate::assert_mentions;
use crate::examples::{self, with_file};
use crate::helm::{CHART, helm};

/// Runs a block on an idle cluster, and checks its effect.
type Rule = fn(&[Node], &str);

#[test]
fn a_rule_covers_every_manifest() {
    assert!(!manifests().is_empty());
}

#[test]
#[ignore = "needs a cluster"]
fn every_manifest_takes_effect() {
    let nodes = Node::lease_all();
    for (text, rule) in manifests() {
        eprintln!("Running:\n{text}");
        rule(&nodes, &text);
    }
}

/// The manual's DeviceTaintRule. Not every cluster serves those, so the test of taints runs it.
pub fn taint_rule() -> Value {
    let mut all = manifests().into_iter().map(|(text, _)| text);
    let rule = all.find(|text| text.contains("kind: DeviceTaintRule"));
    yaml(&rule.expect("the manual has one"))
}

fn manifests() -> Vec<(String, Rule)> {
    let mut manifests = Vec::new();
    for page in Page::all() {
        for block in page.blocks() {
            // A manifest in a block of another language would otherwise go untested.
            if ["yaml", "yml"].contains(&&*block.language) || block.text.contains("apiVersion:") {
                let (path, text) = (page.path.display(), block.text);
                let Some(rule) = rule_for(&page, &text) else {
                    panic!("no rule runs this block of {path}; make it a whole manifest:\n{text}");
                };
                manifests.push((text, rule));
            }
        }
    }
    manifests
}

fn rule_for(page: &Page, text: &str) -> Option<Rule> {
    let objects = serde_saphyr::from_multiple::<Value>(text).ok()?;
    let last = objects.last()?;
    match (last["apiVersion"].as_str(), last["kind"].as_str()) {
        (Some(API_VERSION), Some("GpuConfig")) => Some(gpu_config),
        (Some(API_VERSION), Some("AliquotConfig")) => Some(cluster_config),
        (_, Some(_)) if page.path.ends_with("migrating.md") => Some(input_for_convert),
        (_, Some("Pod" | "Deployment" | "GpuBudget")) => Some(workload_or_budget),
        (_, Some("DeviceTaintRule")) => Some(|_, text| assert_eq!(yaml(text), taint_rule())),
        (None, None) if are_chart_values(last) => Some(chart_values),
        _ => None,
    }
}

fn are_chart_values(values: &Value) -> bool {
    let known = yaml(&fs::read_to_string(format!("{CHART}/values.yaml")).expect("it is readable"));
    (values.as_object()).is_some_and(|values| values.keys().all(|key| known.get(key).is_some()))
}

fn workload_or_budget(nodes: &[Node], text: &str) {
    examples::run(&nodes[0].namespace(), text);
}

fn input_for_convert(nodes: &[Node], text: &str) {
    let converted = with_file(text, |file| aliquot(&format!("convert -f {file}")));
    assert!(converted.succeeded, "{}", converted.stderr);
    assert_mentions(&converted.stdout, &["gpu.aliquot.dev"]);
    workload_or_budget(nodes, &converted.stdout);
}

fn gpu_config(nodes: &[Node], text: &str) {
    let (node, config) = (&nodes[0], yaml(text));
    let namespace = node.namespace();
    let seen = namespace.pod("a").gpu(text).start().probe().remove(0);

    let asks_for = |field| config.get(field).is_some();
    let request = node.grants().remove(0).requests.remove(0);
    assert_eq!(request.is_mig(), asks_for("mig"));
    assert_eq!(seen.mps, config["sharing"]["strategy"] == "MPS");
    assert_eq!(
        seen.total_mib < node.gpus()[0].bookable_memory.as_mib(),
        ["memory", "compute", "mig"].into_iter().any(asks_for)
    );
}

fn cluster_config(nodes: &[Node], text: &str) {
    with_file(text, |file| kubectl(&["create", "--filename", file]));
    let _config = Undo::new(|| drop(kubectl(&["delete", "aliquotconfig", "default"])));

    let spec = &yaml(text)["spec"];
    let namespace = Namespace::on(nodes);
    let pods = ["a", "b"].map(|name| namespace.pod(name).gpu("{memory: 1Gi}").start());
    if spec["placement"]["node"] == "Spread" {
        assert_ne!(pods[0].node(), pods[1].node());
    }
    for grant in nodes.iter().flat_map(Node::grants) {
        let is_managed = grant.requests[0].is_managed();
        assert_eq!(is_managed, spec["managedMemory"]["enabled"] == true);
    }
}

/// The values have to change what the chart renders, to something that the API server accepts.
fn chart_values(_: &[Node], text: &str) {
    let installed = helm(&["get", "values", "aliquot", "--output=json"]).expect("it is installed");
    let render = |values: &str| {
        let chart = ["template", "aliquot", CHART, "--no-hooks"];
        let rendered = with_file(&installed, |installed| {
            with_file(values, |values| {
                helm(&[&chart[..], &["--values", installed, "--values", values]].concat())
            })
        });
        rendered.expect("the chart renders")
    };
    let rendered = render(text);
    assert!(rendered != render("{}"), "the values change nothing");
    let apply = ["apply", "--server-side", "--force-conflicts"];
    with_file(&rendered, |file| {
        kubectl(&[&apply[..], &["--dry-run=server", "--filename", file]].concat())
    });
    // The chart passes these on unread.
    if let Some(dialects) = yaml(text).get("dialects") {
        Dialects::new(dialects).expect("the controller can read them");
    }
}

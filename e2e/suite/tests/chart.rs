//! What Helm makes of the chart's values. These need `make tools`, but no cluster.

use std::process::Command;
use std::{env, fs};

use aliquot_e2e::yaml;
use serde_json::{Value, json};

const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

fn chart_file(name: &str) -> Value {
    let path = format!("{REPOSITORY}/deploy/helm/aliquot/{name}");
    yaml(&fs::read_to_string(path).expect("the chart has this file"))
}

/// The objects, or why Helm refuses the values.
fn render(values: &Value) -> Result<Vec<Value>, String> {
    let cache = env::var("CACHE_DIR").unwrap_or(format!("{REPOSITORY}/.cache"));
    let file = tempfile::NamedTempFile::new().expect("there is a temporary directory");
    fs::write(&file, values.to_string()).expect("it can be written");
    let mut helm = Command::new(format!("{cache}/tools/bin/helm"));
    helm.args(["template", "deploy/helm/aliquot", "--values"]);
    let output = helm.arg(file.path()).current_dir(REPOSITORY).output();
    let output = output.expect("`make tools` has fetched helm");
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into());
    }
    let rendered = String::from_utf8_lossy(&output.stdout);
    Ok(rendered.split("\n---\n").map(yaml).collect())
}

#[test]
fn the_chart_and_its_image_have_the_crates_version() {
    let version = env!("CARGO_PKG_VERSION");
    let chart = chart_file("Chart.yaml");
    assert_eq!([&chart["version"], &chart["appVersion"]], [version; 2]);
    let objects = json!(render(&json!({})).unwrap()).to_string();
    assert!(objects.contains(&format!("\"localhost/aliquot:{version}\"")));
}

#[test]
fn a_typo_or_a_wrong_type_is_refused_by_name() {
    for (values, named) in [
        ("driverroot: /", "'driverroot'"),
        ("driverRoot: run/nvidia/driver", "/driverRoot"),
        ("driverRoot: null", "'driverRoot'"),
        ("logLevel: verbose", "/logLevel"),
        ("image: {tag: 1.10}", "/image/tag"),
        ("image: {pullSecrets: [{name: a}]}", "/image/pullSecrets/0"),
        ("controller: {replicas: two}", "/controller/replicas"),
        ("controller: {resources: {limit: {}}}", "'limit'"),
        ("admission: {enabled: 'false'}", "/admission/enabled"),
        ("mps: {lingerSeconds: 10s}", "/mps/lingerSeconds"),
        ("health: {fatalXids: 79}", "/health/fatalXids"),
        ("dialects: {hami: {memoryUnits: 2Mi}}", "'memoryUnits'"),
        ("dialects: {none: {count: a.com/gpu}}", "'none'"),
        ("security: {networkPolicy: {enable: true}}", "'enable'"),
    ] {
        let refusal = render(&yaml(values)).expect_err(values);
        assert!(refusal.contains(named), "{values}: {refusal}");
    }
}

#[test]
fn a_parent_charts_values_and_every_field_of_a_dialect_are_accepted() {
    let mut dialects = chart_file("dialects.yaml");
    dialects["hami"]["defaultMemory"] = Value::Null;
    dialects["own"] = yaml("{count: example.com/gpu, deviceClass: shared}");
    render(&json!({"global": {"any": 1}, "enabled": true, "dialects": dialects})).unwrap();
}

#[test]
fn values_that_look_like_yaml_stay_text() {
    let objects = |text: &str| {
        let labels = json!({text: text});
        let values = json!({
            "image": {"repository": text, "tag": text, "pullSecrets": [text]},
            "driverRoot": text,
            "defaultClass": {"annotations": labels},
            "controller": {"nodeSelector": labels, "tolerations": [{"key": text}]},
            "admission": {"otherClasses": [text]},
            "dialects": {"own": {"count": text, "migPrefix": text}},
            "kubeletPlugin": {"kubeletRoot": text, "cdiDir": text},
            "monitoring": {
                "podMonitor": {"enabled": true, "labels": labels, "interval": text},
                "dashboard": {"enabled": true, "labels": labels, "namespace": text},
            },
        });
        json!(render(&values).unwrap()).to_string()
    };
    let escaped = |text: &str| json!(text).to_string().trim_matches('"').to_owned();

    let text = "/a\": b, 'c' #{{ d }}\n---\n- e\\f";
    // Inside CEL and --dialects, it is escaped twice.
    let (once, twice) = (escaped(text), escaped(&escaped(text)));
    let undone = objects(text).replace(&twice, "/a").replace(&once, "/a");
    assert_eq!(undone, objects("/a"));
}

#[test]
fn aks_finds_no_webhook_to_edit_and_no_disruption_budget_to_refuse() {
    let objects = render(&json!({})).unwrap();
    assert!(!objects.iter().any(|it| it["kind"] == "PodDisruptionBudget"));
    let configurations = objects.iter().filter(|it| it["webhooks"].is_array());
    let marks =
        configurations.map(|it| &it["metadata"]["annotations"]["admissions.enforcer/disabled"]);
    assert_eq!(Vec::from_iter(marks), ["true"; 3]);
}

/// Nothing else keeps them from `kube-system`, or from the pods that would bring the webhook back.
#[test]
fn each_webhook_that_fails_closed_has_a_condition_on_what_it_is_sent() {
    let objects = render(&json!({})).unwrap();
    let webhooks = (objects.iter()).flat_map(|it| it["webhooks"].as_array().into_iter().flatten());
    for webhook in webhooks.filter(|it| it["failurePolicy"] != "Ignore") {
        // This one names the controller's account, and narrows next to nothing.
        let conditions = webhook["matchConditions"].as_array().into_iter().flatten();
        let conditions = conditions.filter(|it| it["name"] != "not-generated");
        let conditions = Value::from_iter(conditions.cloned()).to_string();
        let selectors = format!(
            "{}{}",
            webhook["namespaceSelector"], webhook["objectSelector"]
        );
        let is_chosen =
            selectors.contains("aliquot.dev/dialect") && conditions.contains("resources");
        assert!(
            is_chosen || conditions.contains("aliquot"),
            "{}",
            webhook["name"]
        );
    }
}

#[test]
fn an_unknown_key_on_a_node_is_only_warned_of() {
    let objects = render(&json!({})).unwrap();
    let bindings = objects.iter().map(|object| &object["spec"]);
    let bindings = bindings.filter(|spec| spec["policyName"] == "aliquot-known-keys");
    let actions = bindings.map(|spec| {
        let resources = &spec["matchResources"]["resourceRules"][0]["resources"];
        json!([spec["validationActions"], resources])
    });
    let expected = "[[[Deny], [namespaces, deviceclasses]], [[Warn], [nodes]]]";
    assert_eq!(Value::from_iter(actions), yaml(expected));
}

#[test]
fn a_pod_that_joins_claims_is_reviewed_again_when_it_loses_its_gates() {
    let objects = render(&json!({})).unwrap();
    let mut webhooks =
        (objects.iter()).flat_map(|it| it["webhooks"].as_array().into_iter().flatten());
    let joiners = webhooks.find(|it| it["clientConfig"]["service"]["path"] == "/joiners");
    let joiners = joiners.unwrap();
    assert_eq!(joiners["rules"][0]["operations"], yaml("[CREATE, UPDATE]"));
    let conditions = joiners["matchConditions"].to_string();
    assert!(conditions.contains("oldObject.spec.?schedulingGates"));
}

mod admitted;
mod annotations;
mod bookings;
mod classes;
mod containers;
mod kueue;
mod limits;
mod ranges;

use aliquot_dialect::{Dialects, InvalidPod, Translation};
use serde_json::{Value, json};

fn yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).expect("it is YAML")
}

fn container(name: &str, limits: &str) -> Value {
    json!({"name": name, "resources": {"limits": yaml(&format!("{{{limits}}}"))}})
}

/// A pod whose one container, `main`, has these limits.
fn pod(limits: &str) -> Value {
    json!({"metadata": {}, "spec": {"containers": [container("main", limits)]}})
}

fn try_translate(dialect: &str, pod: &Value) -> Result<Option<Translation>, InvalidPod> {
    let reference = json!({"name": "gpu", "resourceClaimTemplateName": "web"});
    Dialects::built_in().translate(pod, Some(dialect), &reference)
}

#[track_caller]
fn translate(dialect: &str, pod: &Value) -> Translation {
    let translation = try_translate(dialect, pod).expect("it is valid");
    translation.expect("it asks for a GPU")
}

#[track_caller]
fn assert_refused(dialect: &str, pod: &Value, reason: &str) {
    let refusal = try_translate(dialect, pod).expect_err("it is invalid");
    assert!(refusal.to_string().contains(reason), "{refusal}");
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Each request as its GpuConfig's fields, and its count if that is not one.
fn requests(claim: &Value) -> Value {
    let devices = &claim["devices"];
    let requests = items(&devices["requests"]).map(|request| {
        let config = items(&devices["config"]).find(|c| c["requests"][0] == request["name"]);
        let fields = config.and_then(|config| config["opaque"]["parameters"].as_object());
        let mut fields = fields.cloned().unwrap_or_default();
        fields.retain(|field, _| field != "apiVersion" && field != "kind");
        let count = request["exactly"].get("count").cloned();
        fields.extend(count.map(|count| ("count".to_owned(), count)));
        Value::from(fields)
    });
    requests.collect()
}

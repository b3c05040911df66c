//! What is written for a Job is admissible, by the rules of Kueue 0.19's `pkg/dra/claims.go`.

use serde_json::{Value, json};

use crate::{converted, object, objects, yaml};

const QUEUED: &str = "labels: {kueue.x-k8s.io/queue-name: gpus}";
const NAMES_TEMPLATE: &str = "{spec: {resourceClaims: [{name: gpu, resourceClaimTemplateName: t}],
    containers: [{name: main, resources: {claims: [{name: gpu}]}}]}}";
const HAMI: &str = "{metadata: {annotations: {nvidia.com/use-gputype: H100}}, spec: {containers:
    [{name: main, resources: {limits: {nvidia.com/gpu: 1, nvidia.com/gpumem: 3000}}}]}}";

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn workload(kind: &str, labels: &str, pod: &str) -> String {
    let spec = format!("spec: {{template: {pod}}}");
    object("batch/v1", kind, &format!("w, {labels}"), &spec)
}

/// A queued Job, and the template that it names.
fn job_with(devices: &str) -> String {
    let spec = format!("spec: {{spec: {{devices: {devices}}}}}");
    let template = object("resource.k8s.io/v1", "ResourceClaimTemplate", "t", &spec);
    template + &workload("Job", QUEUED, NAMES_TEMPLATE)
}

fn selecting(class: &str, expression: &str) -> String {
    let selectors = json!([{"cel": {"expression": expression}}]);
    let exactly = json!({"deviceClassName": class, "selectors": selectors});
    json!({"requests": [{"name": "gpu", "exactly": exactly}]}).to_string()
}

/// The `devices` of the one template in the result.
fn devices(text: &str) -> Value {
    let mut all = objects(text);
    all.retain(|object| object["kind"] == "ResourceClaimTemplate");
    assert_eq!(all.len(), 1);
    all[0]["spec"]["spec"]["devices"].clone()
}

/// Whether Kueue, with the worked configuration, counts each request.
fn is_admissible(devices: &Value) -> bool {
    let configuration = yaml(include_str!(
        "../../../../deploy/examples/kueue/configuration.yaml"
    ));
    items(&devices["requests"]).all(|request| {
        let exactly = &request["exactly"];
        let mappings = items(&configuration["resources"]["deviceClassMappings"]);
        let mut classes = mappings.flat_map(|mapping| items(&mapping["deviceClassNames"]));
        classes.any(|class| *class == exactly["deviceClassName"])
            && items(&exactly["selectors"]).count() == 0
            && exactly["allocationMode"] != "All"
            && exactly["adminAccess"] != true
    })
}

/// The fields of the result's one config. Kueue must admit the result.
#[track_caller]
fn config(text: &str) -> Value {
    let devices = devices(text);
    assert!(is_admissible(&devices), "{devices}");
    assert_eq!(items(&devices["config"]).count(), 1, "{devices}");
    assert_eq!(
        devices["config"][0]["requests"],
        json!([devices["requests"][0]["name"]])
    );
    let parameters = &devices["config"][0]["opaque"]["parameters"];
    aliquot_api::GpuConfig::parse(parameters).unwrap();
    let mut fields = parameters.as_object().unwrap().clone();
    fields.retain(|field, _| field != "apiVersion" && field != "kind");
    fields.into()
}

#[test]
fn selectors_move_to_the_config_of_what_kueue_may_queue_and_of_nothing_else() {
    let plain = devices(&workload("Deployment", "", HAMI));
    assert!(!is_admissible(&plain));
    let selectors = &plain["requests"][0]["exactly"]["selectors"];
    for (kind, labels) in [("Job", ""), ("RayJob", ""), ("Deployment", QUEUED)] {
        assert_eq!(
            config(&workload(kind, labels, HAMI)),
            json!({"memory": "3000Mi", "selectors": selectors})
        );
    }
}

#[test]
fn selectors_move_whichever_driver_the_template_was_for() {
    let brand = |driver| format!("device.attributes[\"{driver}\"].brand == \"Tesla\"");
    for driver in ["gpu.nvidia.com", "gpu.aliquot.dev"] {
        assert_eq!(
            config(&job_with(&selecting(driver, &brand(driver)))),
            json!({"selectors": [{"cel": {"expression": brand("gpu.aliquot.dev")}}]})
        );
    }
}

#[test]
fn a_choice_of_mig_profiles_moves_in_its_order() {
    let either = "device.attributes['gpu.nvidia.com'].profile in ['2g.20gb', '1g.20gb']";
    assert_eq!(
        config(&job_with(&selecting("mig.nvidia.com", either))),
        yaml("firstAvailable: [{mig: {profile: 2g.20gb}}, {mig: {profile: 1g.20gb}}]")
    );
}

#[test]
fn each_alternative_takes_its_own_selectors_along() {
    let pod = "{spec: {
        initContainers: [{name: init, resources: {limits: {nvidia.com/gpumem-percentage: 50}}}],
        containers: [{name: main, resources: {limits: {nvidia.com/gpumem: 10240}}}]}}";
    let plain = devices(&workload("Deployment", "", pod));
    let selectors = |at: usize| &plain["requests"][0]["firstAvailable"][at]["selectors"];
    assert_eq!(
        config(&workload("Job", QUEUED, pod)),
        json!({"firstAvailable": [
            {"memory": "50%", "selectors": selectors(0)},
            {"memory": "10Gi", "selectors": selectors(1)},
        ]})
    );
}

#[test]
fn what_cannot_move_stays_and_is_reported() {
    let class = "deviceClassName: gpu.nvidia.com";
    let alternatives = |second: &str| {
        format!(
            "requests: [{{name: gpu, firstAvailable: [{{name: a, {class}}}, {{name: b, {class}, {second}}}]}}]"
        )
    };
    let tie = "constraints: [{requests: [gpu/a], matchAttribute: gpu.nvidia.com/brand}]";
    let long = format!(
        "device.attributes['gpu.nvidia.com'].brand == '{}'",
        "x".repeat(10_150)
    );
    for (written, part) in [
        (
            format!("{{{}}}", alternatives("count: 2")),
            "firstAvailable",
        ),
        (format!("{{{}, {tie}}}", alternatives("")), "firstAvailable"),
        (selecting("gpu.nvidia.com", &long), "do not fit"),
        (
            format!("{{requests: [{{name: gpu, exactly: {{{class}, allocationMode: All}}}}]}}"),
            "allocationMode: All",
        ),
    ] {
        let text = job_with(&written);
        assert!(!is_admissible(&devices(&text)));
        let warnings = converted(&text).warnings;
        assert!(
            warnings[0].contains("Job w: Kueue will not admit"),
            "{warnings:?}"
        );
        assert!(warnings[0].contains(part), "{warnings:?}");
    }
}

#[test]
fn only_a_workload_that_names_its_queue_hears_of_kueue() {
    let mentions = |labels| {
        let warnings = converted(&workload("Job", labels, HAMI)).warnings.concat();
        warnings.contains("deviceClassMappings lists the class gpu.aliquot.dev")
    };
    assert_eq!([QUEUED, ""].map(mentions), [true, false]);
}

#[test]
fn selectors_move_for_any_class_that_the_input_shows_to_be_aliquots() {
    for (driver, moves) in [("gpu.aliquot.dev", true), ("nic.example.com", false)] {
        let selector = format!("{{cel: {{expression: device.driver == '{driver}'}}}}");
        let spec = format!("spec: {{selectors: [{selector}]}}");
        let class = object("resource.k8s.io/v1", "DeviceClass", "small-gpu", &spec);
        let text = class + &job_with(&selecting("small-gpu", "device.driver != ''"));
        assert_eq!(is_admissible(&devices(&text)), moves, "{driver}");
    }
}

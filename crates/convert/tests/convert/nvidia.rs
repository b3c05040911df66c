//! NVIDIA's current driver: versions, configs and constraints.

use serde_json::{Value, json};

use crate::{assert_refused, converted, object, objects, yaml};

pub const MPS: &str = "{strategy: MPS, mpsConfig: {defaultActiveThreadPercentage: 50}}";
pub const LONG: &str = "{strategy: TimeSlicing, timeSlicingConfig: {interval: Long}}";
pub const TWO: &str = "requests: [{name: a, deviceClassName: gpu.nvidia.com}, {name: b, deviceClassName: gpu.nvidia.com}]";

pub fn claim(devices: &str) -> String {
    let spec = format!("spec: {{devices: {{{devices}}}}}");
    object("resource.k8s.io/v1beta1", "ResourceClaim", "c", &spec)
}

pub fn entry(requests: &str, kind: &str, sharing: &str) -> String {
    let parameters =
        format!("{{apiVersion: resource.nvidia.com/v1beta1, kind: {kind}, sharing: {sharing}}}");
    format!("{{{requests} opaque: {{driver: gpu.nvidia.com, parameters: {parameters}}}}}")
}

/// Each entry's requests, and its parameters without their header.
pub fn configs(owner: &Value) -> Vec<(Value, Value)> {
    let read = |entry: &Value| {
        assert_eq!(entry["opaque"]["driver"], "gpu.aliquot.dev");
        let fields = entry["opaque"]["parameters"].as_object().unwrap().clone();
        (
            entry["requests"].clone(),
            fields.into_iter().skip(2).collect(),
        )
    };
    owner["config"]
        .as_array()
        .into_iter()
        .flatten()
        .map(read)
        .collect()
}

pub fn sharing(requests: Value, sharing: &str) -> (Value, Value) {
    (requests, json!({"sharing": yaml(sharing)}))
}

#[test]
fn every_version_becomes_v1() {
    let flat = "{name: a, deviceClassName: gpu.nvidia.com, count: 2}";
    let nested = "{name: a, exactly: {deviceClassName: gpu.nvidia.com, count: 2}}";
    let template = |version: &str, request: &str| {
        let spec = format!("spec: {{spec: {{devices: {{requests: [{request}]}}}}}}");
        object(
            &format!("resource.k8s.io/{version}"),
            "ResourceClaimTemplate",
            "t",
            &spec,
        )
    };
    let expected = yaml(&template(
        "v1",
        &nested.replace("nvidia.com", "aliquot.dev"),
    ));
    for (version, request) in [
        ("v1alpha3", flat),
        ("v1beta1", flat),
        ("v1beta2", nested),
        ("v1", nested),
    ] {
        assert_eq!(
            objects(&template(version, request)),
            std::slice::from_ref(&expected)
        );
    }
}

#[test]
fn a_request_takes_the_last_entry_that_fits_it_whole() {
    let entries = [
        entry("requests: [a],", "GpuConfig", MPS),
        entry("", "GpuConfig", LONG),
        entry("requests: [b],", "GpuConfig", MPS),
        entry("", "MigDeviceConfig", MPS),
    ];
    let text = claim(&format!("{TWO}, config: [{}]", entries.join(",")));
    let expected = [sharing(json!(["a"]), LONG), sharing(json!(["b"]), MPS)];
    assert_eq!(configs(&objects(&text)[0]["spec"]["devices"]), expected);
    assert_eq!(converted(&text).warnings.len(), 2);
}

#[test]
fn each_alternative_gets_the_config_of_its_kind() {
    let alternatives = "[{name: big, deviceClassName: gpu.nvidia.com}, {name: small, deviceClassName: mig.nvidia.com}]";
    let request = format!("{{name: a, deviceClassName: '', firstAvailable: {alternatives}}}");
    let text = claim(&format!(
        "requests: [{request}], config: [{}]",
        entry("", "GpuConfig", LONG)
    ));
    let devices = &objects(&text)[0]["spec"]["devices"];
    let alternatives = yaml(
        &alternatives
            .replace("mig.", "gpu.")
            .replace("nvidia.com", "aliquot.dev"),
    );
    assert_eq!(
        devices["requests"],
        json!([{"name": "a", "firstAvailable": alternatives}])
    );
    let small = (json!(["a/small"]), yaml("mig: {}"));
    assert_eq!(configs(devices), [sharing(json!(["a/big"]), LONG), small]);
}

#[test]
fn a_capacity_request_still_means_a_whole_gpu() {
    let request =
        "{name: a, deviceClassName: gpu.nvidia.com, capacity: {requests: {memory: 20Gi}}}";
    let devices = &objects(&claim(&format!("requests: [{request}]")))[0]["spec"]["devices"];
    let expression =
        r#"device.capacity["gpu.aliquot.dev"].memory.compareTo(quantity("20Gi")) >= 0"#;
    let exactly = json!({"deviceClassName": "gpu.aliquot.dev", "selectors": [{"cel": {"expression": expression}}]});
    assert_eq!(
        *devices,
        json!({"requests": [{"name": "a", "exactly": exactly}]})
    );
}

#[test]
fn a_claim_for_an_unknown_class_passes_with_a_warning() {
    let text = claim("requests: [{name: a, deviceClassName: nic.example.com}]");
    assert_eq!(objects(&text), [yaml(&text)]);
    assert!(converted(&text).warnings[0].contains(r#""nic.example.com" is not in the input"#));
}

#[test]
fn what_aliquot_cannot_express_is_named() {
    let with =
        |requests, kind, sharing| format!("{TWO}, config: [{}]", entry(requests, kind, sharing));
    let one = |fields| format!("requests: [{{name: a, deviceClassName: {fields}}}]");
    let by_index = "{strategy: MPS, mpsConfig: {defaultPerDevicePinnedMemoryLimit: {0: 1Gi}}}";
    let tie = ", constraints: [{matchAttribute: gpu.nvidia.com/parentUUID}]";
    for (devices, part) in [
        (
            one("vfio.gpu.nvidia.com"),
            "requests[0].deviceClassName: Aliquot does not pass GPUs through",
        ),
        (
            one("compute-domain-default-channel.nvidia.com"),
            "no IMEX channels",
        ),
        (
            one("mig.nvidia.com, allocationMode: All"),
            "requests[0].allocationMode: ",
        ),
        (
            one("mig.nvidia.com, count: 2") + tie,
            "constraints[0].matchAttribute: in Aliquot a count",
        ),
        (one("gpu.nvidia.com, count: many"), "count: invalid type"),
        (one("gpu.nvidia.com") + tie, r#"no attribute "parentUUID""#),
        (
            TWO.replacen("gpu.nvidia.com", "nic", 1),
            r#"the DeviceClass "nic" is not in the input"#,
        ),
        (
            with("", "VfioDeviceConfig", "null"),
            "config[0].opaque.parameters.kind: Aliquot does not",
        ),
        (
            with("requests: [a],", "MigDeviceConfig", MPS),
            r#"does not fit the devices of the request "a""#,
        ),
        (
            with("", "GpuConfig", "{strategy: Fast}"),
            r#"parameters: sharing.strategy: "Fast" is not"#,
        ),
        (
            with("", "GpuConfig", "null, memory: 1Gi"),
            "unknown field `memory`",
        ),
        (
            with("", "GpuConfig", by_index),
            "its keys count the GPUs of several requests",
        ),
    ] {
        assert_refused(&claim(&devices), part);
    }
    assert_refused(
        &object("resource.nvidia.com/v1beta1", "ComputeDomain", "d", ""),
        "no IMEX",
    );
}

#[test]
fn a_container_that_aliquot_would_refuse_is_named() {
    let spec = "spec: {resourceClaims: [{name: x, resourceClaimName: c}], containers: [{resources: {claims: [{name: x}]}}]}";
    let pod = object("v1", "Pod", "p", spec);
    let mps = format!("{TWO}, config: [{}]", entry("", "GpuConfig", MPS));
    let tied = TWO.replace("gpu.", "mig.")
        + ", constraints: [{matchAttribute: gpu.nvidia.com/parentUUID}]";
    for (devices, reason) in [
        (mps, "that names an MPS request"),
        (tied, "may not name two shares"),
    ] {
        let part = format!("Pod p: spec.containers[0].resources.claims: a container {reason}");
        assert_refused(&(claim(&devices) + &pod), &part);
    }
    assert_eq!(objects(&(claim(TWO) + &pod))[1], yaml(&pod));
}

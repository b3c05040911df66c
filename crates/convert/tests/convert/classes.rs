//! An admin's DeviceClasses for NVIDIA's current driver, and the claims that name them.

use aliquot_convert::Options;
use serde_json::{Value, json};

use crate::nvidia::{LONG, MPS, TWO, claim, configs, entry, sharing};
use crate::{assert_refused, attempt, object, objects, options, yaml};

const DEVICE: &str = "device.attributes['gpu.nvidia.com']";

fn class_of(name: &str, expression: &str, config: &str) -> String {
    let spec = format!(
        "spec: {{selectors: [{{cel: {{expression: {expression:?}}}}}], config: [{config}]}}"
    );
    object("resource.k8s.io/v1", "DeviceClass", name, &spec)
}

fn class(name: &str, sharing: &str) -> String {
    let expression = format!("device.driver == 'gpu.nvidia.com' && {DEVICE}.index == 1");
    class_of(name, &expression, &entry("", "GpuConfig", sharing))
}

#[test]
fn a_class_keeps_its_config_and_a_claim_that_replaces_it_leaves_the_class() {
    let requests = "requests: [{name: a, deviceClassName: mine}, {name: b, deviceClassName: mine}]";
    let claim = claim(&format!(
        "{requests}, config: [{}]",
        entry("requests: [b],", "GpuConfig", LONG)
    ));
    let objects = objects(&(claim + &class("mine", MPS)));
    let (devices, class) = (&objects[0]["spec"]["devices"], &objects[1]["spec"]);
    assert_eq!(configs(class), [sharing(Value::Null, MPS)]);
    assert_eq!(
        class["selectors"][0]["cel"]["expression"],
        r#"device.driver == "gpu.aliquot.dev""#
    );
    assert_eq!(
        devices["requests"][0]["exactly"],
        json!({"deviceClassName": "mine"})
    );
    let left = json!({"deviceClassName": "gpu.aliquot.dev", "selectors": [class["selectors"][1]]});
    assert_eq!(devices["requests"][1]["exactly"], left);
    assert_eq!(configs(devices), [sharing(json!(["b"]), LONG)]);
}

#[test]
fn nvidias_own_class_stays_its_own_and_its_limits_go_into_the_claims() {
    let class = class("gpu.nvidia.com", MPS);
    let objects = objects(&(class.clone() + &claim(TWO)));
    assert_eq!(objects[0], yaml(&class));
    assert_eq!(
        configs(&objects[1]["spec"]["devices"]),
        [sharing(Value::Null, MPS)]
    );
}

#[test]
fn a_class_of_mig_instances_may_use_mps() {
    let config = entry("", "MigDeviceConfig", MPS);
    let class = class_of("mine", &format!("{DEVICE}.type == 'mig'"), &config);
    let objects = objects(&(class + &claim("requests: [{name: a, deviceClassName: mine}]")));
    let fixed = json!({"mig": {}, "sharing": yaml(MPS)});
    assert_eq!(configs(&objects[0]["spec"]), [(Value::Null, fixed)]);
    assert_eq!(
        objects[1]["spec"]["devices"],
        yaml("requests: [{name: a, exactly: {deviceClassName: mine}}]")
    );
}

#[test]
fn a_claim_that_adds_what_its_class_would_refuse_leaves_the_class() {
    let large = "device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('9Gi')) >= 0";
    let sized = class_of("mine", &format!("{DEVICE}.type == 'mig' && {large}"), "");
    let profile = json!([{"cel": {"expression": format!("{DEVICE}.profile == '3g.40gb'")}}]);
    let naming = format!("requests: [{{name: a, deviceClassName: mine, selectors: {profile}}}]");

    let mps = |more| {
        format!("{{strategy: MPS, mpsConfig: {{defaultPinnedDeviceMemoryLimit: 2Gi, {more}}}}}")
    };
    let own = mps("defaultPerDevicePinnedMemoryLimit: {0: 4Gi}");
    let raising = format!(
        "requests: [{{name: a, deviceClassName: mine}}], config: [{}]",
        entry("", "GpuConfig", &own)
    );

    for (class, devices) in [(sized, naming), (class("mine", &mps("")), raising)] {
        let objects = objects(&(class + &claim(&devices)));
        let request = &objects[1]["spec"]["devices"]["requests"][0]["exactly"];
        assert_eq!(request["deviceClassName"], "gpu.aliquot.dev", "{devices}");
    }
}

#[test]
fn a_class_that_takes_another_drivers_devices_too_is_refused() {
    for expression in [
        "device.driver in ['gpu.nvidia.com', 'gpu.amd.com']",
        &format!("device.driver == 'gpu.amd.com' || {DEVICE}.index == 0"),
    ] {
        let part = r#"spec.selectors: they name the driver "gpu.amd.com" too"#;
        assert_refused(&class_of("any", expression, ""), part);
    }
}

#[test]
fn a_class_keeps_an_extended_resource_name_that_no_dialect_would_take_from_it() {
    let named = |name| {
        class("mine", MPS).replace(
            "spec: {",
            &format!("spec: {{extendedResourceName: {name}, "),
        )
    };
    let converted = objects(&named("example.com/gpu"));
    assert_eq!(
        converted[0]["spec"]["extendedResourceName"],
        "example.com/gpu"
    );
    assert_refused(&named("nvidia.com/gpu"), "a domain of your own");
}

#[test]
fn the_short_form_is_converted_with_its_strategy_and_never_without_its_class() {
    let options = Options {
        dialect: Some("aliquot".into()),
        ..options()
    };
    let convert = |more: &str| {
        let metadata = "a, annotations: {aliquot.dev/strategy: MPS}";
        let limits = format!("{{limits: {{aliquot.dev/gpu-memory: 1Gi, {more}}}}}");
        let spec = format!("spec: {{containers: [{{name: a, resources: {limits}}}]}}");
        attempt(&object("v1", "Pod", metadata, &spec), &options)
            .unwrap()
            .yaml
    };
    let alone = convert("cpu: 1");
    assert!(
        alone.contains(" strategy: MPS") && !alone.contains("aliquot.dev/strategy"),
        "{alone}"
    );
    assert!(!convert("example.com/gpu: 1").contains("ResourceClaimTemplate"));
}

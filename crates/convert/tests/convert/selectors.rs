//! NVIDIA's CEL. In these cases `@` stands for the driver's attributes, and `$` for its capacity.

use serde_json::{Value, json};

use crate::{assert_refused, object, objects, yaml};

fn spell(expression: &str, driver: &str) -> String {
    let [attributes, capacity] =
        ["attributes", "capacity"].map(|map| format!("device.{map}[{driver:?}]"));
    expression.replace('@', &attributes).replace('$', &capacity)
}

fn claim(class: &str, expression: &str) -> String {
    let selectors = json!([{"cel": {"expression": spell(expression, "gpu.nvidia.com")}}]);
    let request =
        json!({"name": "a", "exactly": {"deviceClassName": class, "selectors": selectors}});
    let spec = format!("spec: {{devices: {{requests: [{request}]}}}}");
    object("resource.k8s.io/v1", "ResourceClaim", "a", &spec)
}

#[track_caller]
fn devices(class: &str, expression: &str) -> Value {
    objects(&claim(class, expression))[0]["spec"]["devices"].clone()
}

fn expression(devices: &Value) -> &str {
    let selectors = &devices["requests"][0]["exactly"]["selectors"];
    selectors[0]["cel"]["expression"]
        .as_str()
        .unwrap_or_default()
}

#[test]
fn only_the_domain_changes() {
    for text in [
        r#"@.productName.lowerAscii().matches("^.*a100\\d\"") && (@.index == 0 || @.index == 2)"#,
        r#"@.productName != "device.attributes['gpu.nvidia.com'].type == 'mig'""#,
        r#"$.memory.compareTo(quantity("40Gi")) >= 0"#,
        r#"["A", "B"].exists(m, @.brand.contains(m)) ? !(@.index < 1) : @.index in [-1, 2]"#,
        r#"(@.index - (1 - 2)) * 3 % 2 == -(@.index + 1) || {"a": 1.0}["a"] > 0.5"#,
        r#"cel.bind(name, @.productName.trim(), size(bytes(name) + b'\xff') > 1 && 1u == 1u)"#,
        r#"device.attributes["resource.kubernetes.io"].?pcieRoot.orValue("") == "pci0""#,
    ] {
        let devices = devices("gpu.nvidia.com", text);
        assert_eq!(expression(&devices), spell(text, "gpu.aliquot.dev"));
    }
}

#[test]
fn other_spellings_are_understood() {
    for (written, expected) in [
        ("device.driver == 'gpu.nvidia.com' && @.type == 'gpu'", ""),
        (
            "@['brand'] == r'''a'''  // gpu.nvidia.com",
            r#"@.brand == "a""#,
        ),
        (
            "cel.bind(g, @, g.type != 'mig' && g.index == 1)",
            "@.index == 1",
        ),
        (
            "@.type == 'mig' || @.index == 1",
            r#""gpu" == "mig" || @.index == 1"#,
        ),
        (
            "has(@.brand) && @.?index.orValue(0) == 1",
            "true && optional.of(@.index).orValue(0) == 1",
        ),
    ] {
        let devices = devices("gpu.nvidia.com", written);
        assert_eq!(expression(&devices), spell(expected, "gpu.aliquot.dev"));
    }
}

#[test]
fn terms_about_a_mig_instance_become_its_config() {
    for (written, selector, config) in [
        (
            "'1g.5gb' == @.profile && @.parentUUID == 'GPU-1'",
            r#"@.uuid == "GPU-1""#,
            "mig: {profile: 1g.5gb}",
        ),
        ("@.type == 'mig'", "", "mig: {}"),
        (
            "$.memory.compareTo(quantity('10Gi')) >= 0",
            "",
            "{memory: 10Gi, mig: {}}",
        ),
        (
            "$.memory.isGreaterThan(quantity('10Gi'))",
            "",
            "{memory: 10241Mi, mig: {}}",
        ),
    ] {
        let devices = devices("mig.nvidia.com", written);
        assert_eq!(expression(&devices), spell(selector, "gpu.aliquot.dev"));
        assert_eq!(
            crate::nvidia::configs(&devices),
            [(Value::Null, yaml(config))]
        );
    }
}

#[test]
fn a_choice_of_profiles_becomes_alternatives() {
    let devices = devices(
        "mig.nvidia.com",
        "@.profile in ['1g.5gb'] || @.profile == '1g.5gb+me'",
    );
    let class = "deviceClassName: gpu.aliquot.dev";
    let requests = format!(
        "[{{name: a, firstAvailable: [{{name: 1g-5gb, {class}}}, {{name: 1g-5gb-me, {class}}}]}}]"
    );
    assert_eq!(devices["requests"], yaml(&requests));
    let configs = [
        (json!(["a/1g-5gb"]), yaml("mig: {profile: 1g.5gb}")),
        (json!(["a/1g-5gb-me"]), yaml("mig: {profile: 1g.5gb+me}")),
    ];
    assert_eq!(crate::nvidia::configs(&devices), configs);
}

#[test]
fn profiles_with_and_without_media_engines_get_different_names() {
    let devices = devices(
        "mig.nvidia.com",
        "@.profile in ['1g.24gb+me', '1g.24gb-me']",
    );
    let name = |at: usize| &devices["requests"][0]["firstAvailable"][at]["name"];
    assert_eq!([name(0), name(1)], ["1g-24gb-me", "1g-24gb-no-me"]);
}

#[test]
fn what_aliquot_cannot_select_by_is_named() {
    for (class, written, reason) in [
        (
            "gpu",
            "@.addressingMode == 'ATS'",
            r#"Aliquot's GPUs have no attribute "addressingMode""#,
        ),
        (
            "gpu",
            "true || has(@.minor)",
            r#"Aliquot's GPUs have no attribute "minor""#,
        ),
        (
            "gpu",
            "@.type == 'vfio'",
            r#"Aliquot has no devices of type "vfio""#,
        ),
        ("gpu", "@.profile == '1g.5gb'", "no device is both"),
        (
            "gpu",
            "@.exists(k, k == 'type')",
            "it uses a part of `device` as a whole",
        ),
        ("gpu", "@.index ==", "syntax error"),
        ("gpu", &"(".repeat(5000), "it is nested too deeply"),
        (
            "mig",
            "@.uuid == 'MIG-1'",
            "Aliquot makes MIG instances on demand",
        ),
        (
            "mig",
            "@.profile.startsWith('1g')",
            "Aliquot needs the profile by name",
        ),
        (
            "mig",
            "$.memory.isLessThan(quantity('9Gi'))",
            "Aliquot cannot select by the capacity",
        ),
    ] {
        let field = "in.yaml:2: ResourceClaim a: spec.devices.requests[0].exactly.selectors[0].cel.expression";
        assert_refused(
            &claim(&format!("{class}.nvidia.com"), written),
            &format!("{field}: {reason}"),
        );
    }
}

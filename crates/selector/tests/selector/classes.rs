use crate::fixture::selector;

#[test]
fn a_class_that_singles_out_our_gpus_is_ours() {
    for expression in [
        r#"device.driver == "gpu.aliquot.dev""#,
        r#"'gpu.aliquot.dev'==device["driver"]"#,
        r#"!(device.driver != r"gpu.aliquot.dev")"#,
        r#"device.driver in ["gpu.nvidia.com", "gpu.aliquot.dev"]"#,
        r#"device.driver.endsWith(".aliquot.dev")"#,
        r#"device.driver.matches("aliquot") && STANDARD.numaNode == 7"#,
        r#"cel.bind(d, device, d.driver == "gpu." + "aliquot.dev")"#,
        r#"device.driver == "gpu.aliquot.dev" && GPU.productName == "not made yet""#,
        r#"device.driver == "gpu.aliquot.dev" && GPU.misspelt == 1"#,
        r#"MEMORY.isGreaterThan(quantity("1Ti"))"#,
        "has(GPU.uuid)",
        "GPU.?index.orValue(0) == 0",
    ] {
        assert!(selector(expression).targets_aliquot(), "{expression}");
    }
}

#[test]
fn any_other_class_is_not() {
    for expression in [
        "true",
        "true // gpu.aliquot.dev",
        r#"device.driver != "gpu.aliquot.dev""#,
        r#"device.driver != "gpu.aliquot.dev" && STANDARD.numaNode == 0"#,
        r#"device.driver != "gpu.nvidia.com""#,
        r#"device.driver.startsWith("gpu.")"#,
        r#"device.driver == "gpu.aliquot.dev.example.com""#,
        r#"device.driver == "gpu.aliquot.dev" && false"#,
        r#"device.driver == "gpu.nvidia.com" && GPU.index == 0"#,
        r#"device.attributes["gpu.nvidia.com"].type == "gpu""#,
        r#"!("gpu.aliquot.dev" in device.attributes)"#,
        "STANDARD.numaNode == 0",
    ] {
        assert!(!selector(expression).targets_aliquot(), "{expression}");
    }
}

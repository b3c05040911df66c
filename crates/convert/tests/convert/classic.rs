//! NVIDIA's classic driver: references, selectors and ties.

use aliquot_convert::{Input, convert};
use serde_json::{Value, json};

use crate::nvidia::configs;
use crate::{assert_refused, converted, object, objects, options, yaml};

const GPU: &str = "GpuClaimParameters";
const MIG: &str = "MigDeviceClaimParameters";

fn parameters(kind: &str, metadata: &str, spec: &str) -> String {
    object(
        "gpu.resource.nvidia.com/v1alpha1",
        kind,
        metadata,
        &format!("spec: {{{spec}}}"),
    )
}

fn claim(metadata: &str, kind: &str, name: &str) -> String {
    let reference = format!("{{apiGroup: gpu.resource.nvidia.com, kind: {kind}, name: {name}}}");
    let spec = format!("spec: {{resourceClassName: gpu.nvidia.com, parametersRef: {reference}}}");
    object("resource.k8s.io/v1alpha2", "ResourceClaim", metadata, &spec)
}

fn both(name: &str, kind: &str, spec: &str) -> String {
    parameters(kind, name, spec) + &claim(name, kind, name)
}

#[test]
fn references_cross_files_but_not_namespaces() {
    let files = [
        claim("c, namespace: b", GPU, "p"),
        parameters(GPU, "p, namespace: a", "count: 2")
            + &parameters(GPU, "p, namespace: b", "count: 3"),
    ];
    let inputs = files.map(|text| Input {
        name: "in".into(),
        text,
    });
    let result = convert(&inputs, &options()).unwrap();
    assert_eq!(
        yaml(&result.yaml)["spec"]["devices"]["requests"][0]["exactly"]["count"],
        3
    );
    assert!(matches!(&result.warnings[..], [one] if one.starts_with("in:2: GpuClaimParameters p")));

    let elsewhere = claim("c, namespace: b", GPU, "p") + &parameters(GPU, "p", "");
    let part =
        r#"spec.parametersRef: the input has no GpuClaimParameters "p" in the namespace "b""#;
    assert_refused(&elsewhere, part);
}

#[test]
fn selectors_become_cel() {
    for (selector, expected) in [
        (
            "productName: '*A100*'",
            r#"@.productName.lowerAscii().contains("a100")"#,
        ),
        (
            r#"brand: 'a.*")'"#,
            r#"@.brand.lowerAscii().matches("a\\..*\"\\)")"#,
        ),
        (
            "driverVersion: {value: 535.104.05, operator: LessThan}",
            r#"@.driverVersion.compareTo(semver("535.104.5")) < 0"#,
        ),
        (
            "memory: {value: 16G, operator: GreaterThanOrEqualTo}",
            r#"device.capacity["gpu.aliquot.dev"].memory.compareTo(quantity("16G")) >= 0"#,
        ),
        (
            "andExpression: [{uuid: u}, {orExpression: [{index: 0}, {index: 2}]}, \
             {orExpression: [{migEnabled: true}, {migEnabled: false}]}]",
            r#"@.uuid == "u" && (@.index == 0 || @.index == 2)"#,
        ),
    ] {
        let claim = &objects(&both("a", GPU, &format!("selector: {{{selector}}}")))[0];
        let selectors = &claim["spec"]["devices"]["requests"][0]["exactly"]["selectors"];
        let expected = expected.replace('@', r#"device.attributes["gpu.aliquot.dev"]"#);
        assert_eq!(*selectors, json!([{"cel": {"expression": expected}}]));
    }
}

#[test]
fn the_oldest_mps_fields_keep_their_limits() {
    let old = "sharing: {strategy: MPS, mpsConfig: {activeThreadPercentage: 20, pinnedDeviceMemoryLimit: {0: 1Gi}}}";
    let new = "sharing: {strategy: MPS, mpsConfig: \
        {defaultActiveThreadPercentage: 20, defaultPerDevicePinnedMemoryLimit: {0: 1Gi}}}";
    let claim = &objects(&both("a", GPU, old))[0];
    assert_eq!(
        configs(&claim["spec"]["devices"]),
        [(Value::Null, yaml(new))]
    );
}

#[test]
fn tied_resource_claims_become_their_gpus_claim() {
    let spec = "spec: {resourceClaims: [{name: mine, source: {resourceClaimName: b}}], \
        containers: [{resources: {claims: [{name: mine}]}}]}";
    let text = [
        both("gpu", GPU, "selector: {migEnabled: true}"),
        both("a", MIG, "profile: 1g.5gb, gpuClaimName: gpu"),
        both("b", MIG, "profile: 2g.10gb, gpuClaimName: gpu"),
        object("v1", "Pod", "p", spec),
    ];
    let [claim, pod] = &objects(&text.concat())[..] else {
        panic!("{}", converted(&text.concat()).yaml);
    };
    let devices = &claim["spec"]["devices"];
    assert_eq!(
        configs(devices)[1],
        (json!(["b"]), yaml("mig: {profile: 2g.10gb}"))
    );
    assert_eq!(
        devices["constraints"],
        yaml("[{matchAttribute: gpu.aliquot.dev/uuid}]")
    );
    let expected = "{resourceClaims: [{name: mine, resourceClaimName: gpu}], \
        containers: [{resources: {claims: [{name: mine, request: b}]}}]}";
    assert_eq!(pod["spec"], yaml(expected));
}

#[test]
fn a_container_may_not_name_two_instances_that_templates_tie_to_one_gpu() {
    let text = include_str!("../manifests/classic-mig.yaml")
        .replace("[{name: large}]", "[{name: large}, {name: small}]");
    let part = "spec.containers[1].resources.claims: a container may not name two shares";
    assert_refused(&text, part);
}

#[test]
fn a_tied_claims_name_must_make_a_requests_name() {
    let gpu = both("gpu", GPU, "selector: {migEnabled: true}");
    let tied = |name: &str| both(name, MIG, "profile: 1g.5gb, gpuClaimName: gpu");
    for members in [tied("a.b") + &tied("a-b"), tied(&"a".repeat(64))] {
        assert_refused(&(gpu.clone() + &members), "cannot be a request's name");
    }
}

#[test]
fn what_aliquot_cannot_express_is_named() {
    for (text, part) in [
        (
            both("a", GPU, "selector: {migEnabled: true}"),
            "no MIG claim is tied to it",
        ),
        (
            both("a", GPU, "selector: {}"),
            "GpuClaimParameters a: spec.selector: ",
        ),
        (
            both("a", GPU, "selector: {colour: red}"),
            "unknown variant `colour`",
        ),
        (
            both(
                "a",
                GPU,
                "selector: {driverVersion: {value: 550.90, operator: Equals}}",
            ),
            "put it in quotes",
        ),
        (both("a", GPU, "count: 0"), "spec.count: 0 is not between"),
        (
            both(
                "a",
                GPU,
                "sharing: {strategy: MPS, mpsConfig: {maxConnections: 2}}",
            ),
            "maxConnections",
        ),
        (
            both("a", MIG, "profile: 1g.5gb, gpuClaimName: gone"),
            r#"ties it to "gone""#,
        ),
        (
            both("a", "ComputeInstanceClaimParameters", "profile: 1c.2g.10gb"),
            "compute instances",
        ),
        (
            parameters("DeviceClassParameters", "a", "sharable: false"),
            "spec.sharable",
        ),
        (
            both("a", GPU, "").replace("gpu.nvidia.com", "mine"),
            r#"no ResourceClass "mine""#,
        ),
    ] {
        assert_refused(&text, part);
    }
}

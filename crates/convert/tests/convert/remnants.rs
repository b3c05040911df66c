//! What a pod has of its old system beside its limits. Nothing is dropped or kept without a warning.

use aliquot_convert::Options;
use aliquot_dialect::Dialects;
use serde_json::{Value, json};

use crate::nvidia::configs;
use crate::{assert_refused, attempt, converted, object, objects, options, yaml};

const SHARE: &str = "resources: {limits: {nvidia.com/gpumem: 1024}}";

/// Each part is some fields of a YAML map, or none.
fn pod(metadata: &str, spec: &str, container: &str) -> String {
    let spec = format!("spec: {{containers: [{{name: main, {container}}}], {spec}}}");
    object("v1", "Pod", &format!("p, {metadata}"), &spec)
}

fn with_env(env: &str) -> String {
    pod("", "", &format!("{SHARE}, env: [{env}]"))
}

fn required(terms: &str) -> String {
    let terms = format!("{{nodeSelectorTerms: [{terms}]}}");
    format!(
        "affinity: {{nodeAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: {terms}}}}}"
    )
}

/// The converted pod, and its warnings as one text.
fn outcome(text: &str) -> (Value, String) {
    let pod = objects(text).pop().unwrap();
    (pod, converted(text).warnings.join("\n"))
}

fn devices(text: &str) -> Value {
    objects(text)[0]["spec"]["spec"]["devices"].take()
}

#[test]
fn what_only_served_the_old_system_is_removed_with_a_word() {
    let (plain, _) = outcome(&pod("", "", SHARE));
    let spec = |fields: &str| pod("", fields, SHARE);
    let old = "{matchExpressions: [{key: gpu, operator: In, values: ['on']}]}";
    let other = "{matchExpressions: [{key: zone, operator: Exists}]}";
    let preferred = format!(
        "affinity: {{nodeAffinity: {{preferredDuringSchedulingIgnoredDuringExecution: \
         [{{weight: 1, preference: {old}}}]}}}}"
    );
    for (text, named) in [
        (spec("nodeSelector: {gpu: 'on'}"), "nodeSelector.gpu: "),
        (spec("nodeSelector: {gpu: on}"), "nodeSelector.gpu: "),
        (spec("nodeSelector: {gpushare: 'true'}"), "gpushare"),
        (spec("nodeSelector: {nvidia.com/mps.capable: a}"), "replica"),
        (spec(&required(old)), "Execution: gpu: "),
        (spec(&required(&format!("{other}, {old}"))), ": gpu: "),
        (spec(&preferred), "preferredDuring"),
        (spec("runtimeClassName: nvidia"), "runtimeClassName"),
        (spec("schedulerName: hami-scheduler"), "hami-scheduler"),
        (with_env("{name: LIBCUDA_LOG_LEVEL, value: '4'}"), "LOG_"),
        (with_env("{name: NVSHARE_DEBUG, value: '1'}"), "NVSHARE"),
        (with_env("{name: CUDA_DISABLE_CONTROL}"), "always hold"),
        (
            with_env("{name: NVIDIA_VISIBLE_DEVICES, value: all}"),
            "VIS",
        ),
        (with_env("{name: LD_PRELOAD, value: /a/libvgpu.so}"), "LD_"),
        (pod("labels: {hami.io/webhook: a}", "", SHARE), "webhook"),
        (
            pod("annotations: {scheduling.k8s.io/group-name: a}", "", SHARE),
            "group-name",
        ),
    ] {
        let (pod, warnings) = outcome(&text);
        assert_eq!(pod, plain, "{text}");
        assert!(warnings.contains(named), "{text}: {warnings}");
    }
}

#[test]
fn what_may_still_be_needed_is_kept_with_its_fix() {
    let spec = |fields: &str| pod("", fields, SHARE);
    let read = "{name: CUDA_TASK_PRIORITY, value: '1'}, {name: A, value: $(CUDA_TASK_PRIORITY)}";
    let unconverted = "env: [{name: NVIDIA_VISIBLE_DEVICES, value: all}]";
    let defaults = "spec: {limits: [{type: Container, default: {nvidia.com/gpumem: 1}}]}";
    for (text, kept, fix) in [
        (
            spec("nodeSelector: {nvidia.com/gpu.family: ampere}"),
            "ampere",
            "keep GPU Feature Discovery",
        ),
        (spec("runtimeClassName: kata-gpu"), "kata-gpu", "remove it"),
        (spec("schedulerName: kai-scheduler"), "kai-", "remove this"),
        (
            spec("tolerations: [{key: hami.io/a}]"),
            "hami.io/a",
            "taint",
        ),
        (
            spec("volumes: [{name: a, hostPath: {path: /tmp/vgpulock}}]"),
            "vgpulock",
            "remove the volume",
        ),
        (with_env(read), "'1'", "$() refers"),
        (
            with_env("{name: LD_PRELOAD, value: 'libvgpu.so:b.so'}"),
            r#""value":"b.so""#,
            "taken out",
        ),
        (
            pod("annotations: {volcano.sh/vgpu-mode: mig}", "", SHARE),
            "vgpu-mode",
            "--dialect",
        ),
        (
            pod("", "nodeSelector: {gpushare: a}", ""),
            "gpushare",
            "before that system goes",
        ),
        (pod("", "", unconverted), "VISIBLE", "aliquot.dev/gpu: 1"),
        (
            object("v1", "LimitRange", "l", defaults),
            "gpumem",
            "GpuBudget",
        ),
    ] {
        let (pod, warnings) = outcome(&text);
        assert!(pod.to_string().contains(&kept.replace('\'', "\"")), "{pod}");
        assert!(warnings.contains(fix), "{text}: {warnings}");
    }
}

#[test]
fn what_is_not_the_old_systems_stays_as_it_is() {
    let rule = "{key: zone, operator: Exists}";
    let both = format!("{{matchExpressions: [{{key: gpushare, operator: Exists}}, {rule}]}}");
    let fields = "nodeSelector: {gpu: large}, runtimeClassName: gvisor";
    let env = "env: [{name: NVIDIA_VISIBLE_DEVICES, value: void}]";
    let text = |term: &str| {
        let spec = format!("{fields}, {}", required(term));
        pod("", &spec, &format!("{SHARE}, {env}"))
    };
    let (pod, _) = outcome(&text(&both));
    let expected = yaml(&text(&format!("{{matchExpressions: [{rule}]}}")));
    for field in [
        "nodeSelector",
        "runtimeClassName",
        "affinity",
        "containers/0/env",
    ] {
        let pointer = format!("/spec/{field}");
        assert_eq!(pod.pointer(&pointer), expected.pointer(&pointer));
    }
}

#[test]
fn a_variable_that_set_a_limit_is_refused() {
    let limit = with_env("{name: CUDA_DEVICE_MEMORY_LIMIT_0, value: 512m}");
    assert_refused(
        &limit,
        "env.CUDA_DEVICE_MEMORY_LIMIT_0: Aliquot does not read",
    );
    let unmanaged = with_env("{name: NVSHARE_MANAGED_MEMORY, value: '0'}");
    assert_refused(&unmanaged, "a share needs a size");
}

#[test]
fn a_nodes_model_becomes_a_selector() {
    let selecting = |value| {
        let spec = format!("nodeSelector: {{nvidia.com/gpu.product: {value}}}");
        pod("", &spec, SHARE)
    };
    let text = selecting("Tesla-T4-SHARED");
    let selector = &devices(&text)["requests"][0]["exactly"]["selectors"][0];
    let expression = selector["cel"]["expression"].as_str().unwrap();
    assert!(expression.ends_with(r#"in ["Tesla-T4"]"#), "{expression}");
    assert_eq!(outcome(&text).0["spec"]["nodeSelector"], Value::Null);
    assert_refused(&selecting("A100-MIG-1g.5gb"), "nvidia.com/mig-1g.5gb");
}

#[test]
fn a_pod_still_gets_past_the_taint_that_its_limit_got_it_past() {
    let whole = "resources: {limits: {nvidia.com/gpu: 1}}";
    let tolerations = |spec| outcome(&pod("", spec, whole)).0["spec"]["tolerations"].take();
    assert_eq!(tolerations("")[0]["key"], "nvidia.com/gpu");
    let own = tolerations("tolerations: [{key: nvidia.com/gpu, value: a}]");
    assert_eq!(own, json!([{"key": "nvidia.com/gpu", "value": "a"}]));
}

#[test]
fn a_pod_with_a_claim_for_nvidias_driver_or_the_short_form_is_cleared_too() {
    let request = "{name: gpu, exactly: {deviceClassName: gpu.nvidia.com}}";
    let spec = format!("spec: {{devices: {{requests: [{request}]}}}}");
    let claim = object("resource.k8s.io/v1", "ResourceClaim", "c", &spec);
    let spec = "runtimeClassName: nvidia, resourceClaims: [{name: a, resourceClaimName: c}]";
    let short = "resources: {limits: {aliquot.dev/gpu: 1}}";
    for text in [
        claim + &pod("", spec, ""),
        pod("", "runtimeClassName: nvidia", short),
    ] {
        assert_eq!(outcome(&text).0["spec"]["runtimeClassName"], Value::Null);
    }
}

#[test]
fn kais_annotations_become_a_claim() {
    let kai = |annotations: &str| {
        let spec = "schedulerName: kai-scheduler, initContainers: [{name: first}]";
        pod(&format!("annotations: {{{annotations}}}"), spec, "")
    };
    for (annotations, config) in [
        ("gpu-fraction: '0.125'", "{memory: 12.5%}"),
        ("gpu-fraction: 0.29", "{memory: 29%}"),
        (
            "gpu-memory: '2048', mps: 'true'",
            "{memory: 2Gi, sharing: {strategy: MPS}}",
        ),
    ] {
        let found = &devices(&kai(annotations))["config"][0]["opaque"]["parameters"];
        for (field, value) in yaml(config).as_object().unwrap() {
            assert_eq!(found[field], *value, "{annotations}");
        }
    }
    let text = kai("gpu-fraction: '.5', gpu-fraction-num-devices: '2', \
         gpu-fraction-container-name: first");
    assert_eq!(devices(&text)["requests"][0]["exactly"]["count"], 2);
    let spec = &outcome(&text).0["spec"];
    assert_eq!(spec["containers"], json!([{"name": "main"}]));
    assert_eq!(spec["initContainers"][0]["env"][0]["name"], "GPU_PORTION");

    for (annotations, part) in [
        ("gpu-fraction: '1'", "between 0 and 1"),
        ("gpu-fraction: '0'", "between 0 and 1"),
        ("gpu-fraction: '0,5'", "between 0 and 1"),
        ("gpu-memory: '9', mps: 'Yes'", "true or false"),
        ("gpu-memory: 4Gi", "whole number of MiB"),
        ("gpu-memory: '9', gpu-fraction: '.5'", "not both"),
        (
            "gpu-memory: '9', gpu-fraction-num-devices: '0'",
            "from 1 to",
        ),
        ("gpu-memory: '9', gpu-fraction-container-name: x", "no such"),
    ] {
        assert_refused(&kai(annotations), part);
    }
    let both = pod("annotations: {gpu-fraction: '.5'}", "", SHARE);
    assert_refused(&both, "also has the limit nvidia.com/gpumem");
}

#[test]
fn a_replica_is_served_once_its_size_is_known() {
    let text = pod("", "", "resources: {limits: {nvidia.com/gpu.shared: 1}}");
    assert_refused(&text, "nvidia.replicas=4");
    let options = Options {
        dialects: Dialects::new(&json!({"nvidia": {"replicas": 8}})).unwrap(),
        ..options()
    };
    let result = attempt(&text, &options).unwrap().yaml;
    let objects: Vec<Value> = serde_saphyr::from_multiple(&result).unwrap();
    let devices = &objects[0]["spec"]["spec"]["devices"];
    assert_eq!(configs(devices)[0].1["memory"], "12.5%");
}

#[test]
fn a_nodes_model_selects_in_each_alternative() {
    let spec = "nodeSelector: {nvidia.com/gpu.product: Tesla-T4}, initContainers: \
        [{name: init, resources: {limits: {nvidia.com/gpumem-percentage: 50}}}]";
    let request = &devices(&pod("", spec, SHARE))["requests"][0];
    assert_eq!(request["exactly"], Value::Null);
    for alternative in request["firstAvailable"].as_array().unwrap() {
        assert!(alternative["selectors"].to_string().contains("Tesla-T4"));
    }
}

//! Pods of several containers, and what stays of a pod.

use aliquot_dialect::Dialects;
use serde_json::{Value, json};

use crate::{assert_refused, container, items, pod, requests, translate, yaml};

/// Each container is a role and its limits. Returns the requests, and who holds which.
fn plan(dialect: &str, containers: &[(&str, &str)]) -> (Value, Vec<String>) {
    let (mut init, mut main) = (Vec::new(), Vec::new());
    for (role, limits) in containers {
        let mut container = container(role, limits);
        if *role == "sidecar" {
            container["restartPolicy"] = "Always".into();
        }
        if *role == "main" {
            &mut main
        } else {
            &mut init
        }
        .push(container);
    }
    let pod = json!({"spec": {"containers": main, "initContainers": init}});
    let translation = translate(dialect, &pod);
    let spec = &translation.pod["spec"];
    let held = items(&spec["initContainers"]).chain(items(&spec["containers"]));
    let held = held.map(|container| {
        let claims = items(&container["resources"]["claims"]);
        let names = claims.filter_map(|claim| claim["request"].as_str()?.strip_prefix("gpu-"));
        names.collect()
    });
    (requests(&translation.claim), held.collect())
}

#[test]
fn init_containers_borrow_whole_gpus_and_get_their_own_count() {
    let (requests, held) = plan(
        "nvidia",
        &[
            ("sidecar", "nvidia.com/gpu: 1"),
            ("init", "nvidia.com/gpu: 1"),
            ("init", "nvidia.com/gpu: 7"),
            ("main", "nvidia.com/gpu: 4"),
        ],
    );
    assert_eq!(requests, yaml("[{}, {}, {count: 3}, {count: 3}]"));
    assert_eq!(held, ["0", "1", "123", "12"]);
}

#[test]
fn an_init_container_borrows_only_a_main_share_that_is_enough() {
    let (requests, held) = plan(
        "aliquot",
        &[
            ("sidecar", "aliquot.dev/gpu-memory: 8Gi"),
            ("init", "aliquot.dev/gpu-memory: 1Gi"),
            ("init", "aliquot.dev/gpu-memory: 4Gi"),
            ("main", "aliquot.dev/gpu-memory: 2Gi"),
            ("main", "aliquot.dev/gpu-memory: 2Gi"),
            ("main", "cpu: 1"),
        ],
    );
    let sizes = "[{memory: 8Gi}, {memory: 2Gi}, {memory: 2Gi}, {memory: 4Gi}]";
    assert_eq!(requests, yaml(sizes));
    assert_eq!(held, ["0", "1", "3", "1", "2", ""]);
}

#[test]
fn gpushare_keeps_a_pod_on_one_gpu_and_sets_its_variables() {
    let containers = ["aliyun.com/gpu-mem: 2", "aliyun.com/gpu-mem: 3"];
    let containers = containers.map(|limits| container("main", limits));
    let translation = translate("gpushare", &json!({"spec": {"containers": containers}}));
    assert_eq!(
        translation.claim["devices"]["constraints"],
        yaml("[{requests: [gpu-0, gpu-1], matchAttribute: gpu.aliquot.dev/uuid}]")
    );
    let env = &translation.pod["spec"]["containers"][1]["env"];
    let value = |name: &str| &items(env).find(|v| v["name"] == name).unwrap()["value"];
    assert_eq!(value("ALIYUN_COM_GPU_MEM_CONTAINER"), "3");
    assert_eq!(value("ALIYUN_COM_GPU_MEM_POD"), "5");
    assert_eq!(value("ALIYUN_COM_GPU_MEM_DEV"), "3");
}

#[test]
fn a_variable_can_hold_the_cards_size_in_the_dialects_unit() {
    for (unit, annotation) in [("1Gi", "gpu-total-gib"), ("1Mi", "gpu-total-mib")] {
        let overrides =
            json!({"gpushare": {"memoryUnit": unit, "variables": {"CARD": "GpuMemory"}}});
        let dialects = Dialects::new(&overrides).unwrap();
        let admitted = dialects.admit(&pod("aliyun.com/gpu-mem: 2"), Some("gpushare"), "a");
        let pod = admitted.unwrap().unwrap().pod;
        let card = items(&pod["spec"]["containers"][0]["env"]).find(|v| v["name"] == "CARD");
        let path = format!("metadata.annotations['aliquot.dev/{annotation}']");
        assert_eq!(card.unwrap()["valueFrom"]["fieldRef"]["fieldPath"], path);
    }
}

#[test]
fn everything_else_stays_in_its_order() {
    let before = yaml(
        "spec:
          schedulerName: hami-scheduler
          future: 1
          resourceClaims: [{name: nic, resourceClaimName: nic}]
          containers:
          - resources:
              requests: {nvidia.com/gpu: 1}
              limits: {nvidia.com/gpu: 1, memory: 1Gi, cpu: 1}
              claims: [{name: nic}]
            name: main",
    );
    let after = yaml(
        "spec:
          future: 1
          resourceClaims:
          - {name: nic, resourceClaimName: nic}
          - {name: gpu, resourceClaimTemplateName: web}
          containers:
          - resources:
              limits: {memory: 1Gi, cpu: 1}
              claims: [{name: nic}, {name: gpu, request: gpu-0}]
            name: main",
    );
    let translated = translate("hami", &before).pod;
    assert_eq!(translated.to_string(), after.to_string());
}

#[test]
fn a_scheduler_of_the_pods_own_stays() {
    let mut pod = pod("nvidia.com/gpu: 1");
    pod["spec"]["schedulerName"] = "mine".into();
    assert_eq!(translate("hami", &pod).pod["spec"]["schedulerName"], "mine");
}

#[test]
fn a_claim_that_the_pod_has_is_never_replaced() {
    let mut pod = pod("nvidia.com/gpu: 1");
    pod["spec"]["resourceClaims"] = yaml("[{name: gpu, resourceClaimName: mine}]");
    assert_refused("hami", &pod, "has an entry named gpu");
    pod["spec"]["resourceClaims"] = "gpu".into();
    assert_refused("hami", &pod, "resourceClaims is not a list");
}

//! Pods of several containers, and what stays of a pod.

use aliquot_dialect::Dialects;
use serde_json::json;

use crate::{assert_refused, container, items, pod, translate, yaml};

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

#[test]
fn a_container_that_borrows_joins_no_booking_that_would_need_a_lower_limit_for_it() {
    let borrowing = |memory| {
        let limits = format!("aliquot.dev/gpu-memory: {memory}, aliquot.dev/gpu-max-memory: 30Gi");
        [container("main", &limits)]
    };
    for (init, bookings) in [("4Gi", 1), ("6Gi", 2)] {
        let spec = json!({"initContainers": borrowing(init), "containers": borrowing("4Gi")});
        let translation = translate("aliquot", &json!({"spec": spec}));
        let requests = &translation.claim["devices"]["requests"];
        assert_eq!(items(requests).count(), bookings, "{init}");
        assert!(!translation.pod.to_string().contains("CONTAINER_LIMITS"));
    }
}

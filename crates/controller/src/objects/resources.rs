//! CPU and memory, added up as the scheduler adds them.

use std::collections::BTreeMap;

use aliquot_api::Quantity;
use k8s_openapi::api::core::v1::{PodSpec, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity as Written;

/// The CPU in thousandths, the memory in bytes, and the pods, that a resource list names.
pub fn amounts(list: Option<&BTreeMap<String, Written>>) -> [Option<u64>; 3] {
    let amount = |name: &str, unit: fn(Quantity) -> Option<u64>| {
        let quantity = list?.get(name)?.0.parse().ok();
        Some(quantity.and_then(unit).unwrap_or(u64::MAX))
    };
    [
        amount("cpu", Quantity::millis),
        amount("memory", Quantity::units),
        amount("pods", Quantity::units),
    ]
}

/// The most CPU and memory that a pod requests at any point in its life.
pub fn pod_requests(spec: &PodSpec) -> [u64; 2] {
    std::array::from_fn(|kind| {
        let of = |resources: &Option<ResourceRequirements>| {
            amounts(resources.as_ref()?.requests.as_ref())[kind]
        };
        let (mut running, mut peak) = (0_u64, 0);
        for container in spec.init_containers.iter().flatten() {
            let with_it = running.saturating_add(of(&container.resources).unwrap_or(0));
            peak = peak.max(with_it);
            if container.restart_policy.as_deref() == Some("Always") {
                running = with_it;
            }
        }
        let containers = spec
            .containers
            .iter()
            .filter_map(|container| of(&container.resources));
        let peak = peak.max(containers.fold(running, u64::saturating_add));
        let overhead = amounts(spec.overhead.as_ref())[kind].unwrap_or(0);
        of(&spec.resources).unwrap_or(peak).saturating_add(overhead)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn cpu(spec: Value) -> u64 {
        pod_requests(&serde_json::from_value(spec).unwrap())[0]
    }

    fn asks(cpu: &str) -> Value {
        json!({"name": "", "resources": {"requests": {"cpu": cpu}}})
    }

    #[test]
    fn init_containers_count_alone_and_sidecars_throughout() {
        let mut sidecar = asks("100m");
        sidecar["restartPolicy"] = json!("Always");
        let with_init = |init| {
            cpu(
                json!({"initContainers": [sidecar, asks(init)], "containers": [asks("1"), asks("1")]}),
            )
        };
        assert_eq!(with_init("1"), 2100);
        assert_eq!(with_init("3"), 3100);
    }

    #[test]
    fn a_pod_level_request_replaces_the_containers_and_overhead_adds() {
        let spec = json!({"containers": [asks("1")], "resources": {"requests": {"cpu": "4"}}, "overhead": {"cpu": "250m"}});
        assert_eq!(cpu(spec), 4250);
    }
}

//! What a pod requests of its node, added up as the scheduler adds it.

use std::collections::{BTreeMap, BTreeSet};

use aliquot_allocator::Resources;
use aliquot_api::Quantity;
use k8s_openapi::api::core::v1::{Container, PodSpec, PodStatus, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity as Written;

use super::container::all_containers;

/// Extended resources, huge pages and ephemeral storage, by name. None has an amount of 0.
pub type OtherResources = Box<[(Box<str>, u64)]>;

type List = BTreeMap<String, Written>;

/// The resources that the allocator counts itself.
const COUNTED: [&str; 3] = ["cpu", "memory", "pods"];

/// The CPU, the memory and the pods in a resource list.
pub fn amounts(list: Option<&List>) -> Resources {
    let [cpu_millis, memory_bytes, pods] = COUNTED.map(|name| amount(list, name).unwrap_or(0));
    Resources {
        cpu_millis,
        memory_bytes,
        pods,
    }
}

/// Whatever else the list has some of.
pub fn other_amounts(list: Option<&List>) -> OtherResources {
    let names = list.into_iter().flat_map(List::keys);
    others(names, |name| amount(list, name).unwrap_or(0))
}

pub fn amount_of(resources: &OtherResources, name: &str) -> u64 {
    let entry = resources.iter().find(|(other, _)| **other == *name);
    entry.map_or(0, |(_, amount)| *amount)
}

/// What a pod requests beside CPU and memory.
pub fn other_requests(spec: &PodSpec, status: &PodStatus) -> OtherResources {
    let lists = all_containers(spec).map(|container| &container.resources);
    let lists = lists.chain([&spec.resources]).filter_map(requests);
    let names = BTreeSet::from_iter(lists.chain(&spec.overhead).flat_map(List::keys));
    others(names.into_iter(), |name| pod_request(spec, status, name))
}

/// The most of a resource that a pod requests at any point in its life.
///
/// While a pod is resized in place, its node may have set aside or applied more than its spec asks
/// for, and the largest counts. A spec that the node has found infeasible does not count.
pub fn pod_request(spec: &PodSpec, status: &PodStatus, name: &str) -> u64 {
    let is_infeasible = (status.conditions.iter().flatten())
        .any(|c| c.type_ == "PodResizePending" && c.reason.as_deref() == Some("Infeasible"));
    let largest = |asked: Option<u64>, held: Option<u64>| match held {
        Some(_) if is_infeasible => held,
        _ => asked.max(held),
    };
    let held = |applied: &Option<ResourceRequirements>, allocated: &Option<List>| {
        amount(requests(applied), name).max(amount(allocated.as_ref(), name))
    };
    let of = |container: &Container| {
        let statuses = [&status.init_container_statuses, &status.container_statuses];
        let mut statuses = statuses.into_iter().flatten().flatten();
        let own = statuses.find(|status| status.name == container.name);
        let held = own.and_then(|own| held(&own.resources, &own.allocated_resources));
        largest(amount(requests(&container.resources), name), held).unwrap_or(0)
    };

    let overhead = amount(spec.overhead.as_ref(), name).unwrap_or(0);
    if let Some(asked) = amount(requests(&spec.resources), name) {
        // The pod's own status includes its overhead.
        let held = held(&status.resources, &status.allocated_resources);
        return largest(Some(asked.saturating_add(overhead)), held).unwrap_or(0);
    }
    let (mut running, mut peak) = (0_u64, 0);
    for container in spec.init_containers.iter().flatten() {
        let with_it = running.saturating_add(of(container));
        peak = peak.max(with_it);
        if container.restart_policy.as_deref() == Some("Always") {
            running = with_it;
        }
    }
    let all = (spec.containers.iter().map(of)).fold(running, u64::saturating_add);
    peak.max(all).saturating_add(overhead)
}

fn requests(resources: &Option<ResourceRequirements>) -> Option<&List> {
    resources.as_ref()?.requests.as_ref()
}

fn amount(list: Option<&List>, name: &str) -> Option<u64> {
    let quantity = list?.get(name)?.0.parse().ok();
    let unit = match name {
        "cpu" => Quantity::millis,
        _ => Quantity::units,
    };
    Some(quantity.and_then(unit).unwrap_or(u64::MAX))
}

fn others<'a>(
    names: impl Iterator<Item = &'a String>,
    amount: impl Fn(&str) -> u64,
) -> OtherResources {
    let names = names.filter(|name| !COUNTED.contains(&name.as_str()));
    let amounts = names.map(|name| (Box::from(name.as_str()), amount(name)));
    amounts.filter(|(_, amount)| *amount > 0).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn cpu(spec: Value) -> u64 {
        resized(spec, json!({}))
    }

    fn resized(spec: Value, status: Value) -> u64 {
        let (spec, status) = (from_value(spec).unwrap(), from_value(status).unwrap());
        pod_request(&spec, &status, "cpu")
    }

    fn asks(cpu: &str) -> Value {
        json!({"name": "", "resources": {"requests": {"cpu": cpu}}})
    }

    #[test]
    fn init_containers_count_alone_and_sidecars_throughout() {
        let mut sidecar = asks("100m");
        sidecar["restartPolicy"] = json!("Always");
        let with_init = |init| {
            let containers = [asks("1"), asks("1")];
            cpu(json!({"initContainers": [sidecar, asks(init)], "containers": containers}))
        };
        assert_eq!(with_init("1"), 2100);
        assert_eq!(with_init("3"), 3100);
    }

    #[test]
    fn a_pod_level_request_replaces_the_containers_and_overhead_adds() {
        let spec = json!({"containers": [asks("1")], "resources": {"requests": {"cpu": "4"}}, "overhead": {"cpu": "250m"}});
        assert_eq!(cpu(spec), 4250);
    }

    #[test]
    fn a_resize_counts_at_its_largest_unless_it_is_infeasible() {
        for (asked, allocated, applied, reason, expected) in [
            ("1", "1", "3", "", 3000),
            ("1", "3", "2", "", 3000),
            ("3", "1", "1", "Deferred", 3000),
            ("9", "2", "1", "Infeasible", 2000),
        ] {
            let conditions =
                json!([{"type": "PodResizePending", "status": "True", "reason": reason}]);
            let mut held = asks(applied);
            held["allocatedResources"] = json!({"cpu": allocated});
            let mut sidecar = asks(asked);
            sidecar["restartPolicy"] = json!("Always");
            for (spec, mut status) in [
                (
                    json!({"containers": [asks(asked)]}),
                    json!({"containerStatuses": [held]}),
                ),
                (
                    json!({"initContainers": [sidecar]}),
                    json!({"initContainerStatuses": [held]}),
                ),
                (asks(asked), held.clone()),
            ] {
                status["conditions"] = conditions.clone();
                assert_eq!(resized(spec.clone(), status), expected, "{spec}");
            }
        }
    }
}

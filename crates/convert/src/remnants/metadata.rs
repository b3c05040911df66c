//! A pod's annotations and labels.

use serde_json::{Map, Value};

use super::{REMOVED, is_among, prune};
use crate::kai;
use crate::object::{Object, items_mut, remove, text, written};
use crate::pod::CONTAINER_LISTS;
use crate::report::Remark;

/// Annotations that ask for particular GPUs, and that the pod's own dialect did not read.
const UNREAD: [&str; 13] = [
    "nvidia.com/use-gpu*",
    "nvidia.com/nouse-gpu*",
    "nvidia.com/numa-bind",
    "nvidia.com/vgpu-mode",
    "hami.io/node-scheduler-policy",
    "hami.io/gpu-scheduler-policy",
    "hami.io/device-scoring-weights",
    "volcano.sh/vgpu-use-gpuuuid",
    "volcano.sh/vgpu-nouse-gpuuuid",
    "volcano.sh/vgpu-mode",
    "volcano.sh/vgpu-podgroup-policy",
    "gpu-fraction-num-devices",
    "gpu-fraction-container-name",
];

/// The old systems' switches, and their records of where they placed a pod.
const OLD: [&str; 9] = [
    "hami.io/*",
    "volcano.sh/vgpu-*",
    "volcano.sh/gpu-*",
    "volcano.sh/bind-*",
    "volcano.sh/devices-to-allocate",
    "ALIYUN_COM_GPU_MEM_*",
    "scheduler.framework.gpushare.allocation",
    "nos.nebuly.com/*",
    "nvshare.com/*",
];

/// Each scheduler's keys for queues and gangs, which still apply as long as the pod names that
/// scheduler.
const QUEUES: [(&[&str], &[&str]); 2] = [
    (
        &["volcano"],
        &[
            "scheduling.volcano.sh/*",
            "scheduling.k8s.io/group-name",
            "volcano.sh/queue-name",
        ],
    ),
    (&kai::SCHEDULERS, &["kai.scheduler/*", "runai/queue"]),
];

/// Removes an annotation that has been translated. A variable that read it gets its value instead.
pub fn remove_annotation(pod: &mut Value, name: &str) {
    let Some(value) = remove(pod, "/metadata/annotations", name) else {
        return;
    };
    prune(pod, "/metadata/annotations");
    let path = format!("metadata.annotations['{name}']");
    for list in CONTAINER_LISTS {
        let containers = items_mut(pod["spec"].get_mut(list)).iter_mut();
        let entries = containers.flat_map(|container| items_mut(container.get_mut("env")));
        for entry in entries.filter(|entry| entry["valueFrom"]["fieldRef"]["fieldPath"] == *path) {
            remove(entry, "", "valueFrom");
            entry["value"] = written(&value).into();
        }
    }
}

pub fn clear(pod: &mut Value, object: &Object) -> Vec<Remark> {
    // A Volcano Job names the scheduler for all of its pods.
    let named = [&*pod, &object.value].map(|one| text(&one["spec"]["schedulerName"]).to_owned());
    let scheduler = if object.value["spec"]["containers"].is_array() || !named[0].is_empty() {
        &named[0]
    } else {
        &named[1]
    };
    let is_old = |name: &str| {
        let mut unserved = QUEUES
            .iter()
            .filter(|(own, _)| !own.contains(&&**scheduler));
        is_among(name, &OLD) || unserved.any(|(_, names)| is_among(name, names))
    };
    let readers = format!("{}{}", pod["spec"], object.value["spec"]["selector"]);
    let mut warnings = Vec::new();
    for map in ["annotations", "labels"] {
        let pointer = format!("/metadata/{map}");
        let names = pod["metadata"][map].as_object().into_iter();
        for name in Vec::from_iter(names.flat_map(Map::keys).cloned()) {
            let message = if is_among(&name, &UNREAD) {
                "this has no effect in the pod's dialect; remove it, or pass that system's --dialect"
            } else if !is_old(&name) {
                continue;
            } else if readers.contains(&name) {
                "this has no effect on Aliquot; it was kept, since a selector or a variable reads it"
            } else {
                remove(pod, &pointer, &name);
                prune(pod, &pointer);
                REMOVED
            };
            warnings.push(Remark::new(format!("metadata.{map}.{name}"), message));
        }
    }
    warnings
}

//! What a converted pod still has of its old system, beside the request for GPUs itself.
//!
//! Each such thing is translated if its meaning is clear, removed if it only served that system,
//! and else reported with its fix. `docs/migrating.md` has the same list.

mod metadata;
mod nodes;
mod variables;

use serde_json::{Value, json};

pub use self::metadata::remove_annotation;
use crate::object::{Object, append, items, remove, text};
use crate::report::{Outcome, Remark};

/// The usual taint of a node with GPUs.
pub const GPU_TAINT: &str = "nvidia.com/gpu";

const REMOVED: &str = "removed, since only the old system needs it";

/// The RuntimeClasses that NVIDIA's toolkit and the GPU Operator set up.
const RUNTIME_CLASSES: [&str; 4] = [
    "nvidia",
    "nvidia-cdi",
    "nvidia-legacy",
    "nvidia-experimental",
];

/// The directories in which the other systems keep their libraries, sockets and pipes.
const HOST_PATHS: [&str; 5] = [
    "/usr/local/vgpu",
    "/tmp/vgpulock",
    "/var/run/nvshare",
    "/tmp/nvidia-mps",
    "/run/nvidia/mps",
];

const TAINTS: [&str; 6] = [
    "hami.io/*",
    "volcano.sh/*",
    "aliyun.com/*",
    "nvshare.com/*",
    "nos.nebuly.com/*",
    "kai.scheduler/*",
];

/// Translates or removes the remnants in `pod`, which is one of `object`'s, and returns the
/// warnings. `claim` is the spec of the claim that has just been made for the pod, and may gain
/// selectors.
pub fn clear(pod: &mut Value, claim: Option<&mut Value>, object: &Object) -> Outcome<Vec<Remark>> {
    let configs = claim.iter().flat_map(|c| items(&c["devices"]["config"]));
    let mut strategies = configs.map(|one| &one["opaque"]["parameters"]["sharing"]["strategy"]);
    let is_mps = strategies.any(|strategy| strategy == "MPS");

    let mut warnings = nodes::clear(pod, claim)?;
    warnings.extend(variables::clear(pod, is_mps)?);
    warnings.extend(clear_runtime_class(pod));
    // Unlike Volcano's and KAI's schedulers, HAMi's does nothing but place its own GPUs.
    if pod["spec"]["schedulerName"] == "hami-scheduler" {
        remove(pod, "/spec", "schedulerName");
    }
    warnings.extend(metadata::clear(pod, object));
    for (index, volume) in items(&pod["spec"]["volumes"]).iter().enumerate() {
        let path = text(&volume["hostPath"]["path"]);
        if HOST_PATHS.iter().any(|own| path.starts_with(own)) {
            let message = "this is the old system's directory; remove the volume and its mounts";
            warnings.push(Remark::new(format!("spec.volumes[{index}]"), message));
        }
    }
    for (index, toleration) in items(&pod["spec"]["tolerations"]).iter().enumerate() {
        if is_among(text(&toleration["key"]), &TAINTS) {
            let message = "this was kept; remove it once no node has the old system's taint";
            warnings.push(Remark::new(format!("spec.tolerations[{index}]"), message));
        }
    }
    Ok(warnings)
}

/// The warnings for a pod that gets none of Aliquot's GPUs, and so is left as it is. It may be part
/// of the old system, or a monitor for it.
pub fn in_unconverted(pod: &Value) -> Vec<Remark> {
    let mut warnings = variables::gpus_without_asking(pod);
    let mut cleared = pod.clone();
    drop(nodes::clear(&mut cleared, None));
    clear_runtime_class(&mut cleared);
    let fields = ["nodeSelector", "affinity", "runtimeClassName"].into_iter();
    let old = fields.filter(|field| pod["spec"][field] != cleared["spec"][field]);
    warnings.extend(old.map(|field| {
        let message = "this names something of the old system, and was kept, since the pod asks \
            for no GPU; change it before that system goes";
        Remark::new(format!("spec.{field}"), message)
    }));
    warnings
}

fn clear_runtime_class(pod: &mut Value) -> Option<Remark> {
    let name = text(&pod["spec"]["runtimeClassName"]);
    let message = if RUNTIME_CLASSES.contains(&name) {
        remove(pod, "/spec", "runtimeClassName");
        "removed, since Aliquot needs no NVIDIA runtime, and a pod cannot start once its class is gone"
    } else if name.contains("nvidia") || name.contains("gpu") {
        "this was kept; remove it unless Aliquot's nodes have that runtime, and it follows CDI"
    } else {
        return None;
    };
    Some(Remark::new("spec.runtimeClassName", message))
}

/// Kubernetes' `ExtendedResourceToleration` lets a pod past the taint that is named after a resource
/// which it asks for, but does nothing for a claim. Returns whether the pod lacked the toleration.
pub fn tolerate(pod: &mut Value) -> bool {
    let mut own = items(&pod["spec"]["tolerations"]).iter();
    let toleration = json!({"key": GPU_TAINT, "operator": "Exists", "effect": "NoSchedule"});
    !own.any(|own| own["key"] == GPU_TAINT)
        && append(pod, &["spec", "tolerations"], toleration).is_ok()
}

/// Whether `name` matches one of `patterns`, each of which is a name or a prefix followed by `*`.
fn is_among(name: &str, patterns: &[&str]) -> bool {
    let mut patterns = patterns.iter();
    patterns.any(|pattern| match pattern.strip_suffix('*') {
        Some(start) => name.starts_with(start),
        None => name == *pattern,
    })
}

/// Removes the map or list at `pointer` if it is empty, and then each parent that this leaves empty.
fn prune(value: &mut Value, mut pointer: &str) {
    while let Some((parent, field)) = pointer.rsplit_once('/')
        && value
            .pointer(pointer)
            .is_some_and(|found| *found == json!({}) || *found == json!([]))
    {
        remove(value, parent, field);
        pointer = parent;
    }
}

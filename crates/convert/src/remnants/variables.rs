//! The environment variables by which a container configured the old system's library or runtime.

use serde_json::Value;

use super::{REMOVED, is_among, prune};
use crate::object::{items, text, written};
use crate::pod::CONTAINER_LISTS;
use crate::report::{Outcome, Remark, refuse};

const VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";

/// Switches of HAMi's library, which Volcano uses too, of nvshare's, and of NVIDIA's runtime.
const OLD: [&str; 10] = [
    "LIBCUDA_LOG_LEVEL",
    "ACTIVE_OOM_KILLER",
    "CUDA_DEVICE_MEMORY_SHARED_CACHE",
    "CUDA_TASK_PRIORITY",
    "NVSHARE_*",
    "NVIDIA_DRIVER_CAPABILITIES",
    "NVIDIA_REQUIRE_*",
    "NVIDIA_DISABLE_REQUIRE",
    "NVIDIA_MIG_CONFIG_DEVICES",
    "NVIDIA_MIG_MONITOR_DEVICES",
];

const LIBRARIES: [&str; 2] = ["libvgpu.so", "libnvshare.so"];

/// What becomes of one variable.
enum Verdict {
    Remove(&'static str),
    Keep(&'static str),
    /// The variable changes what the container may use, so neither keeping nor removing it keeps its
    /// meaning.
    Refuse(&'static str),
}

/// Decides what becomes of a variable. `None` if it is not the old system's. `is_mps` is whether the
/// pod's new claim is for MPS.
fn judge(entry: &Value, is_mps: bool) -> Option<Verdict> {
    let name = text(&entry["name"]);
    let value = written(&entry["value"]).to_ascii_lowercase();
    Some(match name {
        _ if is_among(
            name,
            &["CUDA_DEVICE_MEMORY_LIMIT*", "CUDA_DEVICE_SM_LIMIT*"],
        ) =>
        {
            Verdict::Refuse(
                "Aliquot does not read this limit; write it in the container's limits instead, \
                 as nvidia.com/gpumem or nvidia.com/gpucores",
            )
        }
        "NVSHARE_MANAGED_MEMORY" if value.starts_with('0') => Verdict::Refuse(
            "without managed memory a share needs a size; remove this, and write one such as \
             aliquot.dev/gpu-memory: 8Gi in place of nvshare.com/gpu",
        ),
        "CUDA_DISABLE_CONTROL" => Verdict::Remove(
            "removed; a share's limits always hold, so ask for all that the container uses",
        ),
        "GPU_CORE_UTILIZATION_POLICY" => Verdict::Remove(
            "removed; compute holds while others want the GPU, and for a fixed cap, \
             set sharing.strategy: MPS in the claim",
        ),
        "CUDA_OVERSUBSCRIBE" => Verdict::Remove(
            "removed; for memory that pages to the host, set managedMemory: true in the claim",
        ),
        // This keeps NVIDIA's runtime from giving every GPU to the container.
        VISIBLE_DEVICES if hides_gpus(entry) => return None,
        VISIBLE_DEVICES => {
            Verdict::Remove("removed; a container sees the GPUs of the claims that it names")
        }
        "CUDA_MPS_PIPE_DIRECTORY" | "CUDA_MPS_LOG_DIRECTORY" if is_mps => Verdict::Remove(REMOVED),
        "CUDA_MPS_PIPE_DIRECTORY" => Verdict::Keep(
            "this was kept; unless the pod runs an MPS daemon of its own, remove it, \
             and set sharing.strategy: MPS in the claim",
        ),
        _ if is_among(name, &OLD) => Verdict::Remove(REMOVED),
        _ => return None,
    })
}

fn hides_gpus(entry: &Value) -> bool {
    entry["valueFrom"].is_null() && ["", "void", "none"].contains(&text(&entry["value"]))
}

pub fn clear(pod: &mut Value, is_mps: bool) -> Outcome<Vec<Remark>> {
    let mut warnings = Vec::new();
    for list in CONTAINER_LISTS {
        for index in 0..items(&pod["spec"][list]).len() {
            let container = &mut pod["spec"][list][index];
            let (mut kept, as_text) = (Vec::new(), container.to_string());
            for mut entry in items(&container["env"]).to_vec() {
                let name = text(&entry["name"]).to_owned();
                let field = format!("spec.{list}[{index}].env.{name}");
                let is_read = as_text.contains(&format!("$({name})"));
                let verdict = judge(&entry, is_mps).or_else(|| stop_preloading(&mut entry));
                let (is_kept, message) = match verdict {
                    None => (true, None),
                    Some(Verdict::Refuse(problem)) => return refuse(field, problem),
                    Some(Verdict::Remove(_)) if is_read => (
                        true,
                        Some("this has no effect on Aliquot; it was kept, since $() refers to it"),
                    ),
                    Some(Verdict::Remove(message)) => (false, Some(message)),
                    Some(Verdict::Keep(message)) => (true, Some(message)),
                };
                warnings.extend(message.map(|message| Remark::new(field, message)));
                kept.extend(is_kept.then_some(entry));
            }
            if kept != items(&container["env"]) {
                container["env"] = kept.into();
                prune(container, "/env");
            }
        }
    }
    Ok(warnings)
}

/// Takes the old system's library out of `LD_PRELOAD`, since no node will have it.
fn stop_preloading(entry: &mut Value) -> Option<Verdict> {
    let paths = text(&entry["value"]).split([':', ' ']);
    let (old, others): (Vec<_>, Vec<_>) = (paths.filter(|path| !path.is_empty()))
        .partition(|path| LIBRARIES.iter().any(|library| path.ends_with(library)));
    if entry["name"] != "LD_PRELOAD" || old.is_empty() {
        return None;
    }
    if others.is_empty() {
        return Some(Verdict::Remove(REMOVED));
    }
    entry["value"] = others.join(":").into();
    Some(Verdict::Keep("the old system's library was taken out"))
}

/// The warnings for a pod that has no claim, but took its GPUs through NVIDIA's runtime.
pub fn gpus_without_asking(pod: &Value) -> Vec<Remark> {
    let mut warnings = Vec::new();
    for list in CONTAINER_LISTS {
        for (index, container) in items(&pod["spec"][list]).iter().enumerate() {
            let mut env = items(&container["env"]).iter();
            if container["resources"]["claims"].is_null()
                && env.any(|entry| entry["name"] == VISIBLE_DEVICES && !hides_gpus(entry))
            {
                warnings.push(Remark::new(
                    format!("spec.{list}[{index}].env.{VISIBLE_DEVICES}"),
                    "this gets no GPU on Aliquot's nodes; write a limit such as aliquot.dev/gpu: 1, \
                     or for a monitor, a claim with adminAccess",
                ));
            }
        }
    }
    warnings
}

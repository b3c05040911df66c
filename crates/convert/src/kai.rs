//! KAI's fractions of a GPU, which a pod asks for in annotations and not in limits.

use aliquot_api::{Bytes, DRIVER, GpuConfig, MAX_DEVICES, Memory};
use aliquot_dialect::is_other_systems;
use serde_json::{Map, Value, json};

use crate::dialects::resource_names;
use crate::object::{append, items, items_mut, remove, text, written};
use crate::pod::CONTAINER_LISTS;
use crate::remnants::remove_annotation;
use crate::report::{Outcome, Remark, refuse};

/// Run:ai, from which KAI came, reads the same annotations.
pub const SCHEDULERS: [&str; 2] = ["kai-scheduler", "runai-scheduler"];

const FRACTION: &str = "gpu-fraction";
const MEMORY: &str = "gpu-memory";
const COUNT: &str = "gpu-fraction-num-devices";
const CONTAINER: &str = "gpu-fraction-container-name";
const MPS: &str = "mps";

/// The variables in which KAI tells a container its fraction.
const PORTION: [&str; 2] = ["GPU_PORTION", "RUNAI_NUM_OF_GPUS"];

/// Replaces the annotations with `reference` in `resourceClaims`, and returns that claim's spec.
/// `None` if the pod asks for no fraction.
pub fn translate(
    pod: &mut Value,
    reference: &Value,
    warnings: &mut Vec<Remark>,
) -> Outcome<Option<Value>> {
    let [fraction, size, count, container, mps] = [FRACTION, MEMORY, COUNT, CONTAINER, MPS]
        .map(|name| pod["metadata"]["annotations"].get(name))
        .map(|value| value.map(|value| written(value).trim().to_owned()));
    let has_scheduler = SCHEDULERS.contains(&text(&pod["spec"]["schedulerName"]));
    let is_queued = pod["metadata"]["labels"]["kai.scheduler/queue"].is_string();
    let (annotation, memory) = match (&fraction, &size) {
        (None, None) => return Ok(None),
        (Some(_), Some(_)) => {
            return refuse(field(MEMORY), format!("set this or {FRACTION}, not both"));
        }
        (Some(fraction), None) => (FRACTION, part(fraction)),
        (None, Some(size)) if has_scheduler || is_queued => (MEMORY, mebibytes(size)),
        // The annotation's name is so generic that it may not be meant for KAI.
        (None, Some(_)) => {
            let message =
                "this was left as it is; if it is for KAI, give the pod its schedulerName";
            warnings.push(Remark::new(field(MEMORY), message));
            return Ok(None);
        }
    };
    let memory = memory.map_err(|problem| Remark::new(field(annotation), problem))?;
    let is_gpu = |name: &&str| {
        (is_other_systems(name) || name.starts_with("aliquot.dev/"))
            && (name.contains("gpu") || name.contains("mig-"))
    };
    if let Some(limit) = resource_names(pod).into_iter().find(is_gpu) {
        let problem = format!("the pod also has the limit {limit}; remove one of the two");
        return refuse(field(annotation), problem);
    }

    let Ok(is_mps) = mps.map_or(Ok(false), |mps| mps.parse()) else {
        return refuse(field(MPS), "write true or false");
    };
    let claim = claim(memory, count.as_deref(), is_mps)?;
    let holder = holder(pod, container.as_deref())?;
    append(holder, &["resources", "claims"], reference.clone())?;
    if let Some(fraction) = fraction {
        for name in PORTION.into_iter().rev() {
            if !items(&holder["env"]).iter().any(|own| own["name"] == name) {
                append(holder, &["env"], json!({"name": name, "value": fraction}))?;
                // The variable goes first, so that the container's own variables can refer to it.
                items_mut(holder.get_mut("env")).rotate_right(1);
            }
        }
    } else {
        let message = format!(
            "the container no longer gets {}; CUDA reports its share as the GPU's memory",
            PORTION[0]
        );
        warnings.push(Remark::new(field(MEMORY), message));
    }
    append(pod, &["spec", "resourceClaims"], reference.clone())?;
    for name in [FRACTION, MEMORY, COUNT, CONTAINER, MPS] {
        remove_annotation(pod, name);
    }
    if has_scheduler {
        remove(pod, "/spec", "schedulerName");
    }
    Ok(Some(claim))
}

fn field(annotation: &str) -> String {
    format!("metadata.annotations.{annotation}")
}

fn part(fraction: &str) -> Result<Memory, String> {
    let number = fraction.parse::<f64>().ok().filter(|number| *number < 1.0);
    let part = number.and_then(|number| format!("{:.2}%", number * 100.0).parse().ok());
    part.ok_or_else(|| format!("{fraction:?} is not a number between 0 and 1, such as 0.25"))
}

fn mebibytes(size: &str) -> Result<Memory, String> {
    let mib = size.parse::<u32>().ok().filter(|mib| *mib > 0);
    mib.map(|mib| Memory::Size(Bytes::mib(mib.into())))
        .ok_or_else(|| format!("{size:?} is not a whole number of MiB, such as 4096"))
}

fn claim(memory: Memory, count: Option<&str>, is_mps: bool) -> Outcome<Value> {
    let mut exactly = json!({"deviceClassName": DRIVER});
    if let Some(count) = count {
        let Ok(number @ 1..=MAX_DEVICES) = count.parse::<usize>() else {
            let problem = format!("{count:?} is not a whole number from 1 to {MAX_DEVICES}");
            return refuse(field(COUNT), problem);
        };
        exactly["count"] = number.into();
    }
    let mut fields = Map::from_iter([("memory".into(), json!(memory))]);
    fields.extend(is_mps.then(|| ("sharing".into(), json!({"strategy": "MPS"}))));
    let opaque = json!({"driver": DRIVER, "parameters": GpuConfig::parameters(fields)});
    Ok(json!({"devices": {
        "requests": [{"name": "gpu", "exactly": exactly}],
        "config": [{"opaque": opaque}],
    }}))
}

/// The container of that name, or else the first.
fn holder<'a>(pod: &'a mut Value, name: Option<&str>) -> Outcome<&'a mut Value> {
    let found = CONTAINER_LISTS.into_iter().rev().find_map(|list| {
        let is_holder = |one: &Value| one.is_object() && name.is_none_or(|own| one["name"] == own);
        Some((list, items(&pod["spec"][list]).iter().position(is_holder)?))
    });
    match found {
        Some((list, index)) => Ok(&mut pod["spec"][list][index]),
        None => refuse(field(CONTAINER), "the pod has no such container"),
    }
}

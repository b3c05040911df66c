//! NVIDIA's opaque configs. They are not merged: a device uses the last one that applies to it.

use aliquot_api::names_request;
use serde::Deserialize;
use serde_json::Value;

use super::NVIDIA;
use crate::config::Device;
use crate::object::{items, text};
use crate::report::{Outcome, Under, refuse, typed};

#[derive(Clone)]
pub struct Entry {
    /// The entry's path, for messages.
    pub field: String,
    requests: Vec<String>,
    device: Device,
    pub sharing: Option<Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Parameters {
    api_version: String,
    kind: String,
    sharing: Option<Value>,
}

pub fn is_nvidias(entry: &Value) -> bool {
    entry["opaque"]["driver"] == NVIDIA
}

/// NVIDIA's entries of a `config` list.
pub fn read(config: &Value) -> Outcome<Vec<Entry>> {
    let entries = items(config).iter().enumerate();
    let read = |(index, entry): (usize, &Value)| {
        let field = format!("config[{index}].opaque.parameters");
        let (device, sharing) = parameters(&entry["opaque"]["parameters"]).under(&field)?;
        let requests = items(&entry["requests"]).iter();
        Ok(Entry {
            field,
            requests: requests.map(|name| text(name).into()).collect(),
            device,
            sharing,
        })
    };
    entries
        .filter(|(_, entry)| is_nvidias(entry))
        .map(read)
        .collect()
}

fn parameters(parameters: &Value) -> Outcome<(Device, Option<Value>)> {
    if parameters["kind"] == "VfioDeviceConfig" {
        return refuse("kind", super::class::NO_VFIO);
    }
    let Parameters {
        api_version,
        kind,
        sharing,
    } = typed(parameters)?;
    if !api_version.starts_with("resource.nvidia.com/")
        && !api_version.starts_with("gpu.nvidia.com/")
    {
        return refuse(
            "apiVersion",
            format!("NVIDIA's driver does not know {api_version:?}"),
        );
    }
    match kind.as_str() {
        "GpuConfig" => Ok((Device::Gpu, sharing)),
        "MigDeviceConfig" => Ok((Device::Mig, sharing)),
        _ => refuse(
            "kind",
            format!("{kind:?} is neither GpuConfig nor MigDeviceConfig"),
        ),
    }
}

/// The entry that a request's devices take. `name` may be `request/alternative`.
pub fn choose<'a>(entries: &'a [Entry], name: &str, device: Device) -> Outcome<Option<&'a Entry>> {
    for entry in entries.iter().rev() {
        let mut listed = entry.requests.iter();
        let is_listed = listed.any(|listed| names_request(listed, name));
        if is_listed && entry.device != device {
            let problem = format!("this kind does not fit the devices of the request {name:?}");
            return refuse(format!("{}.kind", entry.field), problem);
        }
        if is_listed || entry.requests.is_empty() && entry.device == device {
            return Ok(Some(entry));
        }
    }
    Ok(None)
}

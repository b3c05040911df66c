//! A claim's spec: its requests, configs and constraints.

use aliquot_api::request_of;
use k8s_openapi::api::resource::v1::DeviceClaim;
use serde_json::{Map, Value, json};

use super::class::{Class, Classes, replace_configs};
use super::config::{self, Entry};
use super::constraint;
use super::request::{self, Converted, Request, Taken};
use super::selection::Selection;
use crate::claim::{MOST, request_name};
use crate::config::{Config, Device};
use crate::object::{items, items_mut, remove, text};
use crate::report::{Outcome, Remark, Under, refuse, typed};

/// The API's limit on `firstAvailable`.
const MOST_ALTERNATIVES: usize = 8;

/// `None` for a claim that is another driver's.
pub fn convert(
    spec: &Value,
    classes: &Classes,
    warnings: &mut Vec<Remark>,
) -> Outcome<Option<Value>> {
    let mut own_warnings = Vec::new();
    let devices = convert_devices(&spec["devices"], classes, &mut own_warnings).under("devices")?;
    warnings.extend(
        own_warnings
            .into_iter()
            .map(|warning| warning.under("devices")),
    );
    Ok(devices.map(|devices| {
        let mut spec = spec.clone();
        spec["devices"] = devices;
        spec
    }))
}

fn convert_devices(
    written: &Value,
    classes: &Classes,
    warnings: &mut Vec<Remark>,
) -> Outcome<Option<Value>> {
    let requests = request::list(written);
    if !is_for_aliquot(written, &requests, classes, warnings)? {
        return Ok(None);
    }
    let mut devices = written.clone();
    items_mut(devices.get_mut("requests"))
        .iter_mut()
        .for_each(upgrade);
    typed::<DeviceClaim>(&devices)?;
    for list in ["requests", "constraints", "config"] {
        if items(&devices[list]).len() > MOST {
            return refuse(list, format!("a claim may have at most {MOST}"));
        }
    }

    let entries = config::read(&written["config"])?;
    let mut converted = Vec::new();
    for request in &requests {
        if let Some(Class::Nvidias(class)) = classes.get(text(&request.body["deviceClassName"])) {
            let done = request.convert(class, &entries, warnings)?;
            let configs = place(&mut devices["requests"][request.index], request, &done)?;
            converted.push((request, done, configs));
        }
    }
    let taken: Vec<_> = converted
        .iter()
        .map(|(request, done, _)| (*request, done))
        .collect();
    check_entries(&entries, &taken, warnings)?;
    let constraints = items_mut(devices.get_mut("constraints"));
    for (index, constraint) in constraints.iter_mut().enumerate() {
        constraint::convert(constraint, &taken).under(format_args!("constraints[{index}]"))?;
    }
    for (request, done) in &taken {
        if done.device == Device::Mig && done.count > 1 {
            let message = "each of these MIG instances will be on a different GPU";
            warnings.push(Remark::new(format!("{}.count", request.field), message));
        }
    }

    let configs = converted.iter().flat_map(|(.., configs)| configs);
    let mut configs: Vec<_> = configs
        .map(|(name, config)| (name.as_str(), config))
        .collect();
    // Requests that were Aliquot's already must stay out of the new configs.
    let untouched = Config::default();
    configs.extend((converted.len() < requests.len()).then_some(("", &untouched)));
    if !converted.is_empty() {
        replace_configs(&mut devices, crate::config::entries(&configs));
    }
    Ok(Some(devices))
}

/// Whether all the claim's classes are NVIDIA's or Aliquot's. It is an error if only some are.
fn is_for_aliquot(
    devices: &Value,
    requests: &[Request<'_>],
    classes: &Classes,
    warnings: &mut Vec<Remark>,
) -> Outcome<bool> {
    let (mut has_gpus, mut stranger) = (false, None);
    for request in requests {
        let name = text(&request.body["deviceClassName"]);
        let field = format!("{}.deviceClassName", request.field);
        let reads_nvidia =
            || Selection::read(&request.body["selectors"]).is_ok_and(|s| s.is_nvidias());
        match classes.get(name) {
            Some(Class::Nvidias(_)) => has_gpus = true,
            Some(Class::Aliquots) if reads_nvidia() => {
                return refuse(
                    field,
                    "this class is Aliquot's, but the selectors are for NVIDIA's",
                );
            }
            Some(Class::Aliquots) => has_gpus = true,
            Some(Class::Impossible(reason)) => return refuse(field, reason),
            Some(Class::Broken) => return Ok(false),
            Some(Class::Foreign) => {
                let problem = format!(
                    "{name:?} is another driver's class; move its requests to a claim of their own"
                );
                stranger = Some((Remark::new(field, problem), false));
            }
            None => {
                has_gpus |= reads_nvidia();
                let problem = format!(
                    "the DeviceClass {name:?} is not in the input; add it if it is for GPUs. \
                     Another driver's class needs a claim of its own, which is left as it is"
                );
                stranger = Some((Remark::new(field, problem), true));
            }
        }
    }
    has_gpus |= items(&devices["config"]).iter().any(config::is_nvidias);
    match stranger {
        Some((problem, _)) if has_gpus => return Err(problem),
        Some((warning, true)) => warnings.push(warning),
        _ => {}
    }
    Ok(has_gpus)
}

/// Before v1beta2, what is now under `exactly` was beside the name.
fn upgrade(request: &mut Value) {
    if !items(&request["firstAvailable"]).is_empty() {
        // The API server prints an empty class name here.
        remove(request, "", "deviceClassName");
    } else if request["deviceClassName"].is_string() {
        *request = exactly(request["name"].clone(), request);
    }
}

fn exactly(name: Value, body: &Value) -> Value {
    let fields = body.as_object().into_iter().flatten();
    let fields = fields.filter(|(key, _)| *key != "name");
    let fields: Map<_, _> = fields
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect();
    json!({"name": name, "exactly": fields})
}

/// Writes a converted request into its `slot`. Returns its configs, with the names they apply to.
fn place(
    slot: &mut Value,
    request: &Request<'_>,
    done: &Converted<'_>,
) -> Outcome<Vec<(String, Config)>> {
    let name = &request.name;
    if let [config] = &done.configs[..] {
        match request.alternative {
            Some(index) => slot["firstAvailable"][index] = done.body.clone(),
            None => *slot = exactly(name.as_str().into(), &done.body),
        }
        return Ok(vec![(name.clone(), config.clone())]);
    }
    if request.alternative.is_some()
        || done.configs.len() > MOST_ALTERNATIVES
        || done.body["adminAccess"] == true
    {
        let problem =
            "this choice of MIG profiles does not fit in firstAvailable; name one profile";
        return refuse(format!("{}.selectors", request.field), problem);
    }
    let (mut alternatives, mut configs) = (Vec::new(), Vec::new());
    for config in &done.configs {
        // `+me` has the media engines, and `-me` lacks them.
        let profile = config.profile.as_deref().unwrap_or_default();
        let profile = request_name(&profile.replace('-', "-no-"));
        let mut fields = Map::from_iter([("name".into(), profile.as_str().into())]);
        let own = done.body.as_object().cloned().into_iter().flatten();
        fields.extend(own.filter(|(key, _)| key != "name" && key != "adminAccess"));
        alternatives.push(fields);
        configs.push((format!("{name}/{profile}"), config.clone()));
    }
    *slot = json!({"name": name, "firstAvailable": alternatives});
    Ok(configs)
}

fn check_entries(entries: &[Entry], taken: &Taken<'_>, warnings: &mut Vec<Remark>) -> Outcome {
    for entry in entries {
        if taken.is_empty() {
            return refuse(
                &entry.field,
                "this config is NVIDIA's, but the classes are Aliquot's",
            );
        }
        let users = taken
            .iter()
            .filter(|(_, done)| done.entry.is_some_and(|e| e.field == entry.field));
        let mut users: Vec<_> = users
            .map(|(request, _)| request_of(&request.name))
            .collect();
        users.dedup();
        let limits = entry.sharing.as_ref().and_then(|sharing| {
            sharing["mpsConfig"]["defaultPerDevicePinnedMemoryLimit"].as_object()
        });
        if users.is_empty() {
            let message = "left out, since NVIDIA's driver applies it to no request either";
            warnings.push(Remark::new(&entry.field, message));
        } else if users.len() > 1 && limits.is_some_and(|limits| !limits.is_empty()) {
            return refuse(
                format!(
                    "{}.sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit",
                    entry.field
                ),
                "its keys count the GPUs of several requests, and Aliquot's count those of one; \
                 give each request a config of its own",
            );
        }
    }
    Ok(())
}

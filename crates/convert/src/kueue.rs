//! Keeps the workloads that Kueue may queue admissible.
//!
//! Kueue refuses a request's `firstAvailable`, and tries its `selectors` on the devices in
//! ResourceSlices, where Aliquot lists none. It does not read a GpuConfig, so both move there.

use std::collections::{BTreeMap, BTreeSet};

use aliquot_api::{DRIVER, GpuConfig};
use serde_json::{Map, Value, json};

use crate::claim::{Key, Kind, MOST};
use crate::nvidia::mentions;
use crate::object::{Fate, Object, children, items, text};
use crate::pod;
use crate::report::{Remark, Report};

const QUEUE_LABEL: &str = "kueue.x-k8s.io/queue-name";

/// The API's limit on one config's parameters.
const MAX_PARAMETERS_BYTES: usize = 10 * 1024;

fn names_queue(value: &Value) -> bool {
    value["metadata"]["labels"][QUEUE_LABEL].is_string()
        || children(value).any(|(_, child)| names_queue(child))
}

/// Whether Kueue may queue the object. A job that names no queue may go to its namespace's default
/// one.
pub fn may_queue(object: &Object) -> bool {
    object.kind().contains("Job") || names_queue(&object.value)
}

/// Rewrites the converted templates that such workloads name. If a workload names its queue, this
/// also rewrites templates that were Aliquot's already, and warns of what Kueue would still refuse.
pub fn adapt(objects: &mut [Object], report: &mut Report) {
    let keys = objects.iter().map(Key::of).enumerate();
    let places: BTreeMap<_, _> = keys.filter_map(|(at, key)| Some((key?, at))).collect();
    let own_classes = own_classes(objects);
    let mut classes = BTreeSet::new();
    for user in 0..objects.len() {
        if !may_queue(&objects[user]) {
            continue;
        }
        let is_queued = names_queue(&objects[user].value);
        let made = objects[user].needs.iter();
        let mut specs = Vec::from_iter(made.map(|template| {
            let name = text(&template["metadata"]["name"]).to_owned();
            (Kind::Template, name, template["spec"]["spec"].clone())
        }));
        for key in named(&mut objects[user], report) {
            let Some(claim) = places.get(&key).map(|at| &mut objects[*at]) else {
                continue;
            };
            let mut spec = key.kind.spec(&claim.value).clone();
            let is_aliquots = || {
                let mut names = class_names(&spec).peekable();
                names.peek().is_some() && names.all(|name| own_classes.contains(name))
            };
            if !(claim.fate == Fate::Changed || is_queued && is_aliquots()) {
                continue;
            }
            if key.kind == Kind::Template && move_to_configs(&mut spec) {
                claim.change_to(key.kind.with_spec(&claim.value, spec.clone()));
            }
            specs.push((key.kind, key.name, spec));
        }
        for (kind, name, spec) in specs.iter().filter(|_| is_queued) {
            classes.extend(class_names(spec).map(String::from));
            if let Some(obstacle) = obstacle(*kind, spec) {
                let message = format!("Kueue will not admit this, since {name} {obstacle}");
                report.warn(&objects[user], &Remark::new("", message));
            }
        }
    }
    report.warnings.extend(classes.iter().map(|class| {
        format!("Kueue admits these workloads once its resources.deviceClassMappings lists the class {class}")
    }));
}

/// The default class, and those among `objects` that select Aliquot's driver.
fn own_classes(objects: &[Object]) -> BTreeSet<String> {
    let classes = (objects.iter())
        .filter(|it| it.kind() == "DeviceClass" && mentions(&it.value["spec"], DRIVER));
    let names = classes.map(Object::name).chain([DRIVER]);
    names.map(String::from).collect()
}

/// The claims and templates that the object's pods name.
fn named(object: &mut Object, report: &mut Report) -> BTreeSet<Key> {
    let mut keys = BTreeSet::new();
    pod::edit_each(object, report, |pod, object| {
        let entries = items(&pod["spec"]["resourceClaims"]).iter();
        keys.extend(entries.filter_map(|entry| Key::named_by(entry, &object.namespace)));
        Ok(())
    });
    keys
}

fn class_names(spec: &Value) -> impl Iterator<Item = &str> {
    let requests = items(&spec["devices"]["requests"]).iter();
    let bodies = requests.flat_map(|request| {
        let alternatives = items(&request["firstAvailable"]).iter();
        alternatives.chain(request.get("exactly"))
    });
    BTreeSet::from_iter(bodies.map(|body| text(&body["deviceClassName"]))).into_iter()
}

/// Why Kueue refuses a workload that names this claim or template.
fn obstacle(kind: Kind, spec: &Value) -> Option<&'static str> {
    if kind == Kind::Claim {
        return Some("is a ResourceClaim; name a ResourceClaimTemplate");
    }
    let mut requests = items(&spec["devices"]["requests"]).iter();
    requests.find_map(|request| match &request["exactly"] {
        Value::Null => {
            Some("has a firstAvailable that a GpuConfig cannot hold; keep one alternative")
        }
        body if body["allocationMode"] == "All" => Some("has allocationMode: All; write a count"),
        body if body["adminAccess"] == true => Some("has adminAccess"),
        body if !items(&body["selectors"]).is_empty() => {
            Some("has selectors that do not fit in its configs; put them in a DeviceClass")
        }
        _ => None,
    })
}

/// Moves the selectors and alternatives of a claim's requests into configs, where the claim then
/// means the same. Returns whether it moved any.
pub fn move_to_configs(spec: &mut Value) -> bool {
    let mut has_moved = false;
    for at in 0..items(&spec["devices"]["requests"]).len() {
        if let Some(devices) = moved(&spec["devices"], at) {
            spec["devices"] = devices;
            has_moved = true;
        }
    }
    has_moved
}

/// `devices`, with the selectors and alternatives of the request at index `at` moved into configs.
/// `None` if that request needs no change, or cannot be changed.
fn moved(devices: &Value, at: usize) -> Option<Value> {
    let request = &devices["requests"][at];
    let name = text(&request["name"]);
    let mut configs = items(&devices["config"]).to_vec();
    let (body, field, value) = match items(&request["firstAvailable"]) {
        [] => {
            let (body, selectors) = split(&request["exactly"])?;
            (body, "selectors", selectors?)
        }
        listed => {
            let (common, _) = split(&listed[0])?;
            let mut alternatives = Vec::new();
            for alternative in listed {
                let full_name = Value::from(format!("{name}/{}", text(&alternative["name"])));
                let (body, selectors) = split(alternative)?;
                let mut constraints = items(&devices["constraints"]).iter();
                if body != common || constraints.any(|one| lists(one, &full_name)) {
                    return None;
                }
                let mut fields = take_config(&mut configs, &full_name)?;
                if let Some(selectors) = selectors {
                    add_list(&mut fields, "selectors", selectors)?;
                }
                alternatives.push(fields);
            }
            (common, "firstAvailable", alternatives.into())
        }
    };

    // The field goes into a config that applies to this request alone, which is added if there is
    // none.
    let is_own = |entry: &Value| entry["requests"] == json!([name]) && is_aliquots(entry);
    let own = configs.iter().rposition(is_own).unwrap_or_else(|| {
        let opaque = json!({"driver": DRIVER, "parameters": GpuConfig::parameters(Map::new())});
        configs.push(json!({"requests": [name], "opaque": opaque}));
        configs.len() - 1
    });
    let parameters = configs[own].pointer_mut("/opaque/parameters")?;
    add_list(parameters.as_object_mut()?, field, value)?;
    if parameters.to_string().len() > MAX_PARAMETERS_BYTES || configs.len() > MOST {
        return None;
    }
    let mut devices = devices.clone();
    devices["requests"][at] = json!({"name": name, "exactly": body});
    devices["config"] = configs.into();
    Some(devices)
}

/// Splits a request's `exactly`, or an alternative, into its selectors and its other fields but the
/// name.
fn split(body: &Value) -> Option<(Map<String, Value>, Option<Value>)> {
    let mut body = body.as_object()?.clone();
    body.shift_remove("name");
    let selectors = body.shift_remove("selectors");
    Some((body, selectors.filter(|list| !items(list).is_empty())))
}

fn lists(entry: &Value, request: &Value) -> bool {
    items(&entry["requests"]).contains(request)
}

fn is_aliquots(config: &Value) -> bool {
    config["opaque"]["driver"] == DRIVER
}

/// Removes an alternative from the config that lists it, and returns that config's fields. `None` if
/// several configs list it, or if another driver's does.
fn take_config(configs: &mut Vec<Value>, alternative: &Value) -> Option<Map<String, Value>> {
    let mut listing = (0..configs.len()).filter(|at| lists(&configs[*at], alternative));
    let at = match (listing.next(), listing.next()) {
        (None, _) => return Some(Map::new()),
        (Some(at), None) if is_aliquots(&configs[at]) => at,
        _ => return None,
    };
    let mut fields = configs[at]["opaque"]["parameters"].as_object()?.clone();
    fields.retain(|field, _| field != "apiVersion" && field != "kind");
    let requests = configs[at]["requests"].as_array_mut()?;
    requests.retain(|request| request != alternative);
    // A config that lists no request would apply to all.
    if requests.is_empty() {
        configs.remove(at);
    }
    Some(fields)
}

/// Adds the items of `list` to a field, which is made if it is missing.
fn add_list(fields: &mut Map<String, Value>, field: &str, list: Value) -> Option<()> {
    let own = fields.entry(field).or_insert(json!([])).as_array_mut()?;
    own.extend_from_slice(items(&list));
    Some(())
}

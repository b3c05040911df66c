//! Reading and editing a pod as JSON, whatever shape its author gave it.

use aliquot_api::Quantity;
use serde_json::{Map, Value, json};

use crate::InvalidPod;

const INIT: &str = "initContainers";
const MAIN: &str = "containers";

/// Limits come last, since they override requests.
const AMOUNTS: [&str; 2] = ["requests", "limits"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Sidecar,
    Main,
    /// An init container that exits before the main containers start.
    Init,
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// A scalar's text, whether YAML made a string, a number or a boolean of it.
pub fn text(scalar: &Value) -> String {
    match scalar {
        Value::String(text) => text.trim().into(),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

pub fn containers(pod: &Value) -> impl Iterator<Item = (Role, &Value)> {
    let init = items(&pod["spec"][INIT]).map(|container| match &container["restartPolicy"] {
        policy if policy == "Always" => (Role::Sidecar, container),
        _ => (Role::Init, container),
    });
    init.chain(items(&pod["spec"][MAIN]).map(|container| (Role::Main, container)))
}

/// The most that containers with these amounts, in the order of [`containers`], have at one time.
pub fn peak(amounts: impl IntoIterator<Item = (Role, u64)>) -> u64 {
    let (mut lasting, mut most) = (0_u64, 0);
    for (role, amount) in amounts {
        let now = lasting.saturating_add(amount);
        most = most.max(now);
        if role != Role::Init {
            lasting = now;
        }
    }
    most
}

/// In the order of [`containers`].
pub fn containers_mut(pod: &mut Value) -> Vec<&mut Value> {
    let spec = pod.get_mut("spec").and_then(Value::as_object_mut);
    let lists = spec.into_iter().flatten();
    let mut lists = Vec::from_iter(lists.filter(|(key, _)| *key == INIT || *key == MAIN));
    lists.sort_by_key(|(key, _)| *key == MAIN);
    let lists = lists
        .into_iter()
        .filter_map(|(_, list)| list.as_array_mut());
    lists.flatten().collect()
}

/// The container's amount of each resource that `wanted` accepts.
pub fn amounts(container: &Value, wanted: impl Fn(&str) -> bool) -> Map<String, Value> {
    let maps = AMOUNTS.map(|key| container["resources"][key].as_object());
    let all = maps.into_iter().flatten().flatten();
    all.filter(|(name, _)| wanted(name))
        .map(|(name, amount)| (name.clone(), amount.clone()))
        .collect()
}

pub fn remove_amounts(container: &mut Value, unwanted: impl Fn(&str, &Value) -> bool) {
    let resources = container.get_mut("resources");
    let Some(resources) = resources.and_then(Value::as_object_mut) else {
        return;
    };
    for key in AMOUNTS {
        if let Some(amounts) = resources.get_mut(key).and_then(Value::as_object_mut) {
            amounts.retain(|name, amount| !unwanted(name, amount));
            if amounts.is_empty() {
                resources.shift_remove(key);
            }
        }
    }
}

/// The API server normalises every zero quantity to this.
pub const ZERO: &str = "0";

pub fn is_zero(amount: &Value) -> bool {
    text(amount).parse().ok() == Some(Quantity::default())
}

pub fn set_zero(container: &mut Value, resource: &str) {
    for key in AMOUNTS {
        json_patch::merge(container, &json!({"resources": {key: {resource: ZERO}}}));
    }
}

/// The list at `key` of an object, made if it is missing.
pub fn list<'a>(
    object: &'a mut Value,
    key: &'static str,
) -> Result<&'a mut Vec<Value>, InvalidPod> {
    let list = &mut object[key];
    if list.is_null() {
        *list = Value::Array(Vec::new());
    }
    list.as_array_mut().ok_or(InvalidPod::NotAList(key))
}

pub fn named<'a>(list: &'a Value, name: &str) -> Option<&'a Value> {
    items(list).find(|item| item["name"] == name)
}

pub fn remove_named(list: Option<&mut Value>, name: &str) {
    if let Some(list) = list.and_then(Value::as_array_mut) {
        list.retain(|item| item["name"] != name);
    }
}

//! One Kubernetes object on its way through the conversion.

use std::collections::HashSet;
use std::fmt;

use serde_json::{Map, Value, json};

use crate::report::{Outcome, refuse};

const SET_BY_THE_SERVER: [&str; 6] = [
    "creationTimestamp",
    "generation",
    "managedFields",
    "resourceVersion",
    "selfLink",
    "uid",
];

pub struct Object {
    /// The file and line of its document.
    pub origin: String,
    pub namespace: String,
    /// A map with an `apiVersion` and a `kind`.
    pub value: Value,
    pub fate: Fate,
    /// The comments above it.
    pub comments: String,
    /// The original text, if the object was a YAML document of its own.
    pub text: Option<String>,
    /// New objects that it needs, to be printed before it.
    pub needs: Vec<Value>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Untouched,
    /// Another object of the input owns this one, and is converted in its place.
    Dependent,
    Changed,
    /// The object's contents have been merged into other objects.
    Absorbed,
}

impl Object {
    fn api_version(&self) -> &str {
        text(&self.value["apiVersion"])
    }

    pub fn kind(&self) -> &str {
        text(&self.value["kind"])
    }

    pub fn name(&self) -> &str {
        let metadata = &self.value["metadata"];
        let name = metadata["name"].as_str();
        name.unwrap_or_else(|| text(&metadata["generateName"]))
    }

    /// Its version, if it is in `group` and still to be converted.
    pub fn version_in(&self, group: &str) -> Option<&str> {
        let (own, version) = self.api_version().split_once('/')?;
        (own == group && self.fate == Fate::Untouched).then_some(version)
    }

    /// Replaces the value, and removes the fields that would keep it from being created.
    pub fn change_to(&mut self, mut value: Value) {
        remove(&mut value, "", "status");
        for field in SET_BY_THE_SERVER {
            remove(&mut value, "/metadata", field);
        }
        let last_applied = "kubectl.kubernetes.io/last-applied-configuration";
        remove(&mut value, "/metadata/annotations", last_applied);
        if self.value["metadata"]["uid"].is_string() {
            forget_its_life(&mut value);
        }
        self.value = value;
        self.fate = Fate::Changed;
    }
}

/// Removes what controllers have added to an object that was read from a cluster.
fn forget_its_life(value: &mut Value) {
    remove(value, "/metadata", "finalizers");
    match text(&value["kind"]) {
        "Pod" => drop(remove(value, "/spec", "nodeName")),
        "Job" if value["spec"]["manualSelector"] != true => {
            remove(value, "/spec", "selector");
            for labels in ["/metadata/labels", "/spec/template/metadata/labels"] {
                remove(value, labels, "controller-uid");
                remove(value, labels, "batch.kubernetes.io/controller-uid");
            }
        }
        _ => {}
    }
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} {}", self.origin, self.kind(), self.name())
    }
}

/// Marks the objects whose owner is in the input, such as the ReplicaSets and pods that `kubectl get
/// all` lists. Their owners would undo any change to them.
pub fn set_aside_dependents(objects: &mut [Object]) {
    let uid = |object: &Object| Some(object.value["metadata"]["uid"].as_str()?.to_owned());
    let present: HashSet<_> = objects.iter().filter_map(uid).collect();
    for object in objects {
        let mut owners = items(&object.value["metadata"]["ownerReferences"]).iter();
        if owners.any(|owner| owner["controller"] == true && present.contains(text(&owner["uid"])))
        {
            object.fate = Fate::Dependent;
        }
    }
}

/// The string in `value`, or an empty one if `value` is something else.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// A scalar's text, whether YAML made a string or a number of it.
pub fn written(scalar: &Value) -> String {
    let text = scalar.as_str();
    text.map_or_else(|| scalar.to_string(), String::from)
}

/// The list in `value`, or an empty one if `value` is something else.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn items_mut(value: Option<&mut Value>) -> &mut [Value] {
    value
        .and_then(Value::as_array_mut)
        .map_or(&mut [], |items| items)
}

/// Removes a field of the map at `pointer`, keeping the others' order.
pub fn remove(value: &mut Value, pointer: &str, field: &str) -> Option<Value> {
    let map = value.pointer_mut(pointer)?.as_object_mut()?;
    map.shift_remove(field)
}

/// Adds `item` to the list at `path`, which is made if it is missing.
pub fn append(mut value: &mut Value, path: &[&str], item: Value) -> Outcome {
    for key in path {
        if !value.is_object() && !value.is_null() {
            return refuse("", format!("what holds {key} is not a map"));
        }
        value = &mut value[key];
    }
    match value {
        Value::Null => *value = json!([item]),
        Value::Array(list) => list.push(item),
        _ => return refuse("", format!("{} is not a list", path.join("."))),
    }
    Ok(())
}

/// Renames a field, and keeps its position.
pub fn rename(map: &mut Map<String, Value>, from: &str, to: &str) {
    let renamed = |(key, value)| (if key == from { to.into() } else { key }, value);
    *map = std::mem::take(map).into_iter().map(renamed).collect();
}

/// The maps directly inside `value` or inside its lists, each paired with its field's name. `status`
/// is skipped.
pub fn children(value: &Value) -> impl Iterator<Item = (String, &Value)> {
    let fields = value.as_object().into_iter().flatten();
    fields
        .filter(|(name, _)| *name != "status")
        .flat_map(|(name, field)| {
            let listed = items(field).iter().enumerate();
            let listed = listed.map(move |(index, item)| (format!("{name}[{index}]"), item));
            listed.chain(field.is_object().then(|| (name.clone(), field)))
        })
}

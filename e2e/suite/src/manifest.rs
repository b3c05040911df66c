//! Building manifests from fragments.

use serde_json::Value;

/// Parses a fragment of a manifest, such as `{memory: 25%}`.
#[track_caller]
pub fn yaml(text: &str) -> Value {
    match serde_saphyr::from_str(text) {
        Ok(value) => value,
        Err(error) => panic!("{text} is not YAML: {error}"),
    }
}

pub(crate) fn push(list: &mut Value, item: Value) {
    list.as_array_mut().expect("a list").push(item);
}

pub(crate) fn merge(into: &mut Value, from: Value) {
    match from {
        Value::Object(fields) => {
            for (name, value) in fields {
                merge(&mut into[name], value);
            }
        }
        other => *into = other,
    }
}

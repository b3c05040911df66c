//! Builds selectors from users' text, which is always quoted so that it cannot become CEL.

use aliquot_api::DRIVER;
use serde_json::Value;

/// `text` as a CEL string. Each of JSON's escapes means the same in CEL.
pub fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

/// A selector for the GPUs whose product name contains one of `models`, in any letter case.
pub fn any_model<'a>(models: impl IntoIterator<Item = &'a str>) -> String {
    let name = attribute("productName");
    let tests = models.into_iter().map(|model| {
        let model = literal(&model.to_ascii_lowercase());
        format!("{name}.lowerAscii().contains({model})")
    });
    let any = tests.reduce(|any, test| format!("{any} || {test}"));
    any.unwrap_or_else(|| "false".into())
}

pub(crate) fn any_uuid<'a>(uuids: impl IntoIterator<Item = &'a str>) -> String {
    let uuids = Vec::from_iter(uuids.into_iter().map(literal));
    format!("{} in [{}]", attribute("uuid"), uuids.join(", "))
}

/// How a selector reads one of Aliquot's attributes.
pub fn attribute(name: &str) -> String {
    format!("device.attributes[{}].{name}", literal(DRIVER))
}

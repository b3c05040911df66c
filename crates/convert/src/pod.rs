//! Finds the pods in an object by their shape, so that any kind of workload is covered.

use serde_json::Value;

use crate::object::{Fate, Object};
use crate::report::{Outcome, Remark, Report, Under};

pub const CONTAINER_LISTS: [&str; 2] = ["initContainers", "containers"];

/// Calls `edit` with each pod or pod template of `object`: a map with a `spec`, and perhaps
/// `metadata`. Returns whether it went through them all without a problem.
pub fn edit_each(
    object: &mut Object,
    report: &mut Report,
    mut edit: impl FnMut(&mut Value, &Object) -> Outcome,
) -> bool {
    edit_each_with_warnings(object, report, |pod, object| {
        edit(pod, object).map(|()| Vec::new())
    })
}

/// [`edit_each`], for an `edit` that returns its warnings.
pub fn edit_each_with_warnings(
    object: &mut Object,
    report: &mut Report,
    mut edit: impl FnMut(&mut Value, &Object) -> Outcome<Vec<Remark>>,
) -> bool {
    if !matches!(object.fate, Fate::Untouched | Fate::Changed) {
        return true;
    }
    let mut value = object.value.clone();
    let outcome = visit(&mut value, &mut |pod| edit(pod, object));
    let Some(warnings) = report.check(object, outcome) else {
        return false;
    };
    for warning in &warnings {
        report.warn(object, warning);
    }
    if value != object.value {
        object.change_to(value);
    }
    true
}

fn visit(
    value: &mut Value,
    edit: &mut dyn FnMut(&mut Value) -> Outcome<Vec<Remark>>,
) -> Outcome<Vec<Remark>> {
    if value["spec"]["containers"].is_array() {
        return edit(value);
    }
    let mut warnings = Vec::new();
    let mut enter = |field: &str, child: &mut Value| -> Outcome {
        let below = visit(child, edit).under(field)?;
        warnings.extend(below.into_iter().map(|remark| remark.under(field)));
        Ok(())
    };
    let fields = value.as_object_mut().into_iter().flatten();
    for (name, field) in fields.filter(|(name, _)| *name != "status") {
        if let Value::Array(items) = field {
            for (index, item) in items.iter_mut().enumerate() {
                enter(&format!("{name}[{index}]"), item)?;
            }
        } else {
            enter(name, field)?;
        }
    }
    Ok(warnings)
}

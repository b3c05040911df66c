//! A claim's constraints.

use aliquot_api::{Attribute, DRIVER, names_request};
use serde_json::Value;

use super::NVIDIA;
use super::request::Taken;
use crate::object::{items, text};
use crate::report::{Outcome, Remark, refuse};

pub fn convert(constraint: &mut Value, taken: &Taken<'_>) -> Outcome {
    let listed = items(&constraint["requests"]).to_vec();
    let applies =
        |name: &str| listed.is_empty() || listed.iter().any(|l| names_request(text(l), name));
    for field in ["matchAttribute", "distinctAttribute"] {
        let Some(written) = constraint[field].as_str().map(String::from) else {
            continue;
        };
        let Some((NVIDIA, name)) = written.split_once('/') else {
            if Attribute::find(&written).is_none() {
                return refuse(
                    field,
                    format!("Aliquot's GPUs have no attribute {written:?}"),
                );
            }
            continue;
        };
        for (request, done) in taken.iter().filter(|(request, _)| applies(&request.name)) {
            let name = done
                .device
                .attribute(name)
                .map_err(|e| Remark::new(field, e))?;
            if field == "matchAttribute" && name == "uuid" && done.count > 1 {
                return refuse(
                    field,
                    format!(
                        "in Aliquot a count means different GPUs; write {:?} as {} requests",
                        request.name, done.count
                    ),
                );
            }
            constraint[field] = format!("{DRIVER}/{name}").into();
        }
    }
    Ok(())
}

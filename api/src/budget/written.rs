//! Amounts as they are written in objects.

use std::collections::BTreeMap;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Allowance, Bytes, InvalidConfig, InvalidValue, Measure};

/// The most GPUs in a limit. It is far above any cluster, and low enough that an amount in
/// millionths is exact.
const MOST: f64 = 1e9;

/// Amounts of GPU memory, compute, GPUs and units of classes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Amounts {
    /// A size, such as 160Gi.
    #[serde(skip_serializing_if = "Option::is_none")]
    memory: Option<Scalar>,
    /// In percent of a GPU, so 200 is all of two.
    #[serde(skip_serializing_if = "Option::is_none")]
    compute: Option<Scalar>,
    /// GPUs' worth. A share counts as the larger of its parts of a GPU's memory and compute.
    #[serde(skip_serializing_if = "Option::is_none")]
    gpus: Option<Scalar>,
    /// Units of each DeviceClass. A request takes one for each of its GPUs.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    classes: BTreeMap<String, Scalar>,
}

/// A number or a string, which a CRD's schema has no type for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(inline)]
struct Scalar(#[schemars(schema_with = "anything")] Value);

fn anything(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"x-kubernetes-preserve-unknown-fields": true})
}

impl Amounts {
    pub fn read(&self) -> Result<Allowance, InvalidConfig> {
        let totals = [
            (Measure::Memory, &self.memory),
            (Measure::Compute, &self.compute),
            (Measure::Gpus, &self.gpus),
        ];
        let totals = (totals.into_iter()).filter_map(|(of, amount)| Some((of, amount.as_ref()?)));
        let classes = (self.classes.iter()).map(|(name, n)| (Measure::Class(name.clone()), n));
        let read = |(measure, Scalar(written)): (Measure, &Scalar)| {
            let text = (written.as_str()).map_or_else(|| written.to_string(), str::to_owned);
            let amount = parse(&measure, text.trim());
            let amount = amount.map_err(|problem| InvalidConfig::field(&measure, problem))?;
            Ok((measure, amount))
        };
        totals.chain(classes).map(read).collect()
    }
}

#[expect(clippy::cast_possible_truncation, reason = "the range is checked")]
fn parse(measure: &Measure, text: &str) -> Result<u64, InvalidValue> {
    let whole = |number: &str| {
        (number.parse::<u32>().map(u64::from))
            .map_err(|_| InvalidValue::new(text, "is not a whole number from 0 up"))
    };
    match measure {
        Measure::Memory if text.parse::<crate::Quantity>() == Ok(0.into()) => Ok(0),
        Measure::Memory => text.parse().map(Bytes::as_mib),
        Measure::Compute => whole(text.strip_suffix('%').unwrap_or(text).trim_end()),
        Measure::Class(_) => whole(text),
        Measure::Gpus => (text.parse::<f64>().ok())
            .filter(|gpus| (0.0..=MOST).contains(gpus))
            .map(|gpus| (gpus * Measure::ONE_GPU as f64).round() as u64)
            .ok_or_else(|| InvalidValue::new(text, "is not a number of GPUs, such as 2 or 0.5")),
    }
}

impl FromIterator<(Measure, u64)> for Amounts {
    fn from_iter<I: IntoIterator<Item = (Measure, u64)>>(amounts: I) -> Self {
        let mut written = Self::default();
        for (measure, amount) in amounts {
            let scalar = Scalar(match measure {
                Measure::Memory => json!(Bytes::mib(amount)),
                // The API server would turn 2.0 into 2, which would then look like a change.
                Measure::Gpus if amount % Measure::ONE_GPU == 0 => json!(amount / Measure::ONE_GPU),
                Measure::Gpus => json!(amount as f64 / Measure::ONE_GPU as f64),
                Measure::Compute | Measure::Class(_) => json!(amount),
            });
            match measure {
                Measure::Memory => written.memory = Some(scalar),
                Measure::Compute => written.compute = Some(scalar),
                Measure::Gpus => written.gpus = Some(scalar),
                Measure::Class(name) => drop(written.classes.insert(name, scalar)),
            }
        }
        written
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(amounts: Value) -> Result<Allowance, InvalidConfig> {
        serde_json::from_value::<Amounts>(amounts).unwrap().read()
    }

    #[test]
    fn numbers_may_be_quoted_and_what_is_written_reads_back() {
        let plain = read(json!({"memory": 0, "compute": 150, "gpus": 0.25, "classes": {"a": 2}}));
        let quoted =
            json!({"memory": "0Gi", "compute": "150%", "gpus": " 0.25", "classes": {"a": "2"}});
        assert_eq!(plain, read(quoted));
        let plain = plain.unwrap();
        assert_eq!(plain.get(&Measure::Gpus), Some(250_000));
        assert_eq!(plain.iter().collect::<Amounts>().read(), Ok(plain));
    }

    #[test]
    fn an_amount_that_cannot_be_read_is_an_error_that_names_its_field() {
        for (amounts, field) in [
            (json!({"memory": "lots"}), "memory"),
            (json!({"memory": 80}), "memory"),
            (json!({"compute": -1}), "compute"),
            (json!({"gpus": "NaN"}), "gpus"),
            (json!({"gpus": [1]}), "gpus"),
            (json!({"classes": {"a": 1.5}}), "classes.a"),
        ] {
            let error = read(amounts).unwrap_err().to_string();
            assert!(error.starts_with(&format!("{field}: ")), "{error}");
        }
    }
}

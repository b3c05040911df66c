//! What a pod's annotations say of all its GPUs.

use aliquot_api::Strategy;
use serde_json::{Map, Value, json};

use crate::cel::{any_model, any_uuid};
use crate::pod::text;
use crate::{Dialect, InvalidPod};

/// Kubernetes' limit on one selector.
const MAX_EXPRESSION_BYTES: usize = 10 * 1024;

/// More models than there are on the market, and few enough to stay within a selector's cost limit.
const MAX_MODELS: usize = 32;

pub struct PodConfig {
    pub selectors: Vec<Value>,
    pub same_numa_node: bool,
    /// Fields of a GpuConfig.
    pub config: Map<String, Value>,
}

/// An annotation that is a comma-separated list, and not empty.
struct List<'a> {
    annotation: &'a str,
    text: String,
}

impl<'a> List<'a> {
    fn find(annotations: &Value, annotation: Option<&'a String>) -> Option<Self> {
        let annotation = annotation?;
        let text = text(&annotations[annotation]);
        Some(Self { annotation, text }).filter(|list| list.entries().count() > 0)
    }

    fn entries(&self) -> impl Iterator<Item = &str> {
        let entries = self.text.split(',').map(str::trim);
        entries.filter(|entry| !entry.is_empty())
    }

    fn invalid(&self, problem: String) -> InvalidPod {
        InvalidPod::Annotation {
            annotation: self.annotation.into(),
            problem,
        }
    }

    fn selector(&self, test: String, wanted: bool) -> Result<Value, InvalidPod> {
        let expression = if wanted { test } else { format!("!({test})") };
        if expression.len() > MAX_EXPRESSION_BYTES {
            let problem = format!("is too long for a selector of {MAX_EXPRESSION_BYTES} bytes");
            return Err(self.invalid(problem));
        }
        Ok(json!({"cel": {"expression": expression}}))
    }
}

impl Dialect {
    /// Reads the pod's annotations, and adds those that cannot be honoured to `losses`.
    pub(crate) fn pod_config(
        &self,
        annotations: &Value,
        losses: &mut Vec<String>,
    ) -> Result<PodConfig, InvalidPod> {
        let mut config = json!({});
        for (annotation, meanings) in &self.settings {
            let list = List::find(annotations, Some(annotation));
            let mut chosen = None;
            for entry in list.iter().flat_map(List::entries) {
                match meanings.get(&entry.to_ascii_lowercase()) {
                    Some(fields) => chosen = chosen.or(Some(fields)),
                    None => losses.push(format!(
                        "annotation {annotation}: {entry:?} has no counterpart in Aliquot"
                    )),
                }
            }
            json_patch::merge(&mut config, &chosen.cloned().unwrap_or_default().into());
        }
        Ok(PodConfig {
            selectors: self.selectors(annotations)?,
            same_numa_node: is_true(List::find(annotations, self.same_numa_node.as_ref()))?,
            config: config.as_object().cloned().unwrap_or_default(),
        })
    }

    /// The strategy that the pod's annotation names. It applies to whole GPUs too.
    pub(crate) fn named_strategy(
        &self,
        annotations: &Value,
    ) -> Result<Option<Strategy>, InvalidPod> {
        let Some(named) = List::find(annotations, self.strategy.as_ref()) else {
            return Ok(None);
        };
        match &*named.text.to_ascii_lowercase() {
            "timeslicing" => Ok(Some(Strategy::TimeSlicing)),
            "mps" => Ok(Some(Strategy::Mps)),
            _ => Err(named.invalid(format!("{:?} is neither TimeSlicing nor MPS", named.text))),
        }
    }

    fn selectors(&self, annotations: &Value) -> Result<Vec<Value>, InvalidPod> {
        let [use_models, avoid_models, use_uuids, avoid_uuids] = [
            &self.use_models,
            &self.avoid_models,
            &self.use_uuids,
            &self.avoid_uuids,
        ]
        .map(|annotation| List::find(annotations, annotation.as_ref()));
        let is_silenced = self.use_silences_avoid && use_models.is_some();

        let mut selectors = Vec::new();
        for (list, wanted) in [
            (use_models, true),
            (avoid_models.filter(|_| !is_silenced), false),
        ] {
            let Some(list) = list else { continue };
            if list.entries().count() > MAX_MODELS {
                return Err(list.invalid(format!("lists more than {MAX_MODELS} models")));
            }
            selectors.push(list.selector(any_model(list.entries()), wanted)?);
        }
        for (list, wanted) in [(use_uuids, true), (avoid_uuids, false)] {
            let Some(list) = list else { continue };
            selectors.push(list.selector(any_uuid(list.entries()), wanted)?);
        }
        Ok(selectors)
    }
}

/// Parses a boolean as Go does.
fn is_true(flag: Option<List<'_>>) -> Result<bool, InvalidPod> {
    let Some(flag) = flag else { return Ok(false) };
    match &*flag.text.to_ascii_lowercase() {
        "true" | "t" | "1" => Ok(true),
        "false" | "f" | "0" => Ok(false),
        _ => Err(flag.invalid(format!("{:?} is neither true nor false", flag.text))),
    }
}

//! A pod's node selector and node affinity, where they name the old system's labels.

use aliquot_dialect::{attribute, literal};
use serde_json::{Value, json};

use super::{is_among, prune};
use crate::object::{append, items, items_mut, remove, text, written};
use crate::report::{Outcome, Remark, refuse};

const AFFINITY: &str = "/spec/affinity/nodeAffinity";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

/// GPU Feature Discovery's label for a node's model.
const PRODUCT: &str = "nvidia.com/gpu.product";

/// The labels that say which system a node has, or how that is set up.
const OLD: [&str; 11] = [
    "gpushare",
    "hami.io/*",
    "nos.nebuly.com/*",
    "nvshare.com/*",
    "nvidia.com/gpu.present",
    "nvidia.com/gpu.deploy.*",
    "nvidia.com/device-plugin.config",
    "nvidia.com/dra-kubelet-plugin",
    "nvidia.com/mig.config*",
    "nvidia.com/mig.strategy",
    "nvidia.com/mig-*",
];

/// The labels by which a pod got a replica where its limit said `nvidia.com/gpu`.
const SHARING: [&str; 3] = [
    "nvidia.com/gpu.replicas",
    "nvidia.com/gpu.sharing-strategy",
    "nvidia.com/mps.capable",
];

struct Clearing<'a> {
    /// The spec of the claim that has just been made for the pod.
    claim: Option<&'a mut Value>,
    warnings: Vec<Remark>,
}

pub fn clear(pod: &mut Value, claim: Option<&mut Value>) -> Outcome<Vec<Remark>> {
    let mut clearing = Clearing {
        claim,
        warnings: Vec::new(),
    };
    let selector = pod["spec"]["nodeSelector"].as_object().cloned();
    for (key, value) in selector.into_iter().flatten() {
        let rule = json!({"key": key, "operator": "In", "values": [value]});
        if !clearing.keeps(&rule, &format!("spec.nodeSelector.{key}"), true)? {
            remove(pod, "/spec/nodeSelector", &key);
            prune(pod, "/spec/nodeSelector");
        }
    }

    let terms = format!("{AFFINITY}/{REQUIRED}/nodeSelectorTerms");
    let terms = items_mut(pod.pointer_mut(&terms));
    let (is_alone, mut any_node_does) = (terms.len() == 1, false);
    for term in terms {
        any_node_does |= clearing.empties(term, REQUIRED, is_alone)?;
    }
    // Terms are alternatives, and an empty one would match no node instead of every node.
    if any_node_does {
        remove(pod, AFFINITY, REQUIRED);
        prune(pod, AFFINITY);
    }

    let pointer = format!("{AFFINITY}/{PREFERRED}");
    if let Some(Value::Array(preferences)) = pod.pointer_mut(&pointer) {
        for mut weighted in std::mem::take(preferences) {
            let term = weighted.get_mut("preference");
            if !term.map_or(Ok(false), |term| clearing.empties(term, PREFERRED, false))? {
                preferences.push(weighted);
            }
        }
        prune(pod, &pointer);
    }
    Ok(clearing.warnings)
}

impl Clearing<'_> {
    /// Removes the old system's rules from one of the terms in `list`, and returns whether the term
    /// is now empty.
    fn empties(&mut self, term: &mut Value, list: &str, must_hold: bool) -> Outcome<bool> {
        let Some(Value::Array(rules)) = term.get_mut("matchExpressions") else {
            return Ok(false);
        };
        let had_some = !rules.is_empty();
        for rule in std::mem::take(rules) {
            let field = format!("spec.affinity.nodeAffinity.{list}: {}", text(&rule["key"]));
            if self.keeps(&rule, &field, must_hold)? {
                rules.push(rule);
            }
        }
        prune(term, "/matchExpressions");
        Ok(had_some && *term == json!({}))
    }

    /// Whether a rule on a label stays. Only a required rule (`must_hold`) can move into the claim.
    fn keeps(&mut self, rule: &Value, field: &str, must_hold: bool) -> Outcome<bool> {
        let key = text(&rule["key"]);
        let values = Vec::from_iter(items(&rule["values"]).iter().map(written));
        // YAML reads a bare `on` as true.
        let is_hamis = key == "gpu" && (values == ["on"] || rule["values"] == json!([true]));
        let (keeps, message) = if SHARING.contains(&key) {
            let message = "removed, since Aliquot's nodes need not have this label; if it was for \
                a replica of a GPU, check that the claim has the size that you mean";
            (false, message)
        } else if is_hamis || is_among(key, &OLD) {
            let message = "removed, since Aliquot's nodes need not have this label, \
                and a claim keeps the pod on them";
            (false, message)
        } else if key == PRODUCT && must_hold && self.select_models(rule, &values, field)? {
            let message = match values.iter().any(|value| value.ends_with("-SHARED")) {
                true => {
                    "now a selector in the claim; it was for a replica of a GPU, \
                    so check that the claim has the size that you mean"
                }
                false => "now a selector in the claim",
            };
            (false, message)
        } else if key.starts_with("nvidia.com/") {
            let message = "this was kept, but Aliquot sets no such label; keep GPU Feature \
                Discovery on its nodes, or use a selector in the claim instead";
            (true, message)
        } else {
            return Ok(true);
        };
        self.warnings.push(Remark::new(field, message));
        Ok(keeps)
    }

    /// Gives each of the claim's requests the rule on [`PRODUCT`], and returns whether it could.
    fn select_models(&mut self, rule: &Value, values: &[String], field: &str) -> Outcome<bool> {
        let (Some(claim), operator @ ("In" | "NotIn")) = (&mut self.claim, text(&rule["operator"]))
        else {
            return Ok(false);
        };
        if let Some((model, profile)) = values.iter().find_map(|value| value.split_once("-MIG-")) {
            let profile = profile.trim_end_matches("-SHARED");
            let problem = format!(
                "no node will have this value; write {model}, and the limit nvidia.com/mig-{profile}"
            );
            return refuse(field, problem);
        }
        let is_shared = |value: &String| value.ends_with("-SHARED");
        // A pod that avoids a model's shared replicas may still use the model itself.
        let values = (values.iter()).filter(|value| operator == "In" || !is_shared(value));
        let models = Vec::from_iter(values.map(|model| literal(model.trim_end_matches("-SHARED"))));
        let name = attribute("productName");
        let test = format!("{name}.replace(\" \", \"-\") in [{}]", models.join(", "));
        let expression = match operator {
            "In" => test,
            _ => format!("!({test})"),
        };
        let selector = json!({"cel": {"expression": expression}});
        for request in items_mut(claim.pointer_mut("/devices/requests")) {
            if items(&request["firstAvailable"]).is_empty() {
                append(request, &["exactly", "selectors"], selector.clone())?;
            }
            for alternative in items_mut(request.get_mut("firstAvailable")) {
                append(alternative, &["selectors"], selector.clone())?;
            }
        }
        Ok(true)
    }
}

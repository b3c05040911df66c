//! Why a pod's limits on GPUs have not become a claim. It goes by the built-in dialects, and reads
//! the pod with the webhook's own code.

use aliquot_dialect::{
    CLAIM_ALIAS, CLASS_PREFIX, Dialects, SHORT_FORM, extended_resources, is_other_systems,
};
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use super::hints::resources;

const LABEL: &str = "aliquot.dev/dialect";

/// What the pod's labels, or else its namespace's, say of its dialect.
#[derive(Clone, Copy)]
enum Label<'a> {
    OnPod(&'a str),
    OnNamespace(&'a str),
    Absent,
    /// The pod has no such label, and the user may not read the namespace.
    Unknown,
}

#[derive(Debug, PartialEq)]
pub enum Finding {
    /// The limits are for Aliquot, so the pod will never start.
    Stuck(String),
    /// The limits may be meant for another system.
    Foreign(String),
}

/// `None` if the pod has no such limits.
pub async fn find(client: &Client, pod: &Pod) -> Option<Finding> {
    if let Some(own) = pod.labels().get(LABEL) {
        return judge(pod, Label::OnPod(own));
    }
    let namespaces = Api::<Namespace>::all(client.clone());
    match namespaces.get_metadata(client.default_namespace()).await {
        Ok(namespace) => {
            let label = namespace.labels().get(LABEL);
            judge(
                pod,
                label.map_or(Label::Absent, |it| Label::OnNamespace(it)),
            )
        }
        Err(_) => judge(pod, Label::Unknown),
    }
}

/// The classes that the pod's limits still ask for by their own names.
pub fn class_names(pod: &Pod) -> Vec<String> {
    let resources = extended_resources(&json!(pod));
    let names = (resources.iter()).filter_map(|resource| resource.strip_prefix(CLASS_PREFIX));
    names.map(String::from).collect()
}

fn judge(pod: &Pod, label: Label<'_>) -> Option<Finding> {
    let dialects = Dialects::built_in();
    let (chosen, holder) = match label {
        Label::OnPod(name) => (Some(name), "the pod"),
        Label::OnNamespace(name) => (Some(name), "the namespace"),
        Label::Absent | Label::Unknown => (None, "the namespace"),
    };
    let read = |dialect| dialects.translate(&json!(pod), dialect, &json!({"name": CLAIM_ALIAS}));
    let known = chosen.filter(|name| dialects.get(name).is_some());
    match read(known) {
        Ok(None) => {}
        Ok(Some(_)) => {
            let cause = known.map_or_else(
                || "Aliquot's webhook was installed".into(),
                |name| {
                    format!("{holder} had the label {LABEL}={name}, or the webhook was installed")
                },
            );
            return Some(Finding::Stuck(format!(
                "its limits were not turned into a claim, because the webhook did not see the pod. \
                 It may have been created before {cause}. Create the pod again"
            )));
        }
        Err(refusal) => {
            return Some(Finding::Stuck(format!(
                "the webhook did not see the pod, and would refuse it: {refusal}"
            )));
        }
    }

    let limits = resources(pod).flat_map(|one| one.limits.iter().flatten());
    let names = limits.filter(|(_, amount)| amount.0 != "0");
    let names = names.map(|(name, _)| name.as_str());
    let is_known = |name: &str| dialects.iter().any(|(_, one)| one.has_name(name));
    let (names, unknown): (Vec<_>, Vec<_>) =
        (names.filter(|name| is_other_systems(name))).partition(|name| is_known(name));
    let Some(first) = names.first() else {
        return Some(Finding::Foreign(format!(
            "No built-in dialect has the name {}. If it is a GPU's, write a size such as \
             aliquot.dev/gpu-memory: 8Gi in its place, or have an admin add the name to the \
             chart's dialects",
            unknown.first()?
        )));
    };
    let fitting = (dialects.iter()).filter(|(name, dialect)| {
        *name != SHORT_FORM && names.iter().all(|name| dialect.has_name(name))
    });
    let fitting = Vec::from_iter(fitting.map(|(name, _)| name));
    let Some(example) = fitting.first() else {
        let names = names.join(", ");
        let advice = format!("No one dialect has all of {names}; use one system's names");
        return Some(Finding::Foreign(advice));
    };
    let labels = Vec::from_iter(fitting.iter().map(|name| format!("{LABEL}={name}"))).join(" or ");
    let advice = match (chosen, label) {
        (Some(name), _) if known.is_none() && name != "none" => format!(
            "If the chart adds a dialect {name} that has {first}, the webhook did not see the pod. \
             If not, change {holder}'s label to {labels}. Then create the pod again"
        ),
        (Some(name), _) => format!(
            "For Aliquot to serve {first}, change {holder}'s label {LABEL} from {name} to {}, and \
             create the pod again",
            fitting.join(" or ")
        ),
        (None, Label::Unknown) => format!(
            "For Aliquot to serve {first}, the namespace, which you may not read, or the pod needs \
             the label {labels}. Once either has it, create the pod again"
        ),
        (None, _) => format!(
            "For Aliquot to serve {first}, label the namespace {labels}, and create the pod again"
        ),
    };
    Some(Finding::Foreign(match read(Some(example)) {
        Ok(_) => advice,
        Err(refusal) => format!("{advice}. Before that, correct {refusal}"),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn said(limit: &str, label: Label<'_>) -> Option<Finding> {
        let resources = json!({"limits": {"cpu": "1", limit: "1"}});
        let pod = json!({"spec": {"containers": [{"name": "a", "resources": resources}]}});
        judge(&serde_json::from_value(pod).unwrap(), label)
    }

    #[test]
    fn a_pod_whose_dialect_is_on_was_missed_by_the_webhook_or_is_wrong() {
        for (limit, label, part) in [
            ("aliquot.dev/gpu", Label::Absent, "Create the pod again"),
            ("aliquot.dev/gpu", Label::OnPod("none"), "did not see"),
            (
                "aliquot.dev/gpumem",
                Label::Absent,
                "there is no aliquot.dev/gpumem; use aliquot.dev/gpu, ",
            ),
            (
                "nvidia.com/gpumem",
                Label::OnNamespace("hami"),
                "before the namespace had the label aliquot.dev/dialect=hami",
            ),
            ("nvidia.com/gpu.shared", Label::OnPod("nvidia"), "replicas"),
        ] {
            let said = said(limit, label);
            let is_right = matches!(&said, Some(Finding::Stuck(text)) if text.contains(part));
            assert!(is_right, "{limit}: {said:?}");
        }
    }

    #[test]
    fn another_systems_limit_is_given_the_label_that_it_lacks() {
        for (limit, label, part) in [
            (
                "nvidia.com/gpu",
                Label::Absent,
                "namespace aliquot.dev/dialect=hami or aliquot.dev/dialect=nvidia,",
            ),
            ("nvidia.com/gpumem", Label::OnPod("own"), "a dialect own"),
            ("nvidia.com/gpumem", Label::Unknown, "you may not read"),
            (
                "nvidia.com/gpumem",
                Label::OnPod("none"),
                "the pod's label aliquot.dev/dialect from none to hami,",
            ),
            (
                "nvidia.com/gpu.shared",
                Label::OnNamespace("hami"),
                "from hami to nvidia, and create the pod again. Before that, correct container a",
            ),
            (
                "nvidia.com/gpu-10gb",
                Label::OnNamespace("nvidia"),
                "No built-in dialect has the name nvidia.com/gpu-10gb",
            ),
        ] {
            let said = said(limit, label);
            let is_right = matches!(&said, Some(Finding::Foreign(text)) if text.contains(part));
            assert!(is_right, "{limit}: {said:?}");
        }
        assert_eq!(said("example.com/fpga", Label::OnNamespace("hami")), None);
    }
}

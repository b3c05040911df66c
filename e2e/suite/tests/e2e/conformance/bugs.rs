//! The claims on which kube-scheduler 1.34.3 is known to be wrong, and so is no reference.

use k8s_openapi::api::resource::v1::{DeviceClaim, DeviceRequest};
use nvidia_sim_protocol::Model;
use serde_json::Value;

pub fn known_bug(devices: &Value, models: &[Model]) -> Option<&'static str> {
    let text = devices.to_string();
    if text.contains(r#""capacity":"#) && models.iter().any(|model| *model != models[0]) {
        return Some("kubernetes/kubernetes#133705: another GPU's capacity is checked");
    }
    if text.contains(".5Gi") && text.contains("asInteger") {
        return Some("a quantity that has been compared with a fraction is no longer an integer");
    }

    let claim: DeviceClaim = serde_json::from_value(devices.clone()).expect("it is a claim");
    let mut requests = claim.requests.iter().flatten();
    let mut later_alternatives =
        (requests.clone()).flat_map(|r| r.first_available.iter().flatten().skip(1));
    if later_alternatives.any(|sub| sub.allocation_mode.is_some()) {
        return Some(
            "an alternative with All shares cached selector results with the one before it",
        );
    }

    let constraints = claim.constraints.iter().flatten();
    let distinct = constraints.filter(|constraint| constraint.distinct_attribute.is_some());
    let is_covered = |request: &str, name: &str| {
        distinct.clone().any(|constraint| {
            let listed = constraint.requests.as_deref().unwrap_or_default();
            listed.is_empty()
                || listed
                    .iter()
                    .any(|listed| listed == request || listed == name)
        })
    };
    requests
        .any(|request| of_several_gpus(request).any(|name| is_covered(&request.name, &name)))
        .then_some("kubernetes/kubernetes#135022: distinctAttribute within one request")
}

/// The names of the request, or of its alternatives, that may take more than one GPU.
fn of_several_gpus(request: &DeviceRequest) -> impl Iterator<Item = String> {
    let exact = request
        .exactly
        .iter()
        .map(|exact| (request.name.clone(), exact.count));
    let alternatives = request.first_available.iter().flatten();
    let alternatives =
        alternatives.map(|sub| (format!("{}/{}", request.name, sub.name), sub.count));
    exact
        .chain(alternatives)
        .filter(|(_, count)| *count != Some(1))
        .map(|(name, _)| name)
}

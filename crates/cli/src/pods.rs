//! What a pod's status says about it.

use aliquot_api::CONDITION;
use k8s_openapi::api::core::v1::{Event, Pod, PodCondition, PodResourceClaim};
use k8s_openapi::jiff::Timestamp;
use kube::api::ListParams;
use kube::{Client, Resource, ResourceExt};

use crate::lists;

pub fn node(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

pub fn phase(pod: &Pod) -> &str {
    let phase = pod
        .status
        .as_ref()
        .and_then(|status| status.phase.as_deref());
    phase.unwrap_or("Pending")
}

pub fn claims(pod: &Pod) -> impl Iterator<Item = &PodResourceClaim> {
    (pod.spec.iter()).flat_map(|spec| spec.resource_claims.iter().flatten())
}

/// `None` until Kubernetes has made the claim from its template.
pub fn claim_name<'a>(pod: &'a Pod, entry: &'a PodResourceClaim) -> Option<&'a str> {
    entry.resource_claim_name.as_deref().or_else(|| {
        let mut made = pod
            .status
            .as_ref()?
            .resource_claim_statuses
            .iter()
            .flatten();
        made.find(|made| made.name == entry.name)?
            .resource_claim_name
            .as_deref()
    })
}

/// The condition of that type, if it is false.
pub fn unmet<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    let mut conditions = pod.status.as_ref()?.conditions.iter().flatten();
    conditions.find(|condition| condition.type_ == kind && condition.status == "False")
}

/// Why the controller has given the pod no GPUs.
pub fn refusal(pod: &Pod) -> Option<&PodCondition> {
    unmet(pod, CONDITION)
}

/// Why one of the pod's containers is not running, with that container's last message.
pub fn trouble(pod: &Pod) -> Option<String> {
    let status = pod.status.as_ref();
    if let Some(unscheduled) = unmet(pod, "PodScheduled") {
        return Some(format!(
            "unscheduled: {}",
            unscheduled.message.as_deref().unwrap_or_default()
        ));
    }
    let containers = status.and_then(|status| status.container_statuses.as_deref());
    let Some(containers) = containers.filter(|_| phase(pod) != "Failed") else {
        let message = status.and_then(|status| status.message.clone());
        return message.or_else(|| Some(phase(pod).into()));
    };
    containers.iter().find_map(|container| {
        let state = container
            .state
            .as_ref()
            .filter(|state| state.running.is_none())?;
        let last = container
            .last_state
            .as_ref()
            .and_then(|last| last.terminated.as_ref());
        let (ended, waiting) = (state.terminated.as_ref().or(last), state.waiting.as_ref());
        let reason = waiting.and_then(|waiting| waiting.reason.as_deref());
        let words = (ended.and_then(|ended| ended.message.as_deref()?.trim().lines().last()))
            .or_else(|| waiting?.message.as_deref());
        let parts = [reason.or(Some("Stopped")), words];
        Some(Vec::from_iter(parts.into_iter().flatten()).join(": "))
    })
}

pub fn seconds_since(time: Timestamp) -> u64 {
    let seconds = Timestamp::now().duration_since(time).as_secs();
    seconds.try_into().unwrap_or(0)
}

/// The latest warning event about `object` whose reason is `wanted`. `None` if there is none, or if
/// events cannot be read.
pub async fn last_warning(
    client: &Client,
    object: &impl Resource,
    wanted: impl Fn(&str) -> bool,
) -> Option<String> {
    let fields = format!("involvedObject.uid={},type=Warning", object.uid()?);
    let params = ListParams::default().fields(&fields);
    let events = lists::whole::<Event>(client, Some(&object.namespace()?), params).await;
    let events = events
        .ok()?
        .into_iter()
        .filter(|event| event.reason.as_deref().is_some_and(&wanted));
    events
        .max_by_key(|event| event.last_timestamp.clone())?
        .message
}

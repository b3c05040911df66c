use aliquot_api::{CONDITION, GrantId};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::ResourceClaim;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};

use crate::model::{Condition, DRAINABLE_LABEL, Key, LATE_GRANT, PodClaim, PodRef, Replacement};

/// An event is gone after an hour. The condition lasts for as long as the pod waits.
pub(super) async fn set_condition(
    client: &Client,
    pod: &PodRef,
    condition: &Condition,
    new_reason: bool,
) -> kube::Result<()> {
    let Condition {
        allocated,
        reason,
        message,
    } = condition;
    let mut condition = json!({
        "type": CONDITION,
        "status": if *allocated { "True" } else { "False" },
        "reason": reason,
        "message": message,
    });
    if new_reason {
        condition["lastTransitionTime"] = json!(Time(Timestamp::now()));
    }
    add_status(client, pod, json!({"conditions": [condition]})).await
}

pub(super) async fn nominate(
    client: &Client,
    pod: &PodRef,
    node: Option<&str>,
) -> kube::Result<()> {
    add_status(client, pod, json!({"nominatedNodeName": node})).await
}

pub(super) async fn name_claims(
    client: &Client,
    pod: &PodRef,
    claims: &[PodClaim],
) -> kube::Result<()> {
    let entry = |claim: &PodClaim| json!({"name": claim.alias, "resourceClaimName": claim.key.as_ref().map(|key| &*key.name)});
    let entries = Value::from_iter(claims.iter().map(entry));
    add_status(client, pod, json!({"resourceClaimStatuses": entries})).await
}

/// Any change to a pod makes its kubelet try it again at once.
pub(super) async fn wake_kubelet(
    client: &Client,
    pod: &PodRef,
    grant: &GrantId,
) -> kube::Result<()> {
    annotate(client, pod, json!({LATE_GRANT: grant})).await
}

pub(super) async fn wake_kubelet_again(client: &Client, pod: &PodRef) -> kube::Result<()> {
    let now = Time(Timestamp::now());
    annotate(client, pod, json!({"aliquot.dev/plugin-returned": now})).await
}

pub(super) async fn annotate(
    client: &Client,
    pod: &PodRef,
    annotations: Value,
) -> kube::Result<()> {
    add_metadata(client, pod, "annotations", annotations).await
}

pub(super) async fn label_drainable(
    client: &Client,
    pod: &PodRef,
    is_so: bool,
) -> kube::Result<()> {
    let labels = json!({DRAINABLE_LABEL: is_so.then_some("true")});
    add_metadata(client, pod, "labels", labels).await
}

/// Returns `None` if the pod is gone.
pub(super) async fn read_replacement(
    client: &Client,
    pod: &PodRef,
    claims: &[Key],
) -> kube::Result<Option<Box<Replacement>>> {
    let api = Api::<ResourceClaim>::namespaced(client.clone(), &pod.key.namespace);
    let mut read = Vec::new();
    for claim in claims {
        read.push(api.get(&claim.name).await?);
    }
    // The controller's role lets it list pods, but not get one.
    let named = ListParams::default().fields(&format!("metadata.name={}", pod.key.name));
    let pod = pods(client, pod).list(&named).await?.items.pop();
    Ok(pod.map(|pod| Box::new(Replacement::new(pod, read))))
}

async fn add_metadata(
    client: &Client,
    pod: &PodRef,
    field: &str,
    entries: Value,
) -> kube::Result<()> {
    let patch = json!({"metadata": {"uid": pod.uid, field: entries}});
    let (pods, params) = (pods(client, pod), PatchParams::default());
    pods.patch_metadata(&pod.key.name, &params, &Patch::Merge(patch))
        .await?;
    Ok(())
}

/// Lists are merged, entry by entry.
async fn add_status(client: &Client, pod: &PodRef, status: Value) -> kube::Result<()> {
    let patch = json!({"metadata": {"uid": pod.uid}, "status": status});
    let (pods, params) = (pods(client, pod), PatchParams::default());
    pods.patch_status(&pod.key.name, &params, &Patch::Strategic(patch))
        .await?;
    Ok(())
}

fn pods(client: &Client, pod: &PodRef) -> Api<Pod> {
    Api::namespaced(client.clone(), &pod.key.namespace)
}

use aliquot_api::CONDITION;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::ResourceClaim;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};

use crate::model::{Condition, DRAINABLE_LABEL, Key, PodPatch, PodRef, Replacement};

/// An event is gone after an hour. The condition lasts for as long as the pod waits.
pub async fn set_condition(
    client: &Client,
    pod: &PodRef,
    condition: &Condition,
    new_reason: bool,
) -> kube::Result<()> {
    let mut condition = json!({
        "type": CONDITION,
        "status": if condition.allocated { "True" } else { "False" },
        "reason": condition.reason,
        "message": condition.message,
    });
    if new_reason {
        condition["lastTransitionTime"] = json!(Time(Timestamp::now()));
    }
    add_status(client, pod, json!({"conditions": [condition]})).await
}

pub async fn patch(client: &Client, pod: &PodRef, patch: PodPatch) -> kube::Result<()> {
    let (field, entries) = match patch {
        PodPatch::Nominate(node) => {
            return add_status(client, pod, json!({"nominatedNodeName": node})).await;
        }
        PodPatch::NameClaims(claims) => {
            let entries = Value::from_iter(claims.iter().map(|claim| {
                let name = claim.key.as_ref().map(|key| &*key.name);
                json!({"name": claim.alias, "resourceClaimName": name})
            }));
            return add_status(client, pod, json!({"resourceClaimStatuses": entries})).await;
        }
        PodPatch::Drainable(is_so) => ("labels", json!({DRAINABLE_LABEL: is_so.then_some("true")})),
        PodPatch::Annotate(annotations) => ("annotations", annotations),
        PodPatch::Wake => {
            let now = Time(Timestamp::now());
            ("annotations", json!({"aliquot.dev/plugin-returned": now}))
        }
    };
    let patch = Patch::Merge(json!({"metadata": {"uid": pod.uid, field: entries}}));
    let (pods, params, name) = (pods(client, pod), PatchParams::default(), &pod.key.name);
    pods.patch_metadata(name, &params, &patch).await.map(drop)
}

/// Returns `None` if the pod is gone.
pub async fn read_replacement(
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

/// Lists are merged, entry by entry.
async fn add_status(client: &Client, pod: &PodRef, status: Value) -> kube::Result<()> {
    let patch = Patch::Strategic(json!({"metadata": {"uid": pod.uid}, "status": status}));
    let (pods, params, name) = (pods(client, pod), PatchParams::default(), &pod.key.name);
    pods.patch_status(name, &params, &patch).await.map(drop)
}

fn pods(client: &Client, pod: &PodRef) -> Api<Pod> {
    Api::namespaced(client.clone(), &pod.key.namespace)
}

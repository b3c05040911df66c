use aliquot_api::GrantId;
use k8s_openapi::api::resource::v1::ResourceClaim;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};

use super::pod;
use crate::model::{Allocate, Key, PodPatch, RecordResize, VOID_GRANT};

pub async fn allocate(client: &Client, write: &Allocate) -> kube::Result<ResourceClaim> {
    let (version, ()) = futures::try_join!(protect(client, write), prepare_pod(client, write))?;
    // Kubernetes deallocates only a claim that has been reserved, so both go in together.
    let status = json!({
        "allocation": write.allocation.to_json(&write.devices, json!(Time(Timestamp::now()))),
        "reservedFor": [{"resource": "pods", "name": *write.pod.key.name, "uid": write.pod.uid}],
    });
    set_claim_status(client, &write.claim, version, status).await
}

/// Adds the finalizer, and returns the claim's version. It is a write of its own, because the
/// status subresource ignores metadata.
async fn protect(client: &Client, write: &Allocate) -> kube::Result<String> {
    let version = write.version.to_string();
    let Some(finalizers) = &write.missing_finalizers else {
        return Ok(version);
    };
    let mut patch = json!({"metadata": {"resourceVersion": version, "finalizers": finalizers}});
    // Nobody applies to such a claim, and tracking who owns each field makes this write and
    // every later one dearer.
    if write.generated {
        patch["metadata"]["managedFields"] = json!([{}]);
    }
    let (claims, params) = (claims(client, &write.claim), PatchParams::default());
    let (name, patch) = (&write.claim.name, Patch::Merge(patch));
    let claim = claims.patch_metadata(name, &params, &patch).await?;
    Ok(claim.metadata.resource_version.unwrap_or_default())
}

async fn prepare_pod(client: &Client, write: &Allocate) -> kube::Result<()> {
    if let Some(annotations) = &write.annotations {
        pod::patch(client, &write.pod, PodPatch::Annotate(json!(annotations))).await?;
    }
    if write.nominates {
        let nomination = PodPatch::Nominate(Some(write.allocation.node.clone()));
        // If this fails, the scheduler only takes longer.
        let _ = pod::patch(client, &write.pod, nomination).await;
    }
    Ok(())
}

pub async fn deallocate(client: &Client, claim: &Key, version: u64) -> kube::Result<ResourceClaim> {
    let status = json!({"allocation": null, "reservedFor": null, "devices": null});
    set_claim_status(client, claim, version.to_string(), status).await
}

pub async fn record_resize(client: &Client, write: &RecordResize) -> kube::Result<ResourceClaim> {
    let status = json!({"devices": write.status.to_json(&write.node, &write.device)});
    set_claim_status(client, &write.claim, write.version.to_string(), status).await
}

pub async fn void(
    client: &Client,
    claim: &Key,
    version: u64,
    grant: &GrantId,
) -> kube::Result<ResourceClaim> {
    let metadata =
        json!({"resourceVersion": version.to_string(), "annotations": {VOID_GRANT: grant}});
    let patch = Patch::Merge(json!({"metadata": metadata}));
    let (claims, params) = (claims(client, claim), PatchParams::default());
    claims.patch(&claim.name, &params, &patch).await
}

async fn set_claim_status(
    client: &Client,
    claim: &Key,
    version: String,
    status: Value,
) -> kube::Result<ResourceClaim> {
    let patch = Patch::Merge(json!({"metadata": {"resourceVersion": version}, "status": status}));
    let (claims, params) = (claims(client, claim), PatchParams::default());
    claims.patch_status(&claim.name, &params, &patch).await
}

fn claims(client: &Client, claim: &Key) -> Api<ResourceClaim> {
    Api::namespaced(client.clone(), &claim.namespace)
}

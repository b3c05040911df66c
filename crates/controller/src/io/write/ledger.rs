use aliquot_api::NodeAllocationState;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client, Result};
use serde_json::{Value, json};

use crate::model::{Edit, Generation};

pub async fn create(client: &Client, new: &NodeAllocationState) -> Result<NodeAllocationState> {
    let ledgers = Api::all(client.clone());
    ledgers.create(&PostParams::default(), new).await
}

/// Tests the generation rather than the resourceVersion, which the plugin's writes change too.
pub async fn edit(
    client: &Client,
    node: &str,
    base: &Generation,
    edits: &[Edit],
) -> Result<NodeAllocationState> {
    let preamble = [
        json!({"op": "test", "path": "/metadata/uid", "value": base.uid}),
        json!({"op": "test", "path": "/metadata/generation", "value": base.number}),
        // Nobody applies to a ledger, and tracking who owns each field doubles a write's cost.
        json!({"op": "add", "path": "/metadata/managedFields", "value": [{}]}),
    ];
    let add = |path: String, value: Value| json!({"op": "add", "path": path, "value": value});
    let remove = |path: String| json!({"op": "remove", "path": path});
    let edits = edits.iter().flat_map(|edit| match edit {
        Edit::Add(id, grant) | Edit::Resize(id, grant) => {
            vec![add(format!("/spec/grants/{id}"), json!(grant))]
        }
        Edit::MarkReleasing(id, by) => vec![
            add(format!("/spec/grants/{id}/releasing"), json!(true)),
            add(format!("/spec/grants/{id}/releaseBy"), json!(by)),
        ],
        Edit::Close(None) => vec![remove("/spec/closed".into())],
        Edit::Close(closure) => vec![add("/spec/closed".into(), json!(closure))],
        Edit::Fence(mark) => vec![add("/spec/fence".into(), json!(mark))],
        Edit::Remove(id) => vec![remove(format!("/spec/grants/{id}"))],
    });
    let patch = serde_json::from_value(preamble.into_iter().chain(edits).collect());
    let patch = Patch::Json::<()>(patch.map_err(kube::Error::SerdeError)?);
    let ledgers = Api::all(client.clone());
    ledgers.patch(node, &PatchParams::default(), &patch).await
}

use aliquot_api::{API_VERSION, GpuAllowance, GpuBudget, GpuCatalog};
use kube::api::{DeleteParams, Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};

use crate::io::watch::Kind;
use crate::model::Status;

/// This tests no version: nothing is decided from these objects, and the watch shows one that is wrong.
pub async fn publish(client: &Client, status: &Status, content: Option<Value>) -> kube::Result<()> {
    let client = client.clone();
    match status {
        Status::Catalog => set(Api::<GpuCatalog>::all(client), GpuCatalog::NAME, content).await,
        Status::Allowance(namespace) => {
            let api = Api::<GpuAllowance>::namespaced(client, namespace);
            set(api, GpuAllowance::NAME, content).await
        }
        Status::Budget(key) => {
            let api = Api::<GpuBudget>::namespaced(client, &key.namespace);
            let patch = applying::<GpuBudget>(&key.name, "status", json!(content));
            api.patch_status(&key.name, &params(), &patch).await?;
            Ok(())
        }
    }
}

async fn set<K: Kind>(api: Api<K>, name: &str, spec: Option<Value>) -> kube::Result<()> {
    match spec.map(|spec| applying::<K>(name, "spec", spec)) {
        Some(patch) => api.patch(name, &params(), &patch).await.map(drop),
        None => api.delete(name, &DeleteParams::default()).await.map(drop),
    }
}

fn applying<K: Kind>(name: &str, field: &str, content: Value) -> Patch<Value> {
    let object = json!({"apiVersion": API_VERSION, "kind": K::kind(&()),
        "metadata": {"name": name}, field: content});
    Patch::Apply(object)
}

fn params() -> PatchParams {
    PatchParams::apply("aliquot-controller").force()
}

use std::fmt::Debug;

use aliquot_api::{API_VERSION, GpuAllowance, GpuBudget, GpuCatalog};
use kube::api::{DeleteParams, Patch, PatchParams};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::model::Status;

/// This tests no version: nothing is decided from these objects, and the watch shows one that is wrong.
pub(super) async fn publish(
    client: &Client,
    status: &Status,
    content: Option<Value>,
) -> kube::Result<()> {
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

async fn set<K>(api: Api<K>, name: &str, spec: Option<Value>) -> kube::Result<()>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
{
    match spec {
        Some(spec) => drop(
            api.patch(name, &params(), &applying::<K>(name, "spec", spec))
                .await?,
        ),
        None => drop(api.delete(name, &DeleteParams::default()).await?),
    }
    Ok(())
}

fn applying<K: Resource<DynamicType = ()>>(
    name: &str,
    field: &str,
    content: Value,
) -> Patch<Value> {
    Patch::Apply(
        json!({"apiVersion": API_VERSION, "kind": K::kind(&()), "metadata": {"name": name}, field: content}),
    )
}

fn params() -> PatchParams {
    PatchParams::apply("aliquot-controller").force()
}

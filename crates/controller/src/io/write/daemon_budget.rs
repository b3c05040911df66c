//! The PodDisruptionBudget that keeps a drain from taking MPS daemons from their clients.

use aliquot_api::MPS_DAEMON_LABEL;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::{DeleteParams, PostParams};
use kube::{Api, Client};
use serde_json::json;

use crate::model::{DAEMON_BUDGET, DRAINABLE_LABEL};

/// Creates or deletes the budget. It is no error if that has been done already.
pub async fn set_daemon_budget(client: Client, namespace: &str, exists: bool) -> kube::Result<()> {
    let budgets = Api::<PodDisruptionBudget>::namespaced(client, namespace);
    let (post, delete) = (PostParams::default(), DeleteParams::default());
    let result = match exists {
        true => budgets.create(&post, &budget()).await.map(drop),
        false => budgets.delete(DAEMON_BUDGET, &delete).await.map(drop),
    };
    match result {
        Err(kube::Error::Api(it)) if it.is_already_exists() || it.is_not_found() => Ok(()),
        other => other,
    }
}

/// With neither `minAvailable` nor `maxUnavailable`, Kubernetes allows no eviction. A drain ends all
/// the same, since a daemon goes with its last client. AKS would take `maxUnavailable: 0` for a
/// drain that cannot end, and refuse to upgrade the cluster.
fn budget() -> PodDisruptionBudget {
    let budget = json!({
        "metadata": {"name": DAEMON_BUDGET, "labels": {"app.kubernetes.io/name": "aliquot"}},
        "spec": {"selector": {"matchExpressions": [
            {"key": MPS_DAEMON_LABEL, "operator": "Exists"},
            {"key": DRAINABLE_LABEL, "operator": "DoesNotExist"},
        ]}},
    });
    serde_json::from_value(budget).expect("it is a PodDisruptionBudget")
}

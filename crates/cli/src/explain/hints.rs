//! The usual mistakes in a pod's manifest, of which Kubernetes says nothing.

use aliquot_api::GpuAllowance;
use k8s_openapi::api::core::v1::{Pod, ResourceRequirements};
use kube::{Api, Client};

use crate::output::amounts;

pub fn resources(pod: &Pod) -> impl Iterator<Item = &ResourceRequirements> {
    let containers = pod.spec.iter().flat_map(|spec| {
        let inits = spec.init_containers.iter().flatten();
        spec.containers.iter().chain(inits)
    });
    containers.filter_map(|container| container.resources.as_ref())
}

/// A hint if no container uses the claim that the pod calls `alias`.
pub fn unused_claim(pod: &Pod, alias: &str) -> Option<String> {
    let mut used = resources(pod).flat_map(|resources| resources.claims.iter().flatten());
    (!used.any(|claim| claim.name == alias)).then(|| {
        format!(
            "No container names claim {alias}, so none sees its GPUs; give one \
             resources.claims: [{{name: {alias}}}]"
        )
    })
}

/// What the namespace's budgets leave. `None` if there is no limit, or the allowance cannot be read.
pub async fn budget_left(client: &Client) -> Option<String> {
    let allowances = Api::<GpuAllowance>::default_namespaced(client.clone());
    let allowance = allowances.get(GpuAllowance::NAME).await.ok()?;
    let left = allowance.spec.remaining.read().ok()?;
    (!left.is_unlimited()).then(|| {
        let left = amounts(left.iter());
        format!("The most that its budgets allow now, for all of its GPUs together, is {left}")
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(resources: Value) -> Pod {
        let spec = json!({"containers": [{"name": "a", "resources": resources}]});
        serde_json::from_value(json!({"metadata": {}, "spec": spec})).unwrap()
    }

    #[test]
    fn a_claim_that_no_container_names_is_pointed_out() {
        let pod = pod(json!({"claims": [{"name": "used"}]}));
        assert_eq!(unused_claim(&pod, "used"), None);
        assert!(unused_claim(&pod, "gpu").unwrap().contains("[{name: gpu}]"));
    }
}

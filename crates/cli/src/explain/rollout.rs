//! Recognises the surge pod of a rolling update, which needs GPUs while the old pods keep theirs.

use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, ReplicaSet};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::{Api, Client, ResourceExt};
use serde::Serialize;

use crate::cluster::controller;

const REVISION: &str = "deployment.kubernetes.io/revision";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Rollout {
    pub kind: &'static str,
    pub name: String,
    pub old_pods: i32,
    /// No old pod will stop before a new one is ready.
    pub stuck: bool,
}

impl Rollout {
    /// `None` if the pod is no surge pod, or if its owners cannot be read.
    pub async fn of(client: &Client, pod: &Pod) -> Option<Self> {
        let owner = controller(&pod.metadata)?;
        match owner.kind.as_str() {
            "ReplicaSet" => {
                let sets = Api::<ReplicaSet>::default_namespaced(client.clone());
                let set = sets.get(&owner.name).await.ok()?;
                let owner = controller(&set.metadata).filter(|owner| owner.kind == "Deployment")?;
                let deployments = Api::<Deployment>::default_namespaced(client.clone());
                let deployment = deployments.get(&owner.name).await.ok()?;
                let is_newest =
                    set.annotations().get(REVISION) == deployment.annotations().get(REVISION);
                Self::of_deployment(deployment).filter(|_| is_newest)
            }
            "DaemonSet" => {
                let sets = Api::<DaemonSet>::default_namespaced(client.clone());
                Self::of_daemon_set(sets.get(&owner.name).await.ok()?)
            }
            _ => None,
        }
    }

    fn of_deployment(deployment: Deployment) -> Option<Self> {
        let name = deployment.name_any();
        let (spec, status) = (deployment.spec, deployment.status?);
        let (wanted, rules) = (spec.replicas?, spec.strategy?.rolling_update?);
        let old_pods = status.replicas? - status.updated_replicas.unwrap_or(0);
        let fewest_available = wanted - part_of(wanted, &rules.max_unavailable?)?;
        (old_pods > 0 && surges(&rules.max_surge?)).then_some(Self {
            kind: "Deployment",
            name,
            old_pods,
            stuck: status.available_replicas.unwrap_or(0) <= fewest_available,
        })
    }

    fn of_daemon_set(set: DaemonSet) -> Option<Self> {
        let name = set.name_any();
        let surge = set.spec.update_strategy?.rolling_update?.max_surge?;
        let status = set.status?;
        let old_pods =
            status.current_number_scheduled - status.updated_number_scheduled.unwrap_or(0);
        (old_pods > 0 && surges(&surge)).then_some(Self {
            kind: "DaemonSet",
            name,
            old_pods,
            stuck: true,
        })
    }

    /// The command that makes each old pod stop before its successor starts.
    pub fn fix(&self, namespace: &str) -> [String; 2] {
        let field = if self.kind == "Deployment" {
            "strategy"
        } else {
            "updateStrategy"
        };
        [
            format!(
                "kubectl patch -n {namespace} {}/{} -p \\",
                self.kind.to_lowercase(),
                self.name
            ),
            format!("'spec: {{{field}: {{rollingUpdate: {{maxSurge: 0, maxUnavailable: 1}}}}}}'"),
        ]
    }
}

fn surges(max_surge: &IntOrString) -> bool {
    part_of(100, max_surge) > Some(0)
}

/// A count, or a percentage of `whole` rounded down.
fn part_of(whole: i32, part: &IntOrString) -> Option<i32> {
    match part {
        IntOrString::Int(count) => Some(*count),
        IntOrString::String(text) => {
            Some(whole.saturating_mul(text.strip_suffix('%')?.parse().ok()?) / 100)
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_update_is_stuck_once_no_old_pod_may_stop() {
        let stuck = |wanted: i32, updated: i32, available: i32| {
            let rules = json!({"maxSurge": "25%", "maxUnavailable": "25%"});
            let deployment = json!({
                "spec": {"replicas": wanted, "strategy": {"rollingUpdate": rules}, "selector": {}, "template": {}},
                "status": {"replicas": wanted + 1, "updatedReplicas": updated, "availableReplicas": available},
            });
            Rollout::of_deployment(serde_json::from_value(deployment).unwrap())
                .map(|rollout| rollout.stuck)
        };
        assert_eq!(stuck(3, 1, 3), Some(true));
        assert_eq!(stuck(4, 1, 4), Some(false));
        assert_eq!(stuck(4, 2, 3), Some(true));
        assert_eq!(stuck(3, 4, 3), None);
    }
}

//! The daemons' Deployments and pods, as the API server has them.

use aliquot_api::MPS_DAEMON_LABEL;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, ListParams, PostParams};
use kube::{Api, Client, ResourceExt};

use crate::error::Error;
use crate::system::calls::call_api;

pub fn deployment_name(id: &str) -> String {
    format!("aliquot-mps-{id}")
}

pub struct Deployments {
    deployments: Api<Deployment>,
    pods: Api<Pod>,
}

/// Why a daemon's pod is not running.
pub enum Obstacle {
    Permanent(String),
    Transient(String),
}

impl Deployments {
    pub fn new(client: Client, namespace: &str) -> Self {
        Self {
            deployments: Api::namespaced(client.clone(), namespace),
            pods: Api::namespaced(client, namespace),
        }
    }

    /// Leaves an existing Deployment as it is. If the API server refuses for good, returns its reason.
    pub async fn create(&self, deployment: &Deployment) -> Result<Option<String>, Error> {
        let create = async {
            let params = PostParams::default();
            match self.deployments.create(&params, deployment).await {
                Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(None),
                Err(kube::Error::Api(status)) if (400..429).contains(&status.code) => {
                    Ok(Some(status.message))
                }
                other => other.map(|_| None),
            }
        };
        call_api("create the MPS daemon's Deployment", create).await
    }

    /// The IDs of the daemons that have a pod on `node`. Each is safe as a file's name, since a
    /// label's value has no slash and does not start with a dot.
    pub async fn on_node(&self, node: &str) -> Result<Vec<String>, Error> {
        let params = ListParams::default()
            .labels(MPS_DAEMON_LABEL)
            .fields(&format!("spec.nodeName={node}"));
        let list = self.pods.list_metadata(&params);
        let pods = call_api("list the MPS daemons' pods", list).await?;
        let ids = pods
            .iter()
            .map(|pod| pod.labels()[MPS_DAEMON_LABEL].clone());
        Ok(ids.filter(|id| !id.is_empty()).collect())
    }

    pub async fn delete(&self, id: &str) -> Result<(), Error> {
        let delete = async {
            let (name, params) = (deployment_name(id), DeleteParams::background());
            match self.deployments.delete(&name, &params).await {
                Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
                other => other.map(drop),
            }
        };
        call_api("delete the MPS daemon's Deployment", delete).await
    }

    pub async fn obstacle(&self, id: &str) -> Result<Option<Obstacle>, Error> {
        let name = deployment_name(id);
        let get = self.deployments.get_opt(&name);
        let Some(deployment) = call_api("read the MPS daemon's Deployment", get).await? else {
            return Ok(Some(Obstacle::Permanent(
                "its Deployment was deleted".into(),
            )));
        };
        let conditions = deployment.status.and_then(|status| status.conditions);
        let refused = conditions
            .into_iter()
            .flatten()
            .find(|c| c.type_.as_deref() == Some("ReplicaFailure"));
        if let Some(message) = refused.and_then(|condition| condition.message) {
            return Ok(Some(Obstacle::Permanent(message)));
        }

        let params = ListParams::default()
            .labels(&format!("{MPS_DAEMON_LABEL}={id}"))
            .limit(5);
        let pods = call_api("list the MPS daemon's pods", self.pods.list(&params)).await?;
        Ok(pods.into_iter().find_map(pod_obstacle))
    }
}

fn pod_obstacle(pod: Pod) -> Option<Obstacle> {
    let status = pod.status?;
    // This counts as permanent, because the ReplicaSet replaces a rejected pod without end.
    if status.phase.as_deref() == Some("Failed") {
        return Some(Obstacle::Permanent(status.message.or(status.reason)?));
    }
    let container = status.container_statuses?.into_iter().next()?;
    if let Some(message) = container.last_state.and_then(|it| it.terminated?.message) {
        let reason = format!("its container exited: {message}");
        return Some(Obstacle::Transient(reason));
    }
    let waiting = container.state?.waiting?;
    let reason = [waiting.reason, waiting.message]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>();
    Some(Obstacle::Transient(reason.join(": ")))
}

//! The pod to explain: the one that is named, or one of a workload's.

use std::str::FromStr;

use anyhow::Context;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use kube::{Api, Client, ResourceExt};

use crate::{cluster, lists, pods};

#[derive(Clone)]
pub struct Target {
    /// The group and kind of a workload.
    workload: Option<(&'static str, &'static str)>,
    name: String,
}

impl FromStr for Target {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (kind, name) = text.split_once('/').unwrap_or(("pod", text));
        // `kubectl get -o name` adds the group.
        let kind = kind.split_once('.').map_or(kind, |(kind, _)| kind);
        let workload = match kind.to_lowercase().as_str() {
            "pod" | "pods" | "po" => None,
            "deployment" | "deployments" | "deploy" => Some(("apps", "Deployment")),
            "statefulset" | "statefulsets" | "sts" => Some(("apps", "StatefulSet")),
            "daemonset" | "daemonsets" | "ds" => Some(("apps", "DaemonSet")),
            "job" | "jobs" => Some(("batch", "Job")),
            _ => {
                return Err("name a pod, deployment, statefulset, daemonset or job, \
                            and give its namespace with -n");
            }
        };
        let name = cluster::name(name)?;
        Ok(Self { workload, name })
    }
}

impl Target {
    /// Of a workload's pods, one that waits if there is one, and the newest.
    pub async fn pod(&self, client: &Client) -> anyhow::Result<Pod> {
        let (name, namespace) = (&self.name, client.default_namespace());
        let pods = Api::<Pod>::default_namespaced(client.clone());
        let Some((group, kind)) = self.workload else {
            let pod = pods.get(name).await;
            return pod.with_context(|| format!("cannot read the pod in namespace {namespace}"));
        };
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind));
        let workloads = Api::<DynamicObject>::default_namespaced_with(client.clone(), &resource);
        let mut workload = (workloads.get(name).await)
            .with_context(|| format!("cannot read the {kind} in namespace {namespace}"))?;
        let selector: LabelSelector =
            serde_json::from_value(workload.data["spec"]["selector"].take())?;
        let params = ListParams::default().labels_from(&selector.try_into()?);
        let pods = lists::whole::<Pod>(client, Some(namespace), params).await?;
        let pod = (pods.into_iter())
            .max_by_key(|pod| (pods::phase(pod) == "Pending", pod.creation_timestamp()));
        pod.with_context(|| format!("{kind} {name} has no pod; its events may say why"))
    }
}

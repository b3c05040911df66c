//! The pod to explain: the one that is named, or one of a workload's.

use std::str::FromStr;

use anyhow::Context;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use kube::{Api, Client};

use super::workload::{Workload, most_telling};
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
    pub async fn read(&self, client: &Client) -> anyhow::Result<(Pod, Option<Workload>)> {
        let (name, namespace) = (&self.name, client.default_namespace());
        let pods = Api::<Pod>::default_namespaced(client.clone());
        let Some((group, kind)) = self.workload else {
            let pod = pods.get(name).await.map(|pod| (pod, None));
            return pod.with_context(|| format!("cannot read the pod in namespace {namespace}"));
        };
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind));
        let workloads = Api::<DynamicObject>::default_namespaced_with(client.clone(), &resource);
        let mut object = (workloads.get(name).await)
            .with_context(|| format!("cannot read the {kind} in namespace {namespace}"))?;
        let selector: LabelSelector =
            serde_json::from_value(object.data["spec"]["selector"].take())?;
        let params = ListParams::default().labels_from(&selector.try_into()?);
        let pods = lists::whole::<Pod>(client, Some(namespace), params).await?;
        let mut workload = Workload::new(kind, &object, &pods);
        if workload.failure.is_none() && (workload.missing > 0 || pods.is_empty()) {
            let is_failure = |reason: &str| reason == "FailedCreate";
            workload.failure = pods::last_warning(client, &object, is_failure).await;
        }
        let pod = most_telling(pods).with_context(|| workload.to_string())?;
        Ok((pod, Some(workload)))
    }
}

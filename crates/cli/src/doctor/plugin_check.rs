//! Whether a node's kubelet plugin runs and answers, and if not, why.

use aliquot_api::{Check, HTTP_PORT};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::{GET_CHART, GET_RIGHTS};
use crate::installation::{Installation, PLUGIN, Plugins};
use crate::proxy::Refused;
use crate::{cluster, failure, lists, pods};

/// The plugin's DaemonSet, and why it last failed to make a pod.
pub struct Spawner {
    namespace: String,
    set: anyhow::Result<Option<DaemonSet>>,
    refusal: Option<String>,
}

impl Spawner {
    pub async fn read(Installation { client, namespace }: &Installation) -> Self {
        let set = lists::whole(client, Some(namespace), Installation::selecting(PLUGIN))
            .await
            .map(|mut sets| sets.pop());
        let refusal = match &set {
            Ok(Some(set)) => {
                pods::last_warning(client, set, |reason| reason == "FailedCreate").await
            }
            _ => None,
        };
        Self {
            namespace: namespace.clone(),
            set,
            refusal,
        }
    }

    fn why_no_pod(&self, name: &str, node: &Node) -> Check {
        let namespace = &self.namespace;
        let set = match &self.set {
            Ok(Some(set)) => set,
            Ok(None) => {
                return Check::failed(
                    name,
                    "its DaemonSet is gone",
                    "upgrade the Helm chart, which puts it back",
                );
            }
            Err(error) => {
                let cause = failure::describe(error);
                let fix = format!("see its DaemonSet, in namespace {namespace}");
                return Check::failed(name, format!("it has no pod, and {cause}"), fix);
            }
        };
        let selector = set
            .spec
            .template
            .spec
            .iter()
            .flat_map(|spec| spec.node_selector.iter().flatten());
        let lacking = selector.filter(|(key, value)| node.labels().get(*key) != Some(value));
        let lacking: Vec<_> = lacking
            .map(|(key, value)| format!("{key}={value}"))
            .collect();
        let (cause, fix) = match &self.refusal {
            _ if !lacking.is_empty() => (
                format!(
                    "its DaemonSet selects {}, which the node lacks",
                    lacking.join(" and ")
                ),
                "label the node so, or take Aliquot's label off it".into(),
            ),
            Some(refusal) => (
                refusal.clone(),
                format!(
                    "let namespace {namespace} have privileged, node-critical pods; under Pod Security, label it pod-security.kubernetes.io/enforce=privileged"
                ),
            ),
            None => (
                "none has been scheduled to the node".into(),
                format!(
                    "see kubectl get pods -n {namespace} -o wide; the node may be at its limit of pods"
                ),
            ),
        };
        Check::failed(name, format!("it has no pod: {cause}"), fix)
    }
}

pub fn plugin(
    node: &Node,
    plugins: &Plugins,
    spawner: &Spawner,
    silence: Option<&anyhow::Error>,
) -> Check {
    const NAME: &str = "Plugin";
    let Some(pod) = plugins.on(&node.name_any()) else {
        return spawner.why_no_pod(NAME, node);
    };
    match (pods::trouble(pod), silence) {
        (Some(trouble), _) => Check::failed(
            NAME,
            format!("it does not run: {trouble}"),
            format!(
                "see the events and the log of its pod, in namespace {}",
                spawner.namespace
            ),
        ),
        // The API server's message names the pod, which would keep equal findings from being
        // grouped.
        (None, Some(error)) if cluster::is_forbidden(error) => Check::skipped(
            NAME,
            "it runs, but its own checks need the rights to get pods/proxy and to create a token",
            GET_RIGHTS,
        ),
        (None, Some(error)) => {
            let cause = failure::describe(error);
            let has_no_account = matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.is_not_found());
            let fix = match has_no_account || error.is::<Refused>() {
                true => GET_CHART.into(),
                false => format!(
                    "let the API server reach port {HTTP_PORT} of its pod, through any firewall or NetworkPolicy"
                ),
            };
            let detail = format!("it runs, but its own checks were not made: {cause}");
            Check::failed(NAME, detail, fix)
        }
        (None, None) => Check::passed(NAME, "runs and answers"),
    }
}

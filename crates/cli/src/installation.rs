//! Aliquot's own pods: where they are, whether they work, and what the plugins answer.

use std::collections::BTreeMap;
use std::time::Duration;

use aliquot_api::{DRIVER, HTTP_PORT, LEASE};
use anyhow::Context;
use futures::{StreamExt, stream};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Pod, Service};
use k8s_openapi::api::resource::v1::DeviceClass;
use kube::api::{ListParams, Request};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use crate::cluster::{self, Connection};
use crate::lists;
use crate::pods;

/// On the default DeviceClass, which no tenant can write. Labels on pods would prove nothing.
const NAMESPACE_ANNOTATION: &str = "aliquot.dev/namespace";

/// How long a plugin has to answer, and how many are asked at a time.
const PATIENCE: Duration = Duration::from_secs(5);
const CALLS: usize = 128;

pub const CONTROLLER: &str = "controller";
pub const PLUGIN: &str = "kubelet-plugin";

pub struct Installation {
    pub client: Client,
    pub namespace: String,
}

impl Installation {
    pub async fn find(client: &Client) -> anyhow::Result<Self> {
        let class = Api::<DeviceClass>::all(client.clone())
            .get_opt(DRIVER)
            .await;
        let class = class.context("cannot find Aliquot")?.with_context(|| {
            format!("there is no DeviceClass {DRIVER}, so Aliquot is not installed in this cluster")
        })?;
        let namespace = class.annotations().get(NAMESPACE_ANNOTATION);
        let namespace = namespace.and_then(|name| cluster::name(name).ok());
        Ok(Self {
            client: client.clone(),
            namespace: namespace.with_context(|| {
                format!("DeviceClass {DRIVER} has lost its annotation {NAMESPACE_ANNOTATION}")
            })?,
        })
    }

    /// The controller whose Lease has not run out, by this machine's clock.
    pub async fn leader(&self) -> anyhow::Result<Option<String>> {
        let leases = Api::<Lease>::namespaced(self.client.clone(), &self.namespace);
        let lease = leases
            .get_opt(LEASE)
            .await
            .context("cannot read the Lease")?;
        Ok(lease.and_then(|lease| {
            let spec = lease.spec?;
            let duration = u64::try_from(spec.lease_duration_seconds?).ok()?;
            let is_current = pods::seconds_since(spec.renew_time?.0) <= duration;
            spec.holder_identity
                .filter(|holder| is_current && !holder.is_empty())
        }))
    }

    pub fn selecting(component: &str) -> ListParams {
        let labels =
            format!("app.kubernetes.io/name=aliquot,app.kubernetes.io/component={component}");
        ListParams::default().labels(&labels)
    }

    pub async fn pods(&self, params: ListParams) -> anyhow::Result<Vec<Pod>> {
        lists::whole(&self.client, Some(&self.namespace), params).await
    }

    /// The plugin of `node`, or of every node. Of two on one node, it is the newer.
    pub async fn plugins(&self, node: Option<&str>) -> anyhow::Result<Plugins> {
        let mut params = Self::selecting(PLUGIN);
        params.field_selector = node.map(|node| format!("spec.nodeName={node}"));
        let mut all = self.pods(params).await?;
        all.sort_by_key(ResourceExt::creation_timestamp);
        let by_node = all
            .into_iter()
            .filter_map(|pod| Some((pods::node(&pod)?.to_owned(), pod)));
        Ok(Plugins(by_node.collect()))
    }
}

pub struct Plugins(BTreeMap<String, Pod>);

impl Plugins {
    pub fn on(&self, node: &str) -> Option<&Pod> {
        self.0.get(node)
    }

    /// The node's plugin, or what keeps it from running.
    pub fn running_on(&self, node: &str) -> anyhow::Result<&Pod> {
        let pod = self.on(node).context("the kubelet plugin has no pod")?;
        match pods::trouble(pod) {
            Some(trouble) => anyhow::bail!("the kubelet plugin does not run: {trouble}"),
            None => Ok(pod),
        }
    }

    /// Asks each node's plugin for a path, through the API server. The answers are in that order.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        proxy: &Proxy,
        questions: impl IntoIterator<Item = (&str, String)>,
    ) -> Vec<anyhow::Result<T>> {
        let ask = async |(at, (node, path)): (usize, (&str, String))| {
            let answer = async { proxy.get(self.running_on(node)?, &path).await };
            (at, answer.await)
        };
        // Unordered, so that a node that is silent holds up no other.
        let answers = stream::iter(questions)
            .enumerate()
            .map(ask)
            .buffer_unordered(CALLS);
        answers
            .collect::<BTreeMap<_, _>>()
            .await
            .into_values()
            .collect()
    }
}

/// The API server's way to a pod's or a Service's port.
pub struct Proxy(Client);

impl Proxy {
    pub async fn new(connection: &Connection) -> anyhow::Result<Self> {
        let mut config = connection.config().await?;
        // An unreachable pod is a 503, which would be retried until its reason was lost.
        config.default_retry = false;
        Ok(Self(config.try_into()?))
    }

    /// Whether anything answers on a Service's HTTPS port, if only to say that it has no such page.
    pub async fn knock(&self, namespace: &str, service: &str) -> anyhow::Result<()> {
        let services = Request::new(Service::url_path(&(), Some(namespace)));
        let request = services.get_subresource("proxy/", &format!("https:{service}:443"))?;
        let answer = tokio::time::timeout(PATIENCE, self.0.request_text(request)).await;
        match answer.context("no answer")? {
            // The API server's own 404 would name the Service.
            Err(kube::Error::Api(status)) if status.code == 404 && status.details.is_none() => {
                Ok(())
            }
            answer => Ok(answer.map(drop)?),
        }
    }

    async fn get<T: DeserializeOwned>(&self, pod: &Pod, path: &str) -> anyhow::Result<T> {
        let pods = Request::new(Pod::url_path(&(), pod.namespace().as_deref()));
        let port = format!("{}:{HTTP_PORT}", pod.name_any());
        let request = pods.get_subresource(&format!("proxy{path}"), &port)?;
        let answer = match tokio::time::timeout(PATIENCE, self.0.request(request)).await {
            Ok(Err(kube::Error::Api(status))) if status.code == 404 => Err(anyhow::anyhow!(
                "it has no {path}; is it of another release?"
            )),
            Ok(answer) => answer.map_err(Into::into),
            Err(_) => Err(anyhow::anyhow!("no answer in {PATIENCE:?}")),
        };
        answer.context("cannot ask the kubelet plugin")
    }
}

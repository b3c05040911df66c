//! Aliquot's own pods: where they are, and whether they work.

use std::collections::BTreeMap;

use aliquot_api::{DRIVER, LEASE};
use anyhow::Context;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::DeviceClass;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use crate::cluster;
use crate::lists;
use crate::pods;

/// The annotation that names Aliquot's namespace. It is on the default DeviceClass, which no tenant
/// can write, whereas anyone could put Aliquot's labels on a pod.
const NAMESPACE_ANNOTATION: &str = "aliquot.dev/namespace";

pub const CONTROLLER: &str = "controller";
pub const PLUGIN: &str = "kubelet-plugin";

#[derive(Debug, thiserror::Error)]
#[error("there is no DeviceClass {DRIVER}, so Aliquot is not installed in this cluster")]
pub struct NotInstalled;

pub struct Installation {
    pub client: Client,
    pub namespace: String,
}

impl Installation {
    pub async fn find(client: &Client) -> anyhow::Result<Self> {
        let class = Api::<DeviceClass>::all(client.clone())
            .get_opt(DRIVER)
            .await;
        let class = class.context("cannot find Aliquot")?.ok_or(NotInstalled)?;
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

    /// The plugin's pod on `node`, or on every node. If a node has two, the newer one counts.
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
}

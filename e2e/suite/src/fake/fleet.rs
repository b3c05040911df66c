//! Fake nodes in a cluster that other tests use too.

use std::convert::Infallible;
use std::time::Duration;

use aliquot_api::NodeAllocationState;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::resource::v1::ResourceSlice;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams};
use kube::{Api, Resource, ResourceExt};
use serde_json::{Value, json};
use tokio::task::JoinHandle;
use tokio::time::{Instant, interval_at};

use super::FakeNode;
use crate::cluster::{call, concurrently, spawn, unique_name};
use crate::undo::clean_up;
use crate::{Node, SYSTEM_NAMESPACE, block_on, client, create_all};

/// The key of the label and of the taint that set one fleet's nodes apart.
const FLEET: &str = "e2e.aliquot.dev/fleet";

/// Kubernetes gives up on a node after 50 s of silence.
const HEARTBEAT: Duration = Duration::from_secs(15);

/// Nodes that stay Ready, take only pods that [tolerate](Self::tolerations) them, and go when
/// dropped.
pub struct Fleet {
    name: String,
    pub nodes: Vec<FakeNode>,
    heartbeat: JoinHandle<Infallible>,
}

impl Fleet {
    /// `node` is given a number and a name. The lease on a real node keeps away the tests that stop
    /// the controller.
    pub fn new(_real: &Node, count: usize, mut node: impl FnMut(usize, &str) -> FakeNode) -> Self {
        let name = unique_name("fake");
        let nodes = (0..count).map(|n| node(n, &format!("{name}-{n}")).label(FLEET, &name));
        let fleet = Self {
            nodes: nodes.collect(),
            heartbeat: spawn(keep_ready(Api::all(client()), format!("{FLEET}={name}"))),
            name,
        };
        fleet.create();
        fleet
    }

    /// What keeps a pod on these nodes.
    pub fn node_selector(&self) -> Value {
        json!({FLEET: self.name})
    }

    pub fn tolerations(&self) -> Value {
        json!([{"key": FLEET, "value": self.name}])
    }

    /// Gives some of the nodes devices of another driver, for the scheduler to allocate.
    pub fn publish<'a>(
        &self,
        driver: &str,
        devices: impl IntoIterator<Item = (&'a FakeNode, Value)>,
    ) {
        let slices = devices.into_iter().map(|(node, devices)| {
            let mut slice = node.slice(driver, devices);
            slice["metadata"]["labels"] = self.node_selector();
            slice
        });
        block_on(create_all(&Api::<ResourceSlice>::all(client()), slices));
    }

    /// The controller then closes the nodes.
    pub fn remove_plugins(&self) {
        call(plugins().delete_collection(&DeleteParams::background(), &self.selector()));
    }

    fn selector(&self) -> ListParams {
        ListParams::default().labels(&format!("{FLEET}={}", self.name))
    }

    fn create(&self) {
        let (nodes, ledgers) = (
            Api::<core::Node>::all(client()),
            Api::<NodeAllocationState>::all(client()),
        );
        let manifests = self.nodes.iter().map(|node| {
            let mut manifest = node.manifest();
            manifest["spec"]["taints"] = self.taints();
            manifest
        });
        block_on(create_all(&nodes, manifests));

        let params = PatchParams::default();
        block_on(concurrently(&self.nodes, async |node| {
            // A new node is tainted as not ready, which would last for some seconds.
            let taints = Patch::Merge(json!({"spec": {"taints": self.taints()}}));
            let uid = nodes.patch(&node.name, &params, &taints).await?.uid();
            let mut plugin = node.plugin(&uid.unwrap_or_default());
            plugin["metadata"]["labels"][FLEET] = json!(self.name);
            let status = Patch::Merge(json!({"status": plugin["status"]}));
            let plugin = serde_json::from_value(plugin).expect("it is a pod");
            plugins().create(&PostParams::default(), &plugin).await?;
            plugins().patch_status(&node.name, &params, &status).await
        }));
        crate::until("the controller to create the ledgers", || {
            let all = call(ledgers.list_metadata(&ListParams::default()));
            let ours = all.iter().filter(|l| l.name_any().starts_with(&self.name));
            ours.count() == self.nodes.len()
        });
        block_on(concurrently(&self.nodes, async |node| {
            let status = Patch::Merge(json!({"status": node.inventory}));
            ledgers.patch_status(&node.name, &params, &status).await
        }));
    }

    fn taints(&self) -> Value {
        json!([{"key": FLEET, "value": self.name, "effect": "NoSchedule"}])
    }
}

/// Their ledgers and leases go with them.
impl Drop for Fleet {
    fn drop(&mut self) {
        self.heartbeat.abort();
        clean_up(|| {
            self.remove_plugins();
            let (now, ours) = (DeleteParams::background(), self.selector());
            call(Api::<ResourceSlice>::all(client()).delete_collection(&now, &ours));
            call(Api::<core::Node>::all(client()).delete_collection(&now, &ours));
        });
    }
}

fn plugins() -> Api<core::Pod> {
    Api::namespaced(client(), SYSTEM_NAMESPACE)
}

async fn keep_ready(nodes: Api<core::Node>, label: String) -> Infallible {
    let leases = Api::<Lease>::namespaced(nodes.clone().into_client(), "kube-node-lease");
    let (ours, params) = (
        ListParams::default().labels(&label),
        PatchParams::apply("e2e"),
    );
    // On a busy machine a round takes long, and that time must not add to the period.
    let mut rounds = interval_at(Instant::now() + HEARTBEAT, HEARTBEAT);
    loop {
        rounds.tick().await;
        for node in nodes.list(&ours).await.expect("nodes can be listed") {
            let lease = Patch::Apply(json!({
                "apiVersion": "coordination.k8s.io/v1",
                "kind": "Lease",
                "metadata": {"name": node.name_any(), "ownerReferences": [node.owner_ref(&())]},
                "spec": {"renewTime": MicroTime(Timestamp::now())},
            }));
            let renewed = leases.patch(&node.name_any(), &params, &lease).await;
            renewed.expect("a lease can be renewed");
        }
    }
}

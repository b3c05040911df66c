//! A node that one test has to itself: its ledger, its plugin and its simulated driver.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{slice, thread};

use aliquot_api::{Gpu, Grant, Inventory, NodeAllocationState, NodeUsage};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1 as core;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use serde_json::json;

use crate::audit::{Snapshot, Traces};
use crate::cluster::{call, list};
use crate::lease::Lease;
use crate::pod::is_running;
use crate::undo::clean_up;
use crate::{Namespace, Pod, SYSTEM_NAMESPACE, Undo, client, controller, eventually, gpu, until};

/// When dropped, it fails the test unless the node returns to how it was found.
pub struct Node {
    pub(crate) simulator: Pod,
    gpus: Vec<Gpu>,
    pub(crate) found: Option<Traces>,
    /// How many of the test's own changes to the node are yet to be undone.
    pub(crate) changes: AtomicUsize,
    /// The cards to put back, if the test has replaced them.
    own_cards: Option<String>,
    lease: Lease,
}

/// An MPS daemon's Deployment.
#[derive(Debug, PartialEq, Eq)]
pub struct Daemon {
    pub name: String,
    /// UUIDs, with commas between them.
    pub gpus: String,
    pub scope: String,
}

impl Node {
    /// Waits for any node to be free.
    pub fn lease() -> Self {
        Self::new(Lease::one())
    }

    /// Waits until no other test runs.
    pub fn lease_all() -> Vec<Self> {
        Lease::all().into_iter().map(Self::new).collect()
    }

    fn new(lease: Lease) -> Self {
        assert!(
            !lease.is_spoiled(),
            "an earlier test left {} changed",
            lease.node
        );
        let simulators = pods_on(&lease.node, &Api::all(client()), "app=nvidia-simulator");
        let mut node = Self {
            simulator: Pod::new(simulators.first().expect("the simulator is on each node")),
            gpus: Vec::new(),
            found: None,
            changes: AtomicUsize::new(0),
            own_cards: None,
            lease,
        };
        until(&format!("{} to be idle, with GPUs", node.name()), || {
            node.gpus = node.inventory().gpus;
            let is_usable = |gpu: &Gpu| gpu.unhealthy.is_none() && !gpu.used_from_outside;
            !node.gpus.is_empty() && node.gpus.iter().all(is_usable) && node.check_idle().is_ok()
        });
        // An earlier test may have restarted it.
        until("the webhook", || controller::try_webhook().is_ok());
        node.found = Some(Traces::of(&Snapshot::of(&node).expect("the node answers")));
        node
    }

    /// Fails the test, with the reason, on a node that is too small for it.
    #[track_caller]
    pub fn with_gpus(self, count: usize) -> Self {
        assert!(self.gpus.len() >= count, "this needs {count} GPUs a node");
        self
    }

    /// Gives the node other cards, such as `A100-40:2,T4:1`, until it is dropped.
    pub fn with_cards(mut self, cards: &str) -> Self {
        let own = self.driver().gpus.into_iter().map(|gpu| json!(gpu.model));
        let own = own.map(|model| format!("{}:1", model.as_str().expect("a model is a name")));
        self.own_cards.get_or_insert(Vec::from_iter(own).join(","));
        self.fit(cards);
        self
    }

    fn fit(&mut self, cards: &str) {
        self.sh("nvidia-sim unload --force");
        until("the GPUs to go", || self.inventory().gpus.is_empty());
        self.sh(&format!("nvidia-sim load --gpus {cards}"));
        until("the other GPUs", || {
            self.gpus = self.inventory().gpus;
            !self.gpus.is_empty()
        });
    }

    pub fn name(&self) -> &str {
        &self.lease.node
    }

    /// A new namespace, whose pods run on this node.
    pub fn namespace(&self) -> Namespace<'_> {
        Namespace::on(slice::from_ref(self))
    }

    pub fn gpus(&self) -> &[Gpu] {
        &self.gpus
    }

    #[track_caller]
    pub fn gpu(&self, uuid: &str) -> &Gpu {
        let gpu = self.gpus.iter().find(|gpu| gpu.uuid.as_str() == uuid);
        gpu.expect("the GPU is one of this node's")
    }

    /// Takes every GPU but one, with a pod that lasts as long as `namespace`. Returns the UUID of
    /// the one that is left.
    pub fn leave_one_gpu(&self, namespace: &Namespace<'_>) -> String {
        if let others @ 1.. = self.gpus.len() - 1 {
            let holder = namespace.pod("holder").gpu(gpu("{}").count(others));
            holder.create();
            until("the holder's grant", || !self.grants().is_empty());
        }
        let held = self.granted_gpus();
        let mut uuids = self.gpus.iter().map(|gpu| gpu.uuid.to_string());
        uuids
            .find(|uuid| !held.contains(uuid))
            .expect("one is left")
    }

    pub fn ledger(&self) -> NodeAllocationState {
        call(Api::all(client()).get(self.name()))
    }

    pub fn inventory(&self) -> Inventory {
        self.ledger().status.unwrap_or_default().inventory
    }

    pub fn grants(&self) -> Vec<Grant> {
        self.ledger().spec.grants.into_values().collect()
    }

    /// The UUIDs of the GPUs that some grant holds.
    pub fn granted_gpus(&self) -> BTreeSet<String> {
        let requests = self.grants().into_iter().flat_map(|grant| grant.requests);
        let gpus = requests.flat_map(|request| request.gpus.into_keys());
        gpus.map(|uuid| uuid.to_string()).collect()
    }

    pub fn daemons(&self) -> Vec<Daemon> {
        let deployments = Api::<Deployment>::namespaced(client(), SYSTEM_NAMESPACE);
        let deployments = list(&deployments, "app.kubernetes.io/component=mps-daemon");
        let daemons = deployments.into_iter().filter_map(|deployment| {
            let daemon = Daemon {
                name: deployment.name_any(),
                gpus: deployment.annotations()["aliquot.dev/gpus"].clone(),
                scope: deployment.annotations()["aliquot.dev/scope"].clone(),
            };
            (deployment.spec.template.spec?.node_name? == self.name()).then_some(daemon)
        });
        daemons.collect()
    }

    /// The node's pods of one of Aliquot's components, in whatever state.
    pub fn system_pods(&self, component: &str) -> Vec<core::Pod> {
        let pods = Api::namespaced(client(), SYSTEM_NAMESPACE);
        let label = format!("app.kubernetes.io/component={component}");
        pods_on(self.name(), &pods, &label)
    }

    /// Waits for the kubelet plugin to run.
    pub fn plugin(&self) -> Pod {
        eventually("the plugin to run", || {
            let pods = self.system_pods("kubelet-plugin");
            pods.iter().find(|pod| is_running(pod)).map(Pod::new)
        })
    }

    /// What the plugin serves at `path`, through the API server.
    #[track_caller]
    pub fn plugin_get(&self, path: &str) -> String {
        self.plugin().http_get(path)
    }

    pub fn usage(&self) -> NodeUsage {
        serde_json::from_str(&self.plugin_get(NodeUsage::PATH))
            .expect("the plugin serves its usage")
    }

    /// Replaces the plugin's pod, and waits until the kubelet knows the new one.
    pub fn restart_plugin(&self) {
        self.plugin().delete();
        self.wait_until_registered();
    }

    pub fn is_plugin_ready(&self) -> bool {
        let pods = self.system_pods("kubelet-plugin").into_iter();
        let mut conditions = pods.filter_map(|pod| pod.status?.conditions).flatten();
        conditions.any(|it| it.type_ == "Ready" && it.status == "True")
    }

    /// Waits until the node takes claims again.
    pub fn wait_until_registered(&self) {
        let plugin = self.plugin();
        until("the plugin to register", || {
            self.is_plugin_ready() && plugin.log().contains("registered with the kubelet")
        });
    }

    /// Runs a script in the simulator's pod, which has `nvidia-sim` and the node's PIDs.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.simulator.sh(script)
    }

    /// Runs `change` as [`sh`](Self::sh) does, and `undo` when the result is dropped.
    pub fn change(&self, change: &str, undo: &str) -> Undo<'_> {
        let undo = self.undo(undo.to_owned());
        self.sh(change);
        undo
    }

    pub(crate) fn undo(&self, script: String) -> Undo<'_> {
        self.changes.fetch_add(1, Ordering::Relaxed);
        Undo::new(move || {
            self.changes.fetch_sub(1, Ordering::Relaxed);
            self.sh(&script);
        })
    }

    fn print_plugin_log(&self) {
        for plugin in self.system_pods("kubelet-plugin") {
            let log = Pod::new(&plugin).log();
            let lines: Vec<_> = log.lines().collect();
            let latest = lines[lines.len().saturating_sub(20)..].join("\n");
            eprintln!("The log of {} ends with:\n{latest}", plugin.name_any());
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let restored = catch_unwind(AssertUnwindSafe(|| {
            self.wait_until_as_found();
            if let Some(cards) = self.own_cards.take() {
                self.fit(&cards);
            }
        }));
        if restored.is_err() || self.found.is_none() {
            self.lease.spoil();
        }
        if restored.is_err() || thread::panicking() {
            clean_up(|| self.print_plugin_log());
        }
        if let Err(failure) = restored {
            clean_up(|| resume_unwind(failure));
        }
    }
}

pub(crate) fn pods_on(node: &str, pods: &Api<core::Pod>, label: &str) -> Vec<core::Pod> {
    let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
    call(pods.list(&on_node.labels(label))).items
}

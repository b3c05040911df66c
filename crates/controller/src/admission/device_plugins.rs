//! The nodes on which a device plugin offers a resource that one of Aliquot's classes has named too.
//!
//! Kubernetes would choose between the two on each node, but a pod's limits become a claim before it
//! has a node. So a pod that may go to such a node is left to the device plugin. Under another
//! system's name, so is a pod that may go to none of Aliquot's nodes, since its pool may be empty just
//! now. Nodes are watched only once some name has been asked about, and only those that matter are kept.

use std::collections::{BTreeSet, HashMap};
use std::future::pending;
use std::pin::pin;

use aliquot_api::{ENABLED_LABEL, Guarded};
use aliquot_dialect::is_other_systems;
use futures::StreamExt;
use k8s_openapi::api::core::v1::{self as core, PodSpec};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;
use tracing::warn;

use crate::model::Node;
use crate::model::{Labels, Rules};

pub struct DevicePlugins {
    wanted: watch::Sender<BTreeSet<String>>,
    known: watch::Receiver<Known>,
}

/// All the nodes that offer any of these resources, and Aliquot's if any is another system's.
#[derive(Default)]
struct Known {
    resources: BTreeSet<String>,
    nodes: HashMap<String, Node>,
}

impl DevicePlugins {
    /// It can answer while the future runs.
    pub fn watch(client: &Client) -> (Self, impl Future<Output = ()> + use<>) {
        let (wanted, mut changes) = watch::channel(BTreeSet::new());
        let (sender, known) = watch::channel(Known::default());
        let client = client.clone();
        let follow = async move {
            loop {
                let resources = changes.borrow_and_update().clone();
                tokio::select! {
                    () = follow(&client, resources, &sender) => return,
                    changed = changes.changed() => if changed.is_err() {
                        return;
                    },
                }
            }
        };
        (Self { wanted, known }, follow)
    }

    /// Returns once the nodes that offer `resource` are known.
    pub async fn learn(&self, resource: &str) {
        (self.wanted).send_if_modified(|wanted| wanted.insert(resource.into()));
        let mut known = self.known.clone();
        let listed = known.wait_for(|known| known.resources.contains(resource));
        // The process ends if the watch does.
        drop(listed.await);
    }

    /// Whether the pod is left to a device plugin for `resource`.
    pub async fn can_serve(&self, resource: &str, pod: &PodSpec) -> bool {
        self.learn(resource).await;
        self.known.borrow().can_serve(resource, pod)
    }
}

impl Known {
    fn put(&mut self, node: Guarded<core::Node>) {
        self.nodes.remove(&node.name_any());
        let matters = |node: &Node| {
            let mut names = self.resources.iter();
            names.any(|name| node.offers(name) || (is_other_systems(name) && node.is_served()))
        };
        if let Some(node) = node.0.ok().map(Node::from).filter(matters) {
            self.nodes.insert(node.name.clone(), node);
        }
    }

    fn can_serve(&self, resource: &str, pod: &PodSpec) -> bool {
        let named = pod.node_name.as_ref().filter(|name| !name.is_empty());
        let rules = Rules::new("", "", &Labels::new(), pod.clone());
        let allowed = || {
            let nodes = self.nodes.values();
            nodes.filter(|node| named.is_none_or(|name| *name == node.name) && rules.selects(node))
        };
        // Aliquot's pool may be empty too.
        let chooses_ours = (pod.node_selector.as_ref())
            .is_some_and(|labels| labels.get(ENABLED_LABEL).is_some_and(|it| it == "true"));
        allowed().any(|node| node.offers(resource))
            || (is_other_systems(resource) && !chooses_ours && !allowed().any(Node::is_served))
    }
}

async fn follow(client: &Client, resources: BTreeSet<String>, known: &watch::Sender<Known>) {
    if resources.is_empty() {
        return pending().await;
    }
    let events = watcher(Api::all(client.clone()), watcher::Config::default());
    let mut events = pin!(events.default_backoff());
    let mut listing = Known::default();
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => {
                listing.nodes.clear();
                listing.resources.clone_from(&resources);
            }
            Ok(Event::InitApply(node)) => listing.put(node),
            Ok(Event::InitDone) => drop(known.send_replace(std::mem::take(&mut listing))),
            Ok(Event::Apply(node)) => known.send_modify(|known| known.put(node)),
            Ok(Event::Delete(node)) => {
                known.send_modify(|known| drop(known.nodes.remove(&node.name_any())));
            }
            Err(error) => warn!(kind = "Node", %error, "watch failed"),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    const GPU: &str = "nvidia.com/gpu";

    #[test]
    fn a_device_plugin_keeps_the_pods_that_may_go_to_its_nodes() {
        let mut known = Known {
            resources: [GPU.into(), "example.com/gpu".into()].into(),
            ..Known::default()
        };
        let put = |known: &mut Known, name: &str, gpus: &str| {
            let labels = json!({"pool": name, ENABLED_LABEL: (name == "new").to_string()});
            let metadata = json!({"name": name, "labels": labels});
            let node = json!({"metadata": metadata, "status": {"allocatable": {GPU: gpus}}});
            known.put(Guarded(Ok(from_value(node).unwrap())));
        };
        put(&mut known, "old", "8");
        put(&mut known, "new", "0");
        let can_serve = |known: &Known, resource, mut pod: Value| {
            pod["containers"] = json!([]);
            known.can_serve(resource, &from_value(pod).unwrap())
        };
        assert!(can_serve(&known, GPU, json!({})));
        assert!(can_serve(&known, GPU, json!({"nodeName": "old"})));
        assert!(!can_serve(&known, GPU, json!({"nodeName": "new"})));
        assert!(!can_serve(
            &known,
            GPU,
            json!({"nodeSelector": {"pool": "new"}})
        ));
        assert!(!can_serve(&known, "example.com/gpu", json!({})));

        put(&mut known, "old", "0");
        assert!(!can_serve(&known, GPU, json!({})));
        let pooled = json!({"nodeSelector": {"pool": "old"}});
        assert!(can_serve(&known, GPU, pooled.clone()));
        assert!(!can_serve(&known, "example.com/gpu", pooled));
        let ours = json!({"nodeSelector": {"pool": "empty", ENABLED_LABEL: "true"}});
        assert!(!can_serve(&known, GPU, ours));
    }
}

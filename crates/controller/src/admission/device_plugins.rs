//! The nodes on which a device plugin offers a resource that one of Aliquot's classes has named too.
//!
//! Kubernetes would choose between the two on each node, but a pod's limits become a claim before it
//! has a node. So a pod that may go to such a node is left to the device plugin. Under another
//! system's name, so is a pod that may go to none of Aliquot's nodes, since its pool may be empty just
//! now. Nodes are watched only once some name has been asked about, and only those that matter are kept.

use std::collections::{BTreeSet, HashMap};
use std::future::pending;

use aliquot_api::ENABLED_LABEL;
use aliquot_dialect::is_other_systems;
use futures::StreamExt;
use k8s_openapi::api::core::v1::{self as core, PodSpec};
use kube::Client;
use tokio::sync::watch;

use crate::io::watch::deltas_of;
use crate::model::{Delta, Key, Labels, Node, Rules};

pub struct DevicePlugins {
    wanted: watch::Sender<BTreeSet<String>>,
    known: watch::Receiver<Known>,
}

/// All the nodes that offer any of these resources, and Aliquot's if any is another system's.
#[derive(Default)]
struct Known {
    resources: BTreeSet<String>,
    nodes: HashMap<Key, Node>,
}

impl DevicePlugins {
    /// The answers stay up to date for as long as the returned future runs.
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
    /// Takes in a change from the watch that was started for `wanted`.
    fn observe(&mut self, delta: Delta<Node>, wanted: &BTreeSet<String>) {
        let matters = |node: &Node| {
            let mut names = wanted.iter();
            names.any(|name| node.offers(name) || (is_other_systems(name) && node.is_served()))
        };
        let objects = delta.objects(|| self.nodes.keys().cloned());
        let is_list = objects.each(|key, node| {
            self.nodes.remove(&key);
            self.nodes.extend(node.filter(matters).map(|it| (key, it)));
        });
        if is_list {
            self.resources.clone_from(wanted);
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
    let mut deltas = deltas_of::<core::Node, Node>(client);
    while let Some(delta) = deltas.next().await {
        known.send_modify(|known| known.observe(delta, &resources));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    const GPU: &str = "nvidia.com/gpu";

    #[test]
    fn a_device_plugin_keeps_the_pods_that_may_go_to_its_nodes() {
        let mut known = Known::default();
        let wanted = [GPU.into(), "example.com/gpu".into()].into();
        let put = |known: &mut Known, name: &str, gpus: &str| {
            let labels = json!({"pool": name, ENABLED_LABEL: (name == "new").to_string()});
            let metadata = json!({"name": name, "labels": labels});
            let node = json!({"metadata": metadata, "status": {"allocatable": {GPU: gpus}}});
            let node = Node::from(from_value::<core::Node>(node).unwrap());
            known.observe(Delta::Put(Key::new("", name), node.into()), &wanted);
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
        let selecting = json!({"nodeSelector": {"pool": "new"}});
        assert!(!can_serve(&known, GPU, selecting));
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

//! A StorageClass whose volumes take as long to make as a cloud's disks do.

use std::collections::HashMap;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::{Api, Resource, ResourceExt};
use serde_json::{Value, json};

use crate::cluster::unique_name;
use crate::{Undo, block_on, client, create_global, kubectl_line};

const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

const POLL: Duration = Duration::from_millis(500);

/// The class and its provisioner. Dropping it deletes the class and its volumes.
pub struct SlowStorage {
    pub(crate) class: String,
    _undo: [Undo<'static>; 2],
}

impl SlowStorage {
    /// Each volume appears `delay` after the scheduler has chosen its node.
    pub fn new(delay: Duration) -> Self {
        Self::with_topologies(delay, json!([]))
    }

    /// The scheduler keeps its pods off other nodes, for a reason that the controller does not read.
    pub fn only_on(node: &str) -> Self {
        let term = json!({"key": "kubernetes.io/hostname", "values": [node]});
        Self::with_topologies(Duration::ZERO, json!([{"matchLabelExpressions": [term]}]))
    }

    fn with_topologies(delay: Duration, topologies: Value) -> Self {
        let class = unique_name("slow");
        let delete_class = create_global::<StorageClass>(json!({
            "metadata": {"name": class},
            "provisioner": "example.com/slow",
            "volumeBindingMode": "WaitForFirstConsumer",
            "allowedTopologies": topologies,
        }));
        let (running, stopped) = mpsc::channel::<()>();
        let name = class.clone();
        let provisioner = thread::spawn(move || {
            let mut asked = HashMap::new();
            while stopped.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                // The API server may be away, and the next round tries again.
                let _ = block_on(provision(&name, delay, &mut asked));
            }
            kubectl_line(&format!(
                "delete persistentvolumes --wait=false -l class={name}"
            ));
        });
        let stop = Undo::new(move || {
            drop(running);
            provisioner.join().expect("the provisioner does not panic");
        });
        Self {
            class,
            _undo: [stop, delete_class],
        }
    }

    /// The node that the scheduler has chosen for a claim's volume.
    pub fn node_of(claim: &PersistentVolumeClaim) -> Option<&str> {
        claim.annotations().get(SELECTED_NODE).map(String::as_str)
    }
}

/// `asked` has when each claim was first seen with a node, by UID.
async fn provision(
    class: &str,
    delay: Duration,
    asked: &mut HashMap<String, Instant>,
) -> kube::Result<()> {
    let claims = Api::<PersistentVolumeClaim>::all(client());
    for claim in claims.list(&Default::default()).await? {
        let spec = claim.spec.clone().unwrap_or_default();
        let is_due =
            spec.storage_class_name.as_deref() == Some(class) && spec.volume_name.is_none();
        let (Some(node), Some(uid), true) = (SlowStorage::node_of(&claim), claim.uid(), is_due)
        else {
            continue;
        };
        if asked
            .entry(uid.clone())
            .or_insert_with(Instant::now)
            .elapsed()
            < delay
        {
            continue;
        }
        let on_node = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [node]});
        let volume = json!({
            "metadata": {"name": format!("pvc-{uid}"), "labels": {"class": class}},
            "spec": {
                "storageClassName": class,
                "claimRef": claim.object_ref(&()),
                "accessModes": spec.access_modes,
                "capacity": spec.resources.and_then(|resources| resources.requests),
                "hostPath": {"path": "/tmp"},
                "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}},
            },
        });
        let volume = serde_json::from_value(volume).expect("it is a PersistentVolume");
        let volumes = Api::<PersistentVolume>::all(client());
        // One that was made in an earlier round may not be bound yet.
        let _ = volumes.create(&Default::default(), &volume).await;
    }
    Ok(())
}

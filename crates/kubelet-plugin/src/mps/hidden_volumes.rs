//! Warns each pod whose volume at `/dev/shm` is hidden by the MPS daemon's, as older drivers require.

use std::collections::BTreeSet;

use aliquot_api::{Inventory, Sharing};
use tokio::sync::watch;

use crate::checkpoint::{Checkpoint, CheckpointStore};
use crate::cluster::events::{Event, Events};
use crate::cluster::pods::{Container, Pod, Pods};

/// Watches the pods, since the kubelet prepares a shared claim only for its first pod. Never returns.
pub async fn warn_of_hidden_volumes(
    pods: &Pods,
    store: &CheckpointStore,
    inventory: watch::Receiver<Inventory>,
    events: &Events,
) {
    let (mut listing, mut checkpoint) = (pods.subscribe(), store.subscribe());
    let mut warned = BTreeSet::<(String, String)>::new();
    loop {
        if (inventory.borrow().driver.iter()).any(|driver| driver.version.mps_shares_shm()) {
            let pods = listing.borrow().clone().unwrap_or_default();
            warned.retain(|(uid, _)| pods.contains_key(uid));
            for pod in pods.values() {
                for container in pod.containers.iter().filter(|c| c.has_own_shm) {
                    if store.read(|checkpoint| is_client(checkpoint, pod, container))
                        && warned.insert((pod.uid.clone(), container.name.clone()))
                    {
                        let container = container.name.clone();
                        events.record_on_pod(pod, &Event::MpsHidesVolume { container });
                    }
                }
            }
        }
        tokio::select! {
            _ = listing.changed() => {}
            _ = checkpoint.changed() => {}
        }
    }
}

fn is_client(checkpoint: &Checkpoint, pod: &Pod, container: &Container) -> bool {
    let mut grants = checkpoint.grants().filter(|grant| pod.uses(&grant.claim));
    grants.any(|grant| {
        let mut requests = grant.requests.iter();
        requests.any(|it| matches!(it.sharing, Sharing::Mps(_)) && container.uses(&grant.claim, it))
    })
}

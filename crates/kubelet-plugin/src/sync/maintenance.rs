//! Watches the plugin's own Node, to get out of the way of a drain or a driver upgrade. The Node
//! also says what memory an admin has reserved, and owns the MPS daemons.
//!
//! No drain or upgrade may wait for the controller, which a drain can evict too.

use std::mem::replace;
use std::pin::pin;

use aliquot_api::{Reservations, Upgrade, removing_autoscaler};
use futures::StreamExt;
use k8s_openapi::api::core::v1 as core;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::watch_object;
use kube::{Api, Client, Resource, ResourceExt};
use tracing::warn;

use crate::checkpoint::CheckpointStore;
use crate::cluster::pods::Pods;
use crate::driver::Driver;
use crate::host::HostMachine;
use crate::mps::Daemons;
use crate::node::{Availability, Node};
use crate::sync::unloading::Unloading;
use crate::system::calls::watch_backoff;

/// Never returns.
pub async fn watch(
    client: Client,
    name: &str,
    node: &Node<HostMachine>,
    driver: &Driver,
    store: &CheckpointStore,
    daemons: &Daemons,
    pods: &Pods,
) {
    let mut objects =
        pin!(watch_object(Api::<core::Node>::all(client), name).backoff(watch_backoff()));
    let (mut changes, mut checkpoint) = (node.changes(), store.subscribe());
    let (mut inventory, mut pods) = (driver.inventory(), pods.subscribe());
    let (mut is_cordoned, mut is_being_removed, mut upgrade) = (false, false, None);
    let mut unloading = Unloading::new(driver.host().clone());
    loop {
        let has_driver = inventory.borrow_and_update().driver.is_some();
        let is_due = unloading.is_due(upgrade, has_driver, &pods.borrow_and_update());
        node.set_availability(match upgrade {
            _ if is_due => Availability::Vacating,
            None if !is_cordoned && !is_being_removed => Availability::Open,
            _ => Availability::Closed,
        });
        // NVML stays open otherwise, or the driver's pod would unload it at exit and force a rebuild.
        let may_go = is_due || upgrade == Some(Upgrade::Waiting);
        driver.set_released(may_go && node.is_empty());
        tokio::select! {
            Some(object) = objects.next() => match object {
                Ok(object) => {
                    let object = object.unwrap_or_default();
                    daemons.set_owner(object.owner_ref(&()));
                    is_cordoned = (object.spec.iter()).any(|spec| spec.unschedulable == Some(true));
                    let taints = object.spec.as_ref().and_then(|spec| spec.taints.as_deref());
                    is_being_removed = taints.and_then(removing_autoscaler).is_some();
                    (driver.cache()).set_reservations(Reservations::of(object.annotations()).ok());
                    let last = replace(&mut upgrade, Upgrade::of(object.labels(), is_cordoned));
                    if last != upgrade {
                        // The driver's files come and go between stages.
                        driver.scan_soon();
                    }
                }
                Err(error) => warn!(%error, "cannot watch the Node"),
            },
            _ = changes.changed() => {}
            _ = checkpoint.changed() => {}
            _ = inventory.changed() => {}
            _ = pods.changed() => {}
        }
    }
}

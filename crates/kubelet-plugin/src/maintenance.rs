//! Follows the plugin's own Node, to get out of the way of a drain or a driver upgrade, and to
//! learn what memory an admin has reserved, and whom the MPS daemons belong to.
//!
//! No drain or upgrade may wait for the controller, which a drain can evict too.

use std::pin::pin;

use aliquot_api::{Reservations, Upgrade};
use futures::StreamExt;
use k8s_openapi::api::core::v1 as core;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::watch_object;
use kube::{Api, Client, Resource, ResourceExt};
use tracing::warn;

use crate::calls::watch_backoff;
use crate::driver::Driver;
use crate::host::Host;
use crate::mps::Daemons;
use crate::node::{Duty, Node};
use crate::store::Store;

/// Never returns.
pub async fn follow(
    client: Client,
    name: &str,
    node: &Node<Host>,
    driver: &Driver,
    store: &Store,
    daemons: &Daemons,
) {
    let mut objects =
        pin!(watch_object(Api::<core::Node>::all(client), name).backoff(watch_backoff()));
    let (mut changes, mut checkpoint) = (node.changes(), store.subscribe());
    let mut inventory = driver.inventory();
    let (mut is_cordoned, mut upgrade) = (false, None);
    // The driver's files can go with its pod, while the driver stays loaded.
    let mut was_loaded = false;
    loop {
        was_loaded |= inventory.borrow_and_update().driver.is_some();
        node.set_duty(duty(is_cordoned, upgrade, was_loaded));
        driver.set_released(upgrade.is_some() && node.is_empty());
        tokio::select! {
            Some(object) = objects.next() => match object {
                Ok(object) => {
                    let object = object.unwrap_or_default();
                    daemons.set_owner(object.owner_ref(&()));
                    is_cordoned = (object.spec.iter()).any(|spec| spec.unschedulable == Some(true));
                    (driver.findings()).set_reservations(Reservations::of(object.annotations()).ok());
                    upgrade = Upgrade::of(object.labels(), is_cordoned);
                }
                Err(error) => warn!(%error, "cannot watch the Node"),
            },
            _ = changes.changed() => {}
            _ = checkpoint.changed() => {}
            _ = inventory.changed() => {}
        }
    }
}

fn duty(is_cordoned: bool, upgrade: Option<Upgrade>, was_loaded: bool) -> Duty {
    match upgrade {
        Some(Upgrade::Unloading) => Duty::Vacating,
        Some(Upgrade::Starting) if was_loaded => Duty::Vacating,
        None if !is_cordoned => Duty::Serving,
        _ => Duty::Emptying,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_drivers_pod_displaces_nobody_when_it_starts_after_a_boot() {
        let starting = |was_loaded| duty(false, Some(Upgrade::Starting), was_loaded);
        assert_eq!(starting(false), Duty::Emptying);
        assert_eq!(starting(true), Duty::Vacating);
    }
}

//! Watches the GPUs: their [`health`], what runs on them ([`sampler`]), and which shares are idle
//! ([`record`]).

mod faults;
mod health;
mod history;
#[cfg(test)]
mod idle_tests;
mod record;
mod sampler;
mod share;
mod signals;
mod usage;

use std::collections::BTreeMap;

use aliquot_api::{ClaimRef, GpuUuid, Inventory};
use tokio::sync::watch;

pub use self::health::watch_health;
pub use self::history::{History, IdleGrants};
pub use self::sampler::Sampler;
use crate::checkpoint::{Checkpoint, CheckpointStore};
use crate::cluster::events::{Event, Events};

/// Records events on the node, and on a GPU's pods, when that GPU's state changes. Never returns.
pub async fn record_gpu_events(
    mut inventory: watch::Receiver<Inventory>,
    store: &CheckpointStore,
    events: &Events,
) {
    let mut last = BTreeMap::new();
    loop {
        let gpus = inventory.borrow_and_update().gpus.clone();
        for gpu in gpus {
            let (is_unhealthy, is_used) = (gpu.unhealthy.is_some(), gpu.used_from_outside);
            let refuses = (gpu.mig.as_ref()).is_some_and(|mig| mig.refusal.is_some());
            let before = last.insert(gpu.uuid.clone(), (is_unhealthy, is_used, refuses));
            let (was_unhealthy, was_used, refused) = before.unwrap_or((false, false, refuses));
            if refuses != refused {
                events.record_on_node(&Event::MigOffer(Box::new(gpu.clone())));
            }
            if is_used && !was_used {
                events.record_on_node(&Event::GpuUsedFromOutside(Box::new(gpu.clone())));
            }
            if is_unhealthy != was_unhealthy {
                let claims = store.read(|checkpoint| claims_on(checkpoint, &gpu.uuid));
                let event = match is_unhealthy {
                    true => Event::GpuUnhealthy(Box::new(gpu)),
                    false => Event::GpuHealthy(Box::new(gpu)),
                };
                events.record_on_node(&event);
                events.record_on_pods(&claims, &event);
            }
        }
        inventory
            .changed()
            .await
            .expect("the driver outlives this task");
    }
}

fn claims_on(checkpoint: &Checkpoint, gpu: &GpuUuid) -> Vec<ClaimRef> {
    (checkpoint.grants())
        .filter(|grant| grant.requests.iter().any(|r| r.gpus.contains_key(gpu)))
        .map(|grant| grant.claim.clone())
        .collect()
}

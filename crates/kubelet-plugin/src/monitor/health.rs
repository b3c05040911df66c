//! Turns the driver's events into faults, the moment that they happen.

use std::sync::Arc;
use std::time::Duration;
use std::{mem, thread};

use aliquot_api::{GpuUuid, Inventory};
use aliquot_gpu::{GpuEvent, Listener, Nvml};
use anyhow::Context;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};
use tracing::warn;

use super::faults::Faults;
use crate::args::HealthRules;
use crate::counters::Counters;
use crate::driver::Driver;
use crate::error::chain;

/// How long the listener takes to notice that the driver or its GPUs have changed.
const TIMEOUT: Duration = Duration::from_millis(500);

/// No event is lost when this is full, because the driver queues the rest.
const QUEUE: usize = 64;

type Heard = mpsc::Sender<(GpuUuid, GpuEvent)>;

/// Returns only if the listener dies.
pub async fn watch_health(
    rules: &HealthRules,
    driver: &Driver,
    counters: &Counters,
) -> anyhow::Result<()> {
    let (heard, mut events) = mpsc::channel(QUEUE);
    let own = driver.clone();
    // NVML's wait blocks, so it gets a plain thread. tokio would wait for a task at shutdown.
    thread::Builder::new()
        .name("nvml-events".into())
        .spawn(move || listen(&own, &heard))?;

    let mut faults = Faults::default();
    loop {
        let (reasons, next) = faults.current(Instant::now());
        driver.cache().set_faults(reasons);
        tokio::select! {
            event = events.recv() => {
                let (gpu, event) = event.context("the listener for the driver's events died")?;
                warn!(%gpu, ?event, "the driver reported an error");
                if let GpuEvent::Xid(xid) = event {
                    counters.xid(&gpu, xid);
                }
                faults.record(rules, gpu, event, Instant::now());
                driver.scan_soon();
            }
            () = sleep_until(next.unwrap_or_else(Instant::now)), if next.is_some() => {}
        }
    }
}

fn listen(driver: &Driver, heard: &Heard) {
    while !heard.is_closed() {
        if let Ok(nvml) = driver.nvml()
            && let Err(error) = listen_to(&nvml, driver, heard)
        {
            warn!(error = chain(&error), "will listen again");
        }
        thread::sleep(TIMEOUT);
    }
}

/// Returns once the plugin has closed `nvml`, or opened another.
fn listen_to(nvml: &Arc<Nvml>, driver: &Driver, heard: &Heard) -> Result<(), aliquot_gpu::Error> {
    let mut inventory = driver.inventory();
    let mut listener = open(nvml, &mut inventory)?;
    while driver
        .nvml()
        .is_ok_and(|current| Arc::ptr_eq(&current, nvml))
    {
        let next = listener.next(TIMEOUT);
        let has_failed = next.is_err();
        if let Ok(Some(event)) = next {
            let _ = heard.blocking_send(event);
        } else if has_failed || inventory.has_changed().unwrap_or_default() {
            // A GPU that has been lost, reset or found needs a new listener. The old one goes only
            // after that, so that no event falls between them.
            let old = mem::replace(&mut listener, open(nvml, &mut inventory)?);
            while let Ok(Some(event)) = old.next(Duration::ZERO) {
                let _ = heard.blocking_send(event);
            }
        }
        if has_failed {
            driver.scan_soon();
            thread::sleep(TIMEOUT);
        }
    }
    Ok(())
}

fn open<'a>(
    nvml: &'a Nvml,
    inventory: &mut watch::Receiver<Inventory>,
) -> Result<Listener<'a>, aliquot_gpu::Error> {
    let gpus = inventory.borrow_and_update().gpus.clone();
    let uuids: Vec<_> = gpus.into_iter().map(|gpu| gpu.uuid).collect();
    let listener = nvml.listen(&uuids)?;
    for gpu in uuids.iter().filter(|gpu| !listener.hears(gpu)) {
        warn!(%gpu, "the driver gives no events for this GPU");
    }
    Ok(listener)
}

//! The kubelet plugin: sets a node's GPUs up for the claims that were granted them, and puts them
//! back as they were.
//!
//! Each module uses only those that are named after it here.
//!
//! | Module | Job |
//! |---|---|
//! | `http`, `kubelet` | Answer probes and scrapes, and the kubelet's calls. |
//! | `sync` | Carries the ledger and the Node to `node`, and its status back. |
//! | `host` | Carries `node`'s steps out on the real machine. |
//! | `reclaims` | Reports the borrowers that were ended, and kills those that cannot end themselves. |
//! | `node` | Decides what to prepare, set up and undo, and in which order. Start here. |
//! | `mps`, `container` | Run MPS daemons, and make what a container is given. |
//! | `monitor` | Watches the GPUs' health and use. |
//! | `driver` | Finds NVIDIA's driver, lists the GPUs and changes their settings. |
//! | `checkpoint` | Records on the node's disk what is prepared and set up. |
//! | `cluster` | Reads the ledger and the pods, and writes the status and events. |
//! | `system`, `counters`, `args`, `error` | Hold what all of the others share. |
#![forbid(unsafe_code)]

mod args;
mod checkpoint;
mod cluster;
#[cfg(test)]
mod compatibility_tests;
mod container;
mod counters;
mod driver;
mod error;
mod host;
mod http;
mod kubelet;
mod monitor;
mod mps;
mod node;
mod reclaims;
mod sync;
mod system;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

pub use args::Args;
pub use mps::supervisor;

use crate::checkpoint::CheckpointStore;
use crate::cluster::events::Events;
use crate::cluster::ledger::LedgerClient;
use crate::cluster::pods::Pods;
use crate::container::{hook, limits};
use crate::counters::Counters;
use crate::driver::Driver;
use crate::host::HostMachine;
use crate::http::{Metrics, Probes};
use crate::monitor::{History, Sampler};
use crate::mps::{Daemons, Template};
use crate::node::Node;
use crate::reclaims::Reclaims;
use crate::sync::{maintenance, rebuild, status};
use crate::system::files;

/// This is within the 30 s that the kubelet gives the pod to stop.
const TIME_TO_LEAVE: Duration = Duration::from_secs(20);

/// Serves the kubelet until SIGTERM. Whatever is set up stays so, for the pods that use it.
pub async fn run(args: Args) -> anyhow::Result<()> {
    tracing_subscriber::fmt()
        .with_max_level(args.log_level)
        .init();
    let mut terminate = signal(SignalKind::terminate())?;

    let client = kube::Client::try_default()
        .await
        .context("cannot reach Kubernetes")?;
    let (store, loss) = CheckpointStore::open(&args.plugin_dir(), &args.run_dir)?;
    files::sweep(&args.cdi_dir, aliquot_api::DRIVER)?;
    // Without its template the plugin starts no daemon, but it still lets every pod end.
    let template = Template::new(&args).map_err(|error| error::chain(&error));
    let no_mps = template.as_ref().err().cloned();
    let driver = Driver::new(&args, no_mps, store.clone());
    let daemons = Daemons::new(client.clone(), &args.namespace, args.mps_dir(), template);
    let daemons = Arc::new(daemons);
    let (pods, counters) = (Pods::default(), Counters::default());
    let (events, send_events) = Events::new(client.clone(), &args.node_name, &pods, &counters);
    let ledger = LedgerClient::new(client.clone(), args.node_name.clone());
    let shim = Arc::new(limits::install(&args.run_dir)?);
    let run_dir = args.run_dir.clone();
    let sampler = Sampler::new(
        driver.clone(),
        store.clone(),
        pods.clone(),
        shim.clone(),
        run_dir,
    );
    let reclaims = Reclaims {
        shim: shim.clone(),
        store: store.clone(),
        pods: pods.clone(),
        events: events.clone(),
        daemons: daemons.clone(),
    };
    let host = HostMachine {
        driver: driver.clone(),
        daemons: daemons.clone(),
        events: events.clone(),
        sampler: sampler.clone(),
        ledger: ledger.clone(),
        shim,
        reclaims: reclaims.clone(),
        cdi_dir: args.cdi_dir.clone(),
        cdi_hook: hook::install(&args)?,
    };
    // These two run from the start, and nothing else waits for them, since the driver may hang.
    let mut watch_gpus = pin!(async { tokio::join!(driver.watch(), sampler.watch()) });
    if let Some(loss) = loss {
        tokio::select! {
            result = rebuild::rebuild(&store, loss, &host, &args.node_name) => result?,
            _ = &mut watch_gpus => {}
            _ = terminate.recv() => return Ok(()),
        }
    }
    let linger = Duration::from_secs(args.mps_linger_seconds);
    let node = Arc::new(Node::recover(host, store.clone()).await?);

    let probes = Probes::new(args.sockets(), store.clone(), ledger.clone());
    let registration = probes.registration.clone();
    let plugin = http::Plugin {
        probes,
        metrics: Metrics {
            node: args.node_name.clone(),
            inventory: driver.inventory(),
            store: store.clone(),
            sampler: sampler.clone(),
            counters: counters.clone(),
        },
    };

    tokio::select! {
        result = kubelet::serve(&args, node.clone(), driver.inventory(), counters.clone(), registration) => result?,
        result = http::serve(&args, plugin, client.clone()) => result?,
        result = monitor::watch_health(&args.health, &driver, &counters) => result?,
        _ = watch_gpus => {}
        () = maintenance::watch(client.clone(), &args.node_name, &node, &driver, &store, &daemons, &pods) => {}
        () = pods.watch(client, &args.node_name) => {}
        () = mps::terminate_clients(&pods, &store, &daemons) => {}
        () = mps::warn_of_hidden_volumes(&pods, &store, driver.inventory(), &events) => {}
        () = mps::sweep_strays(args.mps_dir(), &store) => {}
        () = monitor::record_gpu_events(driver.inventory(), &store, &events) => {}
        () = reclaims.watch() => {}
        () = send_events => {}
        () = ledger.watch(|grants| node.set_grants(grants)) => {}
        () = status::report(&ledger, &node, driver.cache(), sampler.idle_grants()) => {}
        () = node.run(linger) => {}
        _ = terminate.recv() => info!("stopping"),
    }
    leave(&args, &node, &store).await
}

/// There may be no next plugin, so an idle node is left as it was found.
async fn leave(
    args: &Args,
    node: &Node<HostMachine>,
    store: &CheckpointStore,
) -> anyhow::Result<()> {
    if store.read(|checkpoint| !checkpoint.claims.is_empty()) {
        return Ok(());
    }
    let cleanup = node.cleanup();
    let undone = tokio::time::timeout(TIME_TO_LEAVE, cleanup.undo_unused_now()).await;
    undone.context("cannot put the GPUs back in time")??;
    if store.remove_if_empty()? {
        limits::uninstall(&args.run_dir)?;
        History::default().save(&args.run_dir)?;
        for dir in [args.hook_dir(), args.mps_dir()] {
            let removed = std::fs::remove_dir_all(&dir).or_else(error::already_gone);
            removed.map_err(error::Error::io("remove", dir))?;
        }
    }
    Ok(())
}

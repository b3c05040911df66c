//! The kubelet plugin: sets a node's GPUs up for the claims that were granted them, and puts them
//! back as they were.
#![forbid(unsafe_code)]

mod args;
mod calls;
mod cdi;
mod checkpoint;
mod checks;
mod driver;
mod error;
mod events;
mod files;
mod findings;
mod hook;
mod host;
mod http;
mod kubelet;
mod ledger;
mod limits;
mod maintenance;
mod metrics;
mod monitor;
mod mps;
mod need;
mod node;
mod pods;
mod probes;
mod process;
mod rebuild;
mod runtime;
mod selinux;
mod settings;
mod store;
#[cfg(test)]
mod stored;
mod tmpfs;
mod unloading;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use aliquot_gpu::Root;
use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

pub use args::Args;
pub use mps::supervisor;

use crate::driver::Driver;
use crate::events::Events;
use crate::host::Host;
use crate::ledger::Ledger;
use crate::metrics::{Counters, Metrics};
use crate::monitor::{Health, Sampler};
use crate::mps::{Daemons, Template};
use crate::node::Node;
use crate::pods::Pods;
use crate::probes::Probes;
use crate::store::Store;

/// Within the 30 s that the kubelet gives the pod.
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
    let (store, loss) = Store::open(&args.plugin_dir(), &args.run_dir)?;
    files::sweep(&args.cdi_dir, aliquot_api::DRIVER)?;
    // Without its template the plugin starts no daemon, but it still lets every pod end.
    let template = Template::new(&args).map_err(|error| error::chain(&error));
    let no_mps = template.as_ref().err().cloned();
    let driver = Driver::new(
        Root::new(&args.host_root, "/"),
        args.driver_root.clone(),
        no_mps,
        store.clone(),
    );
    let daemons = Daemons::new(client.clone(), &args.namespace, args.mps_dir(), template);
    let daemons = Arc::new(daemons);
    let (pods, counters) = (Pods::default(), Counters::default());
    let (events, send_events) = Events::new(
        client.clone(),
        &args.node_name,
        pods.clone(),
        counters.clone(),
    );
    let sampler = Sampler::new(driver.clone(), store.clone(), pods.clone());
    let ledger = Ledger::new(client.clone(), args.node_name.clone());
    let shim = limits::install(&args.run_dir)?;
    let host = Host {
        driver: driver.clone(),
        daemons: daemons.clone(),
        events: events.clone(),
        sampler: sampler.clone(),
        ledger: ledger.clone(),
        shim: Arc::new(shim),
        cdi_dir: args.cdi_dir.clone(),
        cdi_hook: hook::install(&args)?,
    };
    // Nothing else waits for these two, since the driver may hang.
    let mut watch_gpus = pin!(async { tokio::join!(driver.watch(), sampler.watch()) });
    if let Some(loss) = loss {
        tokio::select! {
            result = rebuild::rebuild(&store, loss, &host, &args.node_name) => result?,
            _ = &mut watch_gpus => {}
            _ = terminate.recv() => return Ok(()),
        }
    }
    let linger = Duration::from_secs(args.mps_linger_seconds);
    let node = Arc::new(Node::recover(host, store.clone(), linger).await?);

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
    let health = Health {
        rules: &args.health,
        driver: &driver,
        counters: &counters,
    };

    tokio::select! {
        result = kubelet::serve(&args, node.clone(), driver.inventory(), counters.clone(), registration) => result?,
        result = http::serve(&args, plugin, client.clone()) => result?,
        result = health.watch() => result?,
        _ = watch_gpus => {}
        () = maintenance::follow(client.clone(), &args.node_name, &node, &driver, &store, &daemons, &pods) => {}
        () = pods.follow(client, &args.node_name) => {}
        () = mps::see_clients_off(&pods, &store, &daemons) => {}
        () = mps::warn_of_hidden_volumes(&pods, &store, driver.inventory(), &events) => {}
        () = mps::sweep_strays(args.mps_dir(), &store) => {}
        () = monitor::announce(driver.inventory(), &store, &events) => {}
        () = send_events => {}
        () = ledger.follow(&node) => {}
        () = ledger.report(&node, driver.findings()) => {}
        () = node.tend() => {}
        _ = terminate.recv() => info!("stopping"),
    }
    leave(&args, &node, &store).await
}

/// There may be no next plugin, so an idle node is left as it was found.
async fn leave(args: &Args, node: &Node<Host>, store: &Store) -> anyhow::Result<()> {
    if store.read(|checkpoint| !checkpoint.claims.is_empty()) {
        return Ok(());
    }
    let undone = tokio::time::timeout(TIME_TO_LEAVE, node.undo_unwanted()).await;
    undone.context("cannot put the GPUs back in time")??;
    if store.remove_if_empty()? {
        limits::uninstall(&args.run_dir)?;
        for dir in [args.hook_dir(), args.mps_dir()] {
            let removed = std::fs::remove_dir_all(&dir).or_else(error::already_gone);
            removed.map_err(error::Error::io("remove", dir))?;
        }
    }
    Ok(())
}

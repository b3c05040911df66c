//! The kubelet plugin: sets a node's GPUs up for the claims that were granted them, and puts them
//! back as they were.
#![forbid(unsafe_code)]

mod args;
mod cdi;
mod checkpoint;
mod driver;
mod error;
mod host;
mod kubelet;
mod ledger;
mod limits;
mod mps;
mod need;
mod node;
mod tmpfs;

use std::sync::Arc;
use std::time::Duration;

use aliquot_gpu::Root;
use aliquot_shim::Shim;
use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

pub use args::Args;
pub use mps::supervisor;

use crate::checkpoint::Store;
use crate::driver::Driver;
use crate::host::Host;
use crate::ledger::Ledger;
use crate::mps::{Daemons, Template};
use crate::node::Node;

/// Serves the kubelet until SIGTERM. Whatever is set up stays so, for the pods that use it.
pub async fn run(args: Args) -> anyhow::Result<()> {
    tracing_subscriber::fmt()
        .with_max_level(args.log_level)
        .init();
    let mut terminate = signal(SignalKind::terminate())?;

    let client = kube::Client::try_default()
        .await
        .context("cannot reach Kubernetes")?;
    let store = Store::open(&args.plugin_dir())?;
    // Without its template the plugin starts no daemon, but it still lets every pod end.
    let template = Template::new(&args).map_err(|error| error::chain(&error));
    let no_mps = template.as_ref().err().cloned();
    let driver = Driver::start(
        Root::new(&args.host_root, "/"),
        args.driver_root.clone(),
        no_mps,
    )
    .await;
    let daemons = Daemons::new(client.clone(), &args.namespace, &args.run_dir, template);
    let ledger = Ledger::new(client, args.node_name.clone());
    let shim = Shim::install(
        args.plugin_dir().join("shim"),
        args.run_dir.join("shares"),
        Box::new(tmpfs::PerGpu),
    )?;
    let host = Host {
        driver: driver.clone(),
        daemons,
        ledger: ledger.clone(),
        shim: Arc::new(shim),
        cdi_dir: args.cdi_dir.clone(),
    };
    let linger = Duration::from_secs(args.mps_linger_seconds);
    let node = Arc::new(Node::recover(host, store, linger).await?);

    tokio::select! {
        result = kubelet::serve(&args, node.clone()) => result?,
        () = driver.watch() => {}
        () = ledger.follow(&node) => {}
        () = ledger.report(&node, driver.inventory()) => {}
        () = node.tend() => {}
        _ = terminate.recv() => info!("stopping"),
    }
    Ok(())
}

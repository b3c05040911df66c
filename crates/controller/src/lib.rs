//! The controller: allocates GPUs to claims in kube-scheduler's place, and releases them again.
//!
//! Data flows one way, and each module below imports only those that are listed before it.
//!
//! | Module | Job |
//! |---|---|
//! | [`model`] | Our own small forms of API objects, of changes and of writes. |
//! | [`request`] | Resolves claims into what the allocator is asked for. |
//! | [`work`] | What a change has left to do. |
//! | [`cache`] | The cluster as the watches show it. |
//! | [`quota`] | What budgets and ResourceQuotas allow, and what is in use. |
//! | [`ledger`] | Grants, from assumed to released. Only `ledger/edits.rs` changes a ledger. |
//! | [`evict`] | Every eviction, whatever its cause. |
//! | [`nodes`] | Which nodes take claims, and what an upgrade or a drain needs. |
//! | [`cluster`] | The six parts above, in one place. |
//! | [`snapshot`] | The allocator's view of the nodes, and the GPUs that are held for waiting pods. |
//! | [`schedule`] | The queue, placing and preemption. `schedule/cycle.rs` decides a pod's next phase. |
//! | [`resize`] | Takes a claim to the size that its annotations ask for. |
//! | [`status`] | The catalog, allowances and budgets' status. |
//! | [`engine`] | Passes changes through all of those. It does no I/O and reads no clock. |
//! | [`io`] | Watches, writes and the leader's Lease. |
//! | [`admission`] | The webhook. |
#![forbid(unsafe_code)]

mod admission;
mod cache;
mod cluster;
mod engine;
mod evict;
mod io;
mod ledger;
mod model;
mod nodes;
mod quota;
mod request;
mod resize;
mod schedule;
mod snapshot;
mod status;
mod telemetry;
mod uninstall;
mod work;

use std::sync::Arc;
use std::time::{Duration, Instant};

use aliquot_dialect::Dialects;
use anyhow::Context;
use futures::{FutureExt, StreamExt};
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tracing::{info, warn};

use crate::engine::Engine;
use crate::io::{Candidate, Term, Writer, watch};
use crate::telemetry::Telemetry;

/// How often timers are looked at. Nothing on a pod's usual path waits for one.
const TICK: Duration = Duration::from_millis(250);

/// The most events taken in before deciding, so that a flood cannot hold decisions up.
const BATCH: usize = 1024;

/// Aliquot's controller.
#[derive(Debug, clap::Parser)]
#[command(version)]
pub struct Args {
    /// The namespace of the leader's Lease, and of the webhook's Service and Secret.
    #[arg(long)]
    namespace: String,

    /// This replica's name, in the Lease and in events.
    #[arg(long, env = "POD_NAME")]
    identity: String,

    /// The port of the probes and the metrics. 0 takes any that is free.
    #[arg(long, default_value_t = aliquot_api::HTTP_PORT)]
    http_port: u16,

    /// The port of the admission webhook. Without one, no webhook is served.
    #[arg(long)]
    webhook_port: Option<u16>,

    /// Changes to the built-in dialects, as a JSON merge patch.
    #[arg(long, default_value = "{}", value_parser = dialects)]
    dialects: Arc<Dialects>,

    #[arg(long, default_value = "info")]
    log_level: tracing::Level,

    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Instead of allocating, fail unless Aliquot can be removed without harm.
    CheckUninstall,
}

fn dialects(json: &str) -> anyhow::Result<Arc<Dialects>> {
    Ok(Arc::new(Dialects::new(&serde_json::from_str(json)?)?))
}

/// Serves the webhook until SIGTERM, and allocates whenever this replica leads.
pub async fn run(args: Args) -> anyhow::Result<()> {
    let log = tracing_subscriber::fmt().with_max_level(args.log_level);
    log.init();
    let mut terminate = signal(SignalKind::terminate())?;
    let client = Client::try_default().await;
    let client = client.context("cannot reach Kubernetes")?;
    if let Some(Command::CheckUninstall) = args.command {
        return uninstall::check(client, &args.namespace).await;
    }
    let telemetry = Telemetry::new();
    // The servers have tasks of their own, so that they answer while the main loop is busy.
    let mut servers = JoinSet::new();
    if let Some(port) = args.webhook_port {
        telemetry.set_awaiting_webhook(true);
        let (client, namespace) = (client.clone(), args.namespace.clone());
        let (dialects, telemetry) = (args.dialects.clone(), telemetry.clone());
        let webhook = admission::serve(client, namespace, port, dialects, telemetry);
        servers.spawn(webhook);
    }
    servers.spawn(telemetry.clone().serve(args.http_port, client.clone()));

    let candidate = Candidate::new(client.clone(), &args.namespace, &args.identity);
    tokio::select! {
        error = compete(&candidate, client, &args, &telemetry) => return Err(error),
        Some(served) = servers.join_next() => return served?,
        _ = terminate.recv() => info!("stopping"),
    }
    candidate.resign().await;
    Ok(())
}

/// Leads whenever it can, until a task dies. Each term starts from nothing, as a new process would.
async fn compete(
    candidate: &Candidate,
    client: Client,
    args: &Args,
    telemetry: &Telemetry,
) -> anyhow::Error {
    loop {
        let term = candidate.acquire().await;
        let dialects = args.dialects.clone();
        tokio::select! {
            () = term.until_over() => {}
            error = admission::make_claims(client.clone(), dialects, &args.identity) => return error,
            ended = allocate(&term, client.clone(), args, telemetry) => if let Err(error) = ended {
                return error;
            },
        }
        warn!("no longer leading");
        telemetry.stand_by();
    }
}

/// Runs until the term is over or a task dies. Dropping it ends every write under way.
async fn allocate(
    term: &Term,
    client: Client,
    args: &Args,
    telemetry: &Telemetry,
) -> anyhow::Result<()> {
    let writer = Writer::new(client.clone(), &args.namespace, &args.identity).await?;
    let mut changes = watch::all(&client);
    let dialects = args.dialects.clone();
    let mut engine = Engine::new(&args.namespace, dialects, Instant::now(), Timestamp::now());
    if args.webhook_port.is_some() {
        engine.expect_webhook();
    }
    let mut writing = JoinSet::new();
    let mut ticks = tokio::time::interval(TICK);
    loop {
        tokio::select! {
            Some(change) = changes.next() => engine.observe(change, Instant::now()),
            Some(outcome) = writing.join_next() => engine.complete(outcome?, Instant::now()),
            _ = ticks.tick() => {
                engine.tick(Instant::now(), Timestamp::now());
                telemetry.record(engine.stats(), Instant::now());
            }
        }
        let waiting = std::iter::from_fn(|| changes.next().now_or_never().flatten());
        for change in waiting.take(BATCH) {
            engine.observe(change, Instant::now());
        }

        let writes = engine.decide(Instant::now());
        // A grant that was stored after the term must not reach its claim. The next leader may have
        // counted budgets without it.
        if !term.is_current() {
            return Ok(());
        }
        for write in writes {
            writing.spawn(writer.clone().write(write));
        }
    }
}

//! The controller: allocates GPUs to claims in kube-scheduler's place, and releases them again.
//!
//! [`watch`] turns API objects into [`objects`]. [`state`] decides from those, in memory and with no
//! I/O. [`writes`] carries its decisions out, and reports back. [`admission`] is the webhook.
#![forbid(unsafe_code)]

mod admission;
mod leader;
mod objects;
mod state;
mod suit;
mod telemetry;
mod uninstall;
mod wants;
mod watch;
mod writes;

use std::time::{Duration, Instant};

use anyhow::Context;
use futures::{FutureExt, StreamExt};
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tracing::{info, warn};

use crate::leader::{Candidate, Term};
use crate::state::State;
use crate::telemetry::Telemetry;
use crate::writes::Writer;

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

    #[command(flatten)]
    admission: admission::Args,

    #[arg(long, default_value = "info")]
    log_level: tracing::Level,

    #[command(subcommand)]
    errand: Option<Errand>,
}

#[derive(Debug, clap::Subcommand)]
enum Errand {
    /// Instead of allocating, fail unless Aliquot can be removed without harm.
    CheckUninstall,
}

/// Serves the webhook until SIGTERM, and allocates whenever this replica leads.
pub async fn run(args: Args) -> anyhow::Result<()> {
    tracing_subscriber::fmt()
        .with_max_level(args.log_level)
        .init();
    let mut terminate = signal(SignalKind::terminate())?;
    let client = Client::try_default()
        .await
        .context("cannot reach Kubernetes")?;
    if let Some(Errand::CheckUninstall) = args.errand {
        return uninstall::check(client, &args.namespace).await;
    }
    let telemetry = Telemetry::new();
    let admission::Args {
        webhook_port,
        dialects,
    } = &args.admission;
    // Tasks of their own, so that they answer while the main loop is busy.
    let mut servers = JoinSet::new();
    if let Some(port) = *webhook_port {
        telemetry.set_awaiting_webhook(true);
        let (client, namespace) = (client.clone(), args.namespace.clone());
        servers.spawn(admission::serve(
            client,
            namespace,
            port,
            dialects.clone(),
            telemetry.clone(),
        ));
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
        let dialects = args.admission.dialects.clone();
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
    let evictor = writes::evictor().await?;
    let writer = Writer::new(client.clone(), evictor, &args.namespace, &args.identity);
    let mut changes = watch::all(&client);
    let mut state = State::new(&args.namespace, args.admission.dialects.clone());
    if args.admission.webhook_port.is_some() {
        state.expect_webhook();
    }
    state.tell_time(Timestamp::now().as_second());
    let mut writing = JoinSet::new();
    let mut ticks = tokio::time::interval(TICK);
    loop {
        tokio::select! {
            Some(change) = changes.next() => state.observe(change, Instant::now()),
            Some(outcome) = writing.join_next() => state.complete(outcome?, Instant::now()),
            _ = ticks.tick() => {
                state.tell_time(Timestamp::now().as_second());
                state.tick(Instant::now());
                telemetry.record(state.pulse(), Instant::now());
            }
        }
        let waiting = std::iter::from_fn(|| changes.next().now_or_never().flatten());
        waiting
            .take(BATCH)
            .for_each(|change| state.observe(change, Instant::now()));

        let writes = state.decide(Instant::now());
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

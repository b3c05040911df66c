//! `kubectl aliquot`.
#![forbid(unsafe_code)]

mod catalog;
mod cluster;
mod completion;
mod convert;
mod cordon;
mod doctor;
mod explain;
mod failure;
mod inspect;
mod installation;
mod ledgers;
mod lists;
mod managed_memory;
mod output;
mod pods;
mod proxy;
mod resize;
mod share;
mod simulate;
mod top;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Work with Aliquot, the Kubernetes driver that shares NVIDIA GPUs.
#[derive(Parser)]
#[command(name = "kubectl-aliquot", bin_name = "kubectl aliquot", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: cluster::Connection,
}

#[derive(Subcommand)]
enum Command {
    /// Show each GPU, what is booked on it, and what waits
    Inspect(inspect::Args),
    /// Show what is granted against what is used
    Top(top::Args),
    /// Say why a pod waits for GPUs, or under which limits it runs
    Explain(explain::Args),
    /// Change the memory or compute of a running pod's share
    Resize(resize::Args),
    /// Check the installation and each node, and say what to fix
    Doctor(doctor::Args),
    /// Keep new claims off a GPU
    Cordon(cordon::Args),
    /// Let a cordoned GPU take claims again
    Uncordon(cordon::Args),
    /// Rewrite manifests for NVIDIA's DRA drivers, HAMi and others for Aliquot, offline
    Convert(convert::Args),
    /// Show the classes that you can order, how much of each is free, and your budget
    Catalog(catalog::Args),
    /// Show or set whether shares have managed memory by default
    ManagedMemory(managed_memory::Args),
    /// Replay a workload offline, and report how much of it fits
    Simulate(simulate::Args),
    /// Print a shell's completion script for kubectl-aliquot
    Completion(completion::Args),
}

fn main() -> ExitCode {
    match completion::answer().unwrap_or_else(|| run(Cli::parse())) {
        Err(error) if !error.is::<output::ClosedPipe>() => {
            output::complain("error", &failure::describe(&error));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

#[tokio::main(flavor = "current_thread")]
async fn run(cli: Cli) -> anyhow::Result<()> {
    let connection = &cli.connection;
    match &cli.command {
        Command::Inspect(args) => inspect::run(args, connection).await,
        Command::Top(args) => top::run(args, connection).await,
        Command::Explain(args) => explain::run(args, connection).await,
        Command::Resize(args) => resize::run(args, connection).await,
        Command::Doctor(args) => doctor::run(args, connection).await,
        Command::Cordon(args) => cordon::run(cordon::Action::Cordon, args, connection).await,
        Command::Uncordon(args) => cordon::run(cordon::Action::Uncordon, args, connection).await,
        Command::Convert(args) => convert::run(args, connection),
        Command::Catalog(args) => catalog::run(args, connection).await,
        Command::ManagedMemory(args) => managed_memory::run(args, connection).await,
        Command::Simulate(args) => simulate::run(args),
        Command::Completion(args) => completion::run(args),
    }
}

//! `kubectl aliquot`.
#![forbid(unsafe_code)]

mod managed_memory;
mod simulate;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use anyhow::Context;
use clap::Parser;

/// Work with Aliquot, the Kubernetes driver that shares NVIDIA GPUs.
#[derive(Parser)]
#[command(name = "kubectl-aliquot", bin_name = "kubectl aliquot", version)]
enum Command {
    /// Show or set whether shares have managed memory by default
    ManagedMemory(managed_memory::Args),
    /// Replay a workload on a list of nodes, offline, and report how much gets allocated
    Simulate(simulate::Args),
}

fn main() -> ExitCode {
    let output = match Command::parse() {
        Command::ManagedMemory(args) => managed_memory::run(&args),
        Command::Simulate(args) => simulate::run(&args),
    };
    match output.and_then(|text| print(&text)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// A reader that has seen enough, such as `head`, is no error.
fn print(text: &str) -> anyhow::Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write the result"),
    }
}

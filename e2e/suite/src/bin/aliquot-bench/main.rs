//! The benchmarks that need Kubernetes or `kubectl aliquot`. docs/performance.md describes each.
#![forbid(unsafe_code)]

mod admission;
mod allocate;
mod cli;
mod control_plane;
mod etcd;
mod life;
mod mix;
mod notebooks;
mod offline;
mod plugins;
mod recover;
mod scale;
mod share;
mod start;
mod table;
mod times;
mod usage;
mod workload;

use std::process::ExitCode;

use clap::Parser;

/// Runs one benchmark, and fails if a figure misses its limit.
#[derive(Parser)]
enum Benchmark {
    /// Pods' start and teardown, on the cluster that KUBECONFIG names
    Start(start::Args),
    /// The admission webhook, on the cluster that KUBECONFIG names
    Admission(admission::Args),
    /// Notebooks on one GPU with fixed and with elastic shares, on the cluster that KUBECONFIG names
    Notebooks(notebooks::Args),
    /// Pods bound per second, beside kube-scheduler's own allocator
    Allocate(allocate::Args),
    /// The controller in a large cluster: its memory, preemption and failover
    Scale(scale::Args),
    /// Each command of kubectl aliquot
    Cli(cli::Args),
    /// Part of one of the last three, beside the control plane that was made for it
    #[command(hide = true)]
    Job(control_plane::Args),
}

fn main() -> ExitCode {
    let has_met_limits = match Benchmark::parse() {
        Benchmark::Start(args) => start::run(&args),
        Benchmark::Admission(args) => admission::run(&args),
        Benchmark::Notebooks(args) => notebooks::run(&args),
        Benchmark::Allocate(args) => allocate::run(&args),
        Benchmark::Scale(args) => scale::run(&args),
        Benchmark::Cli(args) => cli::run(&args),
        Benchmark::Job(args) => {
            control_plane::serve(&args);
            true
        }
    };
    ExitCode::from(u8::from(!has_met_limits))
}

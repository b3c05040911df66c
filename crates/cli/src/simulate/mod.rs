//! `simulate`: offers a workload's pods to a list of nodes, one by one, and measures what fits.
//!
//! The method is that of Weng et al., "Beware of Fragmentation" (USENIX ATC 2023), so that results
//! can be set beside theirs.

mod allocator;
mod arrivals;
mod baseline;
mod chart;
mod fgd;
mod replay;
mod report;
mod table;
mod trace;

use std::fs;
use std::path::PathBuf;

use anyhow::Context;
use clap::{ValueEnum, value_parser};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use self::report::Report;
use self::trace::Trace;
use crate::output::{self, Output};

#[derive(clap::Args)]
pub struct Args {
    /// CSV with the columns sn, cpu_milli, memory_mib, gpu and model
    #[arg(long, value_name = "FILE")]
    nodes: PathBuf,
    /// CSV with the columns name, cpu_milli, memory_mib, num_gpu, gpu_milli and, optionally, gpu_spec
    #[arg(long, value_name = "FILE")]
    pods: PathBuf,
    /// How pods are placed
    #[arg(long, value_enum, ignore_case = true, default_value_t = Policy::LeastFragmented)]
    policy: Policy,
    /// Decides the order of pods and nodes
    #[arg(long, value_name = "N", default_value_t = 42)]
    seed: u32,
    /// Report the mean of this many replays, with seeds counted up from --seed
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=1000))]
    seeds: u32,
    /// Offer pods until they have asked for this percentage of the GPUs
    #[arg(long, value_name = "PERCENT", default_value_t = 130, value_parser = value_parser!(u16).range(1..=1000))]
    load: u16,
    /// Spread pods that need no GPU as kube-scheduler does, whatever the policy
    #[arg(long)]
    spread_cpu_pods: bool,
    #[command(flatten)]
    output: Output,
    /// Also draw allocation against load into this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, Serialize, ValueEnum)]
#[value(rename_all = "verbatim")]
enum Policy {
    /// Aliquot's default: strand the least, judging by the pods seen so far
    #[value(alias = "least-fragmented")]
    LeastFragmented,
    /// Aliquot's: the fullest node, and its fullest GPU
    Binpack,
    /// Aliquot's: the emptiest node, and its emptiest GPU
    Spread,
    /// For comparison: the first node and GPU with room
    #[value(alias = "first-fit")]
    FirstFit,
    /// For comparison: the node with the least CPU and GPU left over
    #[value(alias = "best-fit")]
    BestFit,
    /// For comparison: fragmentation gradient descent, which is told the whole workload in advance
    #[value(name = "FGD")]
    #[serde(rename = "FGD")]
    Fgd,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let trace = Trace::read(&args.nodes, &args.pods)?;
    for model in trace.missing_models() {
        let warning = format!("gpu_spec names the model {model:?}, which no node has");
        output::complain("warning", &warning);
    }

    // It draws nothing unless standard error is a terminal.
    let progress = ProgressBar::new(u64::from(args.seeds) * u64::from(args.load)).with_style(
        ProgressStyle::with_template("Replaying {wide_bar} {percent}% ({eta} left)")?,
    );
    let replays = (0..args.seeds).map(|done| {
        let start = u64::from(done) * u64::from(args.load);
        let seed = u64::from(args.seed) + u64::from(done);
        replay::replay(&trace, args, seed, |load| {
            progress.set_position(start + load)
        })
    });
    let outcomes = replays.collect::<anyhow::Result<Vec<_>>>();
    progress.finish_and_clear();

    let report = Report::new(&trace, args, &outcomes?);
    if let Some(path) = &args.svg {
        let workload = args.pods.file_name().unwrap_or_default().to_string_lossy();
        fs::write(path, chart::draw(&report, &workload))
            .with_context(|| format!("cannot write {path:?}"))?;
    }
    args.output.show(&report, |report, screen| {
        report.to_string().lines().for_each(|line| screen.say(line));
    })
}

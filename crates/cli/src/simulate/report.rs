//! The result of a simulation: the mean of its replays.

use std::fmt;

use clap::ValueEnum;
use serde::Serialize;

use super::replay::Outcome;
use super::trace::Trace;
use super::{Args, Policy};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    policy: Policy,
    nodes: usize,
    gpus: usize,
    pub load_percent: u16,
    /// The percentage of the GPUs' capacity that is allocated once all the load has arrived.
    pub allocated_percent: f64,
    replays: Vec<Replay>,
    /// `allocated_percent` at each percent of load, from 0.
    pub allocated_percent_by_load: Vec<f64>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Replay {
    seed: u64,
    pods_offered: usize,
    pods_placed: usize,
    allocated_percent: f64,
}

impl Report {
    pub fn new(trace: &Trace, args: &Args, outcomes: &[Outcome]) -> Self {
        let load = usize::from(args.load);
        let mean = |load: usize| {
            let sum: f64 = outcomes.iter().map(|outcome| outcome.curve[load]).sum();
            hundredths(sum / outcomes.len() as f64)
        };
        let replays = outcomes
            .iter()
            .zip(args.seed.into()..)
            .map(|(outcome, seed)| Replay {
                seed,
                pods_offered: outcome.offered,
                pods_placed: outcome.placed,
                allocated_percent: hundredths(outcome.curve[load]),
            });
        Self {
            policy: args.policy,
            nodes: trace.nodes.len(),
            gpus: trace.nodes.iter().map(|node| node.gpus.len()).sum(),
            load_percent: args.load,
            allocated_percent: mean(load),
            replays: replays.collect(),
            allocated_percent_by_load: (0..=load).map(mean).collect(),
        }
    }

    pub fn policy(&self) -> String {
        let value = self.policy.to_possible_value().unwrap_or_default();
        value.get_name().to_owned()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            nodes,
            gpus,
            load_percent,
            allocated_percent,
            replays,
            ..
        } = self;
        let mean = |of: fn(&Replay) -> usize| replays.iter().map(of).sum::<usize>() / replays.len();
        let (placed, offered) = (mean(|r| r.pods_placed), mean(|r| r.pods_offered));
        writeln!(f, "Policy:     {}", self.policy())?;
        writeln!(f, "Nodes:      {nodes}")?;
        writeln!(f, "GPUs:       {gpus}")?;
        writeln!(f, "Pods:       {placed} placed of {offered}")?;
        write!(
            f,
            "Allocated:  {allocated_percent:.2}% of the GPUs at {load_percent}% load"
        )?;
        if replays.len() > 1 {
            let percents = replays.iter().map(|replay| replay.allocated_percent);
            let (least, most) = (
                percents.clone().fold(100.0, f64::min),
                percents.fold(0.0, f64::max),
            );
            write!(
                f,
                " (mean of {} seeds, {least:.2} to {most:.2})",
                replays.len()
            )?;
        }
        Ok(())
    }
}

fn hundredths(value: f64) -> f64 {
    (value * 100.0).round() / 100.0
}

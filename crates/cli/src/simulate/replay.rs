//! One replay. Each pod is offered once, one that does not fit is dropped, and none ever leaves.

use std::collections::BTreeMap;

use aliquot_api::Policy as Ours;
use fastrand::Rng;

use super::allocator::Allocator;
use super::arrivals::arrivals;
use super::baseline::{BestFit, FirstFit, least_allocated};
use super::fgd::Fgd;
use super::trace::{Machine, Task, Trace};
use super::{Args, Policy};

/// A node, and GPUs on it, by position.
pub struct Spot {
    pub node: usize,
    pub gpus: Vec<usize>,
}

pub trait Placer {
    /// Chooses a place for `task`. The caller always books the answer.
    fn place(&mut self, task: &Task, nodes: &[Machine]) -> anyhow::Result<Option<Spot>>;

    /// Says that a node has less free than before.
    fn booked(&mut self, _at: usize, _node: &Machine) {}
}

pub struct Outcome {
    pub offered: usize,
    pub placed: usize,
    /// For each percent of load from 0, the percentage of the GPUs that was allocated.
    pub curve: Vec<f64>,
}

/// `progress` is told the load that has arrived, in percent.
pub fn replay(
    trace: &Trace,
    args: &Args,
    seed: u64,
    progress: impl Fn(u64),
) -> anyhow::Result<Outcome> {
    let mut rng = Rng::with_seed(seed);
    let (capacity, load) = (trace.capacity(), u64::from(args.load));
    let tasks = arrivals(&trace.pods, capacity * load / 100, &mut rng)?;
    // Every policy gives a tie to the earlier node.
    let mut nodes = trace.nodes.clone();
    rng.shuffle(&mut nodes);
    let mut placer: Box<dyn Placer> = match args.policy {
        Policy::LeastFragmented => Box::new(Allocator::new(&nodes, Ours::LeastFragmented)),
        Policy::Binpack => Box::new(Allocator::new(&nodes, Ours::Binpack)),
        Policy::Spread => Box::new(Allocator::new(&nodes, Ours::Spread)),
        Policy::FirstFit => Box::new(FirstFit),
        Policy::BestFit => Box::new(BestFit),
        Policy::Fgd => Box::new(Fgd::new(&trace.pods)),
    };

    let (mut arrived, mut allocated, mut placed) = (0, 0, 0);
    let mut steps: BTreeMap<u64, Vec<u64>> = BTreeMap::new();
    for task in &tasks {
        let spot = match task.gpus {
            0 if args.spread_cpu_pods => least_allocated(task, &nodes),
            _ => placer.place(task, &nodes)?,
        };
        if let Some(Spot { node, gpus }) = spot {
            nodes[node].book(task, &gpus);
            placer.booked(node, &nodes[node]);
            allocated += task.demand();
            placed += 1;
        }
        arrived += task.demand();
        let percent = (arrived * 100 + capacity / 2) / capacity;
        steps.entry(percent).or_default().push(allocated);
        progress(percent.min(load));
    }
    Ok(Outcome {
        offered: tasks.len(),
        placed,
        curve: (0..=load)
            .map(|load| 100.0 * allocated_at(load, &steps) / capacity as f64)
            .collect(),
    })
}

/// The mean over the steps whose load rounds to `load`, or else the last step before it.
fn allocated_at(load: u64, steps: &BTreeMap<u64, Vec<u64>>) -> f64 {
    match steps.range(..=load).next_back() {
        Some((at, steps)) if *at == load => steps.iter().sum::<u64>() as f64 / steps.len() as f64,
        earlier => earlier
            .and_then(|(_, steps)| steps.last())
            .map_or(0.0, |last| *last as f64),
    }
}

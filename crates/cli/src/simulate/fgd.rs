//! Fragmentation gradient descent, as Weng et al. published it, to compare with.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use super::baseline::tightest;
use super::replay::{Placer, Spot};
use super::trace::{Machine, Task};

/// The commonest shapes that cover this percentage of the pods stand for the workload.
const COVERAGE: usize = 95;

/// How many shapes' scores are kept for each node.
const MAX_KEPT: usize = 512;

pub struct Fgd {
    /// The commonest shapes, with weights that add up to 1.
    typical: Vec<(Task, f64)>,
    ids: HashMap<Task, usize>,
    /// Cached scores, by node and then by the task's ID. A node's are dropped when it changes.
    scores: Vec<Vec<Option<Scored>>>,
}

/// Whole points from 0 to 100, and the GPUs that earn them.
type Scored = (f64, Vec<usize>);

impl Fgd {
    pub fn new(pods: &[Task]) -> Self {
        let mut counts = BTreeMap::<Task, usize>::new();
        for mut shape in pods.iter().cloned() {
            shape.host.memory_mib = 0;
            *counts.entry(shape).or_default() += 1;
        }
        let mut shapes: Vec<_> = counts.into_iter().collect();
        shapes.sort_by_key(|(_, count)| Reverse(*count));
        let mut covered = 0;
        shapes.retain(|(_, count)| {
            let is_needed = covered * 100 < pods.len() * COVERAGE;
            covered += if is_needed { *count } else { 0 };
            is_needed
        });
        let weighted =
            (shapes.into_iter()).map(|(shape, count)| (shape, count as f64 / covered as f64));
        Self {
            typical: weighted.collect(),
            ids: HashMap::new(),
            scores: Vec::new(),
        }
    }
}

impl Placer for Fgd {
    fn place(&mut self, task: &Task, nodes: &[Machine]) -> anyhow::Result<Option<Spot>> {
        if self.ids.len() == MAX_KEPT {
            self.ids.clear();
            self.scores.clear();
        }
        let next = self.ids.len();
        let id = *self.ids.entry(task.clone()).or_insert(next);
        self.scores.resize(nodes.len(), Vec::new());

        let nodes = nodes.iter().zip(&mut self.scores).enumerate();
        let scored = nodes
            .filter(|(_, (node, _))| node.fits(task))
            .map(|(at, (node, scores))| {
                scores.resize(scores.len().max(id + 1), None);
                (
                    at,
                    &*scores[id].get_or_insert_with(|| score(&self.typical, task, node)),
                )
            });
        let best = scored.min_by(|(_, a), (_, b)| b.0.total_cmp(&a.0));
        Ok(best.map(|(node, (_, gpus))| Spot {
            node,
            gpus: gpus.clone(),
        }))
    }

    fn booked(&mut self, at: usize, _: &Machine) {
        if let Some(scores) = self.scores.get_mut(at) {
            scores.clear();
        }
    }
}

fn score(typical: &[(Task, f64)], task: &Task, node: &Machine) -> Scored {
    let choices: Vec<Vec<usize>> = match task.gpus {
        1 => node.with_room(task).map(|at| vec![at]).collect(),
        _ => vec![tightest(task, node)],
    };
    let before = fragmentation(typical, node);
    let scored = choices.into_iter().map(|gpus| {
        let mut after = node.clone();
        after.book(task, &gpus);
        let gain = (before - fragmentation(typical, &after)) / 1000.0;
        ((100.0 / (1.0 + (-gain).exp())).floor(), gpus)
    });
    (scored.min_by(|a, b| b.0.total_cmp(&a.0))).expect("the task fits the node")
}

/// The spare capacity that a typical pod could not use.
fn fragmentation(typical: &[(Task, f64)], node: &Machine) -> f64 {
    let unusable = |shape: &Task| match shape.gpus > 0 && node.fits(shape) {
        true => node.gpus.iter().filter(|free| **free < shape.share).sum(),
        false => node.spare(),
    };
    let weighted = typical
        .iter()
        .map(|(shape, weight)| weight * f64::from(unusable(shape)));
    weighted.sum()
}

//! Simple policies to compare with.

use super::replay::{Placer, Spot};
use super::trace::{GPU, Machine, Task};

pub struct FirstFit;

impl Placer for FirstFit {
    fn place(&mut self, task: &Task, nodes: &[Machine]) -> anyhow::Result<Option<Spot>> {
        Ok(nodes
            .iter()
            .position(|node| node.fits(task))
            .map(|node| Spot {
                node,
                gpus: nodes[node]
                    .with_room(task)
                    .take(task.gpus as usize)
                    .collect(),
            }))
    }
}

/// Best fit as Weng et al. published it: the node with the least left over, scored in whole points,
/// with 128 cores weighing as much as 8 GPUs.
pub struct BestFit;

impl Placer for BestFit {
    fn place(&mut self, task: &Task, nodes: &[Machine]) -> anyhow::Result<Option<Spot>> {
        const CPU_MILLI: u64 = 128_000;
        const GPU_MILLI: u64 = 8 * GPU as u64;
        Ok(lowest(task, nodes, |node| {
            let cpu = u64::from(node.free.cpu_milli - task.host.cpu_milli);
            let gpu = u64::from(node.spare()) - task.demand();
            (50 * (cpu * GPU_MILLI + gpu * CPU_MILLI)).div_ceil(CPU_MILLI * GPU_MILLI)
        }))
    }
}

/// kube-scheduler's default score: the mean percentage of CPU and memory that would be free.
pub fn least_allocated(task: &Task, nodes: &[Machine]) -> Option<Spot> {
    let percent = |free: u32, total: u32| u64::from(free) * 100 / u64::from(total.max(1));
    lowest(task, nodes, |Machine { free, total, .. }| {
        let cpu = percent(free.cpu_milli - task.host.cpu_milli, total.cpu_milli);
        let memory = percent(free.memory_mib - task.host.memory_mib, total.memory_mib);
        100 - (cpu + memory) / 2
    })
}

/// The task's GPUs on `node`, taking those with the least room.
pub fn tightest(task: &Task, node: &Machine) -> Vec<usize> {
    let mut gpus: Vec<_> = node.with_room(task).collect();
    gpus.sort_by_key(|at| node.gpus[*at]);
    gpus.truncate(task.gpus as usize);
    gpus
}

fn lowest(task: &Task, nodes: &[Machine], cost: impl Fn(&Machine) -> u64) -> Option<Spot> {
    let fitting = nodes.iter().enumerate().filter(|(_, node)| node.fits(task));
    let (node, machine) = fitting.min_by_key(|(_, node)| cost(node))?;
    let gpus = tightest(task, machine);
    Some(Spot { node, gpus })
}

//! The pods of one replay, in the order in which they arrive.

use anyhow::ensure;
use fastrand::Rng;

use super::trace::Task;

const MAX_PODS: usize = 2_000_000;

/// Shuffles `pods`, and then drops some or adds random copies until they ask for about `target`.
pub fn arrivals<'a>(pods: &'a [Task], target: u64, rng: &mut Rng) -> anyhow::Result<Vec<&'a Task>> {
    let mut arrivals: Vec<_> = pods.iter().collect();
    rng.shuffle(&mut arrivals);
    let mut demand: u64 = pods.iter().map(Task::demand).sum();
    if demand > target {
        while demand > target {
            demand -= arrivals.pop().map_or(0, Task::demand);
        }
        return Ok(arrivals);
    }
    loop {
        let pod = &pods[rng.usize(..pods.len())];
        // The published method tests the share of one GPU here, not the pod's total.
        if demand + u64::from(pod.share) > target {
            return Ok(arrivals);
        }
        ensure!(
            arrivals.len() < MAX_PODS,
            "it would take more than {MAX_PODS} pods to reach --load"
        );
        demand += pod.demand();
        arrivals.push(pod);
    }
}

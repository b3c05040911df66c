//! How much of a node's spare GPU capacity the mix could not use, because the node lacks CPU, memory
//! or enough idle GPUs.

use super::mix::{Mix, Sample};
use crate::Resources;
use crate::gpu_set::GpuSet;
use crate::gpu_state::{GpuKind, WHOLE};

/// Idle GPUs that are too few for a multi-GPU pod still serve other pods, so they count for a tenth.
const SPLIT_DISCOUNT: i64 = 10;

/// The table of a resource's amount per GPU has this many steps up to the mix's mean.
const STEPS_TO_MEAN: i64 = 64;
/// The table's length, which reaches four times the mean.
const STEPS: usize = 256;
/// The table is interpolated at this many points between two steps, so that a small pod still
/// changes the result.
const BETWEEN: i64 = 256;

/// Amounts are capped at 268,000 cores or 256 TiB, which keeps the products here within 64 bits.
const MAX_AMOUNT: i64 = 1 << 28;

#[derive(Debug, Default)]
pub(super) struct Stranding {
    cpu: Shortage,
    memory: Shortage,
    /// By the number of idle GPUs, the cost of those that are left over once multi-GPU pods have
    /// taken all they can.
    split: Vec<i64>,
}

impl Stranding {
    /// Each pod is weighted by the capacity that it would take on GPUs of the `typical` kind.
    pub fn new(mix: &Mix, typical: GpuKind) -> Self {
        let size = |pod: &Sample| pod.shapes.iter().map(|shape| shape.size(typical)).sum();
        let pods: Vec<(&Sample, i64)> = mix.pods.iter().map(|pod| (pod, size(pod))).collect();
        let total = pods.iter().map(|(_, size)| size).sum::<i64>().max(1);

        let mut by_count = [0; GpuSet::CAPACITY + 1];
        for (pod, size) in &pods {
            let whole = pod.shapes.iter().filter(|shape| shape.share.is_none());
            if let Some(sum) = by_count.get_mut(whole.map(|shape| shape.count).sum::<usize>()) {
                *sum += size;
            }
        }
        let by_count = (0..).zip(by_count).skip(2).filter(|(_, size)| *size > 0);
        let split = (0..=GpuSet::CAPACITY as i64).map(|idle| {
            let left_over = by_count
                .clone()
                .map(|(count, size)| idle % count * ratio(size, total));
            left_over.sum::<i64>() / SPLIT_DISCOUNT
        });
        let shortage = |of: fn(Resources) -> i64| {
            Shortage::new(
                pods.iter().map(|(pod, size)| (of(pod.resources), *size)),
                total,
            )
        };
        Self {
            cpu: shortage(cpu_millis),
            memory: shortage(memory_mib),
            split: split.collect(),
        }
    }

    /// The capacity stranded on a node that has `spare` capacity, including `idle` whole GPUs.
    #[inline]
    pub fn on(&self, spare: i64, idle: usize, free: Resources) -> i64 {
        self.cpu.strands(spare, cpu_millis(free))
            + self.memory.strands(spare, memory_mib(free))
            + self.split.get(idle).unwrap_or(&0)
    }
}

/// For one resource: the part of a node's spare capacity that a pod could not fill with copies of
/// itself, averaged over the mix.
#[derive(Debug, Default)]
struct Shortage {
    /// The mean amount of the resource that the mix takes for each whole GPU.
    mean: i64,
    /// The stranded part, by the amount that the node has for each spare GPU.
    part: Vec<i64>,
}

impl Shortage {
    /// Each of `pods` is an amount of the resource and the GPU capacity taken with it. `total` is
    /// the sum of those capacities.
    fn new(pods: impl Iterator<Item = (i64, i64)> + Clone, total: i64) -> Self {
        let mean = ratio(pods.clone().map(|(amount, _)| amount).sum(), total).min(MAX_AMOUNT);
        if mean == 0 {
            return Self::default();
        }
        let mut by_step = [0; STEPS + 1];
        for (amount, size) in pods {
            let step = amount * WHOLE / size * STEPS_TO_MEAN / mean;
            by_step[usize::try_from(step).map_or(STEPS, |step| step.min(STEPS))] += size;
        }
        // A pod at step `q` leaves `1 - r/q` unused on a node at step `r`.
        let (mut above, mut slope) = (0, 0);
        let mut part = vec![0; STEPS + 1];
        for step in (1..=STEPS).rev() {
            above += by_step[step];
            slope += by_step[step] / step as i64;
            part[step - 1] = ratio(above - slope * (step as i64 - 1), total);
        }
        Self { mean, part }
    }

    #[inline]
    fn strands(&self, spare: i64, amount: i64) -> i64 {
        if spare == 0 || self.mean == 0 {
            return 0;
        }
        let point = amount * (WHOLE * STEPS_TO_MEAN * BETWEEN) / (spare * self.mean);
        let step = usize::try_from(point / BETWEEN).unwrap_or(STEPS);
        match self.part.get(step..) {
            Some([from, to, ..]) => {
                (from + (to - from) * (point % BETWEEN) / BETWEEN) * spare / WHOLE
            }
            _ => 0,
        }
    }
}

fn cpu_millis(resources: Resources) -> i64 {
    i64::try_from(resources.cpu_millis).map_or(MAX_AMOUNT, |millis| millis.min(MAX_AMOUNT))
}

fn memory_mib(resources: Resources) -> i64 {
    (resources.memory_bytes >> 20).cast_signed().min(MAX_AMOUNT)
}

/// `part / total`, in units of [`WHOLE`].
pub(super) fn ratio(part: i64, total: i64) -> i64 {
    let ratio = i128::from(part) * i128::from(WHOLE) / i128::from(total.max(1));
    i64::try_from(ratio).unwrap_or(i64::MAX)
}

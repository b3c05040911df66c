//! How much of a fragment, which is the room left on a shared GPU, will never be used.

use super::mix::Mix;
use crate::filter::ModeKey;
use crate::gpu_state::{Amount, GpuKind, GpuState, WHOLE};

/// Memory is divided into this many steps, in which percents, thirds and eighths are all exact.
const MEMORY_STEPS: usize = 600;
const COMPUTE_STEPS: usize = 100;

/// A fragment is offered this many requests, on average, before the cluster counts as full. So a
/// fragment that only rarer requests fit is mostly waste. Packing hardly changes between 10 and 100.
const PATIENCE: i64 = 32;

/// The waste to expect on one kind of GPU, in one mode.
#[derive(Debug)]
pub(super) struct Fragments {
    kind: GpuKind,
    /// For each amount of free memory, the capacity that the mix would go on to fill.
    by_memory: Vec<i64>,
    /// The same for compute, unless the mix books none.
    by_compute: Option<Vec<i64>>,
}

impl Fragments {
    pub fn new(mix: &Mix, mode_key: ModeKey, kind: GpuKind) -> Self {
        let mut memory = Filling::new(MEMORY_STEPS);
        let mut compute = Filling::new(COMPUTE_STEPS);
        for (shape, &count) in &mix.shapes {
            let books = kind.books(shape.share);
            if shape.mode_key == mode_key && books.memory <= kind.bookable {
                let size = kind.greatest_part(books);
                memory.add(memory_step(kind, books).max(1), count, size);
                compute.add(books.compute as usize, count, size);
            }
        }
        let requests = mix.shapes.values().sum();
        Self {
            kind,
            by_memory: memory.solve(requests),
            by_compute: compute.is_used().then(|| compute.solve(requests)),
        }
    }

    /// How much more of the GPU would go to waste once `books` had been taken from it.
    #[inline]
    pub fn waste(&self, state: &GpuState, books: Amount) -> i64 {
        let before = if state.is_idle() {
            WHOLE
        } else {
            self.worth(state.free)
        };
        before - self.worth(state.free.less(books)) - self.kind.greatest_part(books)
    }

    /// What the mix would go on to fill of `free`.
    #[inline]
    fn worth(&self, free: Amount) -> i64 {
        let by_memory = self.by_memory[memory_step(self.kind, free)];
        match &self.by_compute {
            _ if free.compute == 0 => 0,
            Some(by_compute) => by_memory.min(by_compute[free.compute as usize]),
            None => by_memory,
        }
    }
}

/// Rounds to the nearest step, so that sizes which were rounded down to MiB still add up.
fn memory_step(kind: GpuKind, room: Amount) -> usize {
    let steps = (kind.part(room.memory) * MEMORY_STEPS as i64 + WHOLE / 2) / WHOLE;
    usize::try_from(steps).map_or(0, |steps| steps.min(MEMORY_STEPS))
}

/// The shares that could join, by the steps that they take of one resource.
struct Filling(Vec<Shares>);

#[derive(Clone, Copy, Default)]
struct Shares {
    count: i64,
    /// The capacity that they take together.
    size: i64,
}

impl Filling {
    fn new(steps: usize) -> Self {
        Self(vec![Shares::default(); steps + 1])
    }

    fn add(&mut self, steps: usize, count: i64, size: i64) {
        self.0[steps].count += count;
        self.0[steps].size += count * size;
    }

    fn is_used(&self) -> bool {
        self.0[1..].iter().any(|shares| shares.count > 0)
    }

    /// The capacity that each size of fragment can expect to have filled. A fragment takes the first
    /// share that fits and becomes a smaller fragment, until it has been offered [`PATIENCE`]
    /// requests.
    fn solve(&self, requests: i64) -> Vec<i64> {
        let sizes = self.0.iter().enumerate().skip(1);
        let sizes: Vec<_> = sizes.filter(|(_, shares)| shares.count > 0).collect();
        let mut filled = vec![0; self.0.len()];
        for free in 1..filled.len() {
            // Shares that take none of this resource leave the fragment as it is.
            let (mut count, mut sum) = (0, self.0[0].size);
            for (steps, shares) in sizes.iter().take_while(|(steps, _)| *steps <= free) {
                count += shares.count;
                sum += shares.size + shares.count * filled[free - steps];
            }
            filled[free] = (sum * PATIENCE / (count * PATIENCE + requests).max(1)).min(WHOLE);
        }
        filled
    }
}

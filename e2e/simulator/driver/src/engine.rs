//! How one GPU's time is divided: equally between the processes that have work, as time-slicing
//! does with slices too short to see.

use std::mem;
use std::time::Duration;

/// How much slower kernels run while they page. nvshare's author measured four to eight times.
const THRASHING: u32 = 8;
/// This is an H100's. NVML's is between a sixth of a second and one, by model.
pub const SAMPLE_PERIOD: Duration = Duration::from_millis(200);

/// One process's work, which runs in the order that it was launched.
#[derive(Default)]
pub struct Queue {
    pub backlog: Duration,
    pub done: Duration,
    /// Its kernels are taken to touch all of it.
    pub managed_bytes: u64,
    /// The percentage of the last sample period that it ran for.
    pub utilization: u32,
    done_at_sample: Duration,
}

impl Queue {
    /// Ends a sample period.
    pub fn sample(&mut self) {
        let work = self.done - mem::replace(&mut self.done_at_sample, self.done);
        let percentage = work.as_micros() * 100 / SAMPLE_PERIOD.as_micros();
        self.utilization = percentage.try_into().unwrap_or(100);
    }
}

/// Runs the queues for `time`, with `room` bytes for managed memory. Returns how long they paged.
pub fn run(mut queues: Vec<&mut Queue>, room: u64, mut time: Duration) -> Duration {
    let mut thrashed = Duration::ZERO;
    loop {
        queues.retain(|queue| !queue.backlog.is_zero());
        let is_paging = queues.iter().map(|queue| queue.managed_bytes).sum::<u64>() > room;
        let busy = u32::try_from(queues.len()).expect("a GPU has few processes");
        let slowdown = busy * if is_paging { THRASHING } else { 1 };
        let shortest = queues.iter().map(|queue| queue.backlog).min();
        let work = shortest.map_or(Duration::ZERO, |shortest| shortest.min(time / slowdown));
        if work.is_zero() {
            return thrashed;
        }
        for queue in &mut queues {
            queue.backlog -= work;
            queue.done += work;
        }
        time -= work * slowdown;
        if is_paging {
            thrashed += work * slowdown;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds of work that queues of 1 s and 9 s get done in 4 s, and the seconds of paging.
    fn outcome(managed_bytes: u64) -> [f64; 3] {
        let [mut short, mut long] = [1, 9].map(|seconds| Queue {
            backlog: Duration::from_secs(seconds),
            managed_bytes,
            ..Queue::default()
        });
        let thrashed = run(vec![&mut short, &mut long], 100, Duration::from_secs(4));
        [short.done, long.done, thrashed].map(|time| time.as_secs_f64())
    }

    #[test]
    fn busy_processes_get_equal_time() {
        assert_eq!(outcome(50), [1.0, 3.0, 0.0]);
    }

    #[test]
    fn working_sets_that_do_not_fit_together_thrash() {
        assert_eq!(outcome(51), [0.25, 0.25, 4.0]);
    }
}

use std::time::{Duration, Instant};

/// Spaces out a job that ticks would otherwise do too often.
#[derive(Default)]
pub struct Interval(Option<Instant>);

impl Interval {
    /// Starts the next interval if the last has lasted `length`. Returns whether it did.
    pub fn restart(&mut self, length: Duration, now: Instant) -> bool {
        let has_ended = self.0.is_none_or(|start| start + length <= now);
        self.0 = if has_ended { Some(now) } else { self.0 };
        has_ended
    }
}

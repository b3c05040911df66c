//! One GPU's record of its work, as coarse as the real driver's.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use nvidia_sim_protocol::{MOST_SAMPLES, Period, Samples};

use crate::engine::SAMPLE_PERIOD;

#[derive(Clone, Default)]
pub struct Meter {
    /// Each period's percentage, and the process that is credited with it. The newest come first.
    periods: VecDeque<(u32, Option<u32>)>,
    /// The percentage points that each busy process has used and has not been credited with.
    owed: BTreeMap<u32, i64>,
    /// For how long the GPU has worked in this period, also for processes that have exited since.
    pub worked: Duration,
    pub instances: BTreeMap<u32, Duration>,
}

impl Meter {
    /// Ends a period in which these PIDs used these percentages. All of it goes to one of them, so a
    /// light process beside a heavy one goes unseen for long.
    pub fn sample(&mut self, busy: &BTreeMap<u32, u32>) {
        self.owed.retain(|pid, _| busy.contains_key(pid));
        for (pid, percent) in busy {
            *self.owed.entry(*pid).or_default() += i64::from(*percent);
        }
        let worked = std::mem::take(&mut self.worked) * 100;
        let worked = u32::try_from(worked.as_micros() / SAMPLE_PERIOD.as_micros()).unwrap_or(100);
        let percent = busy.values().sum::<u32>().max(worked).min(100);
        let credited = self.owed.iter_mut().max_by_key(|(_, owed)| **owed);
        let pid = credited.map(|(pid, owed)| {
            *owed -= i64::from(percent);
            *pid
        });
        self.periods.push_front((percent, pid));
        self.periods.truncate(MOST_SAMPLES as usize);
    }

    /// The last period ended `ago`.
    pub fn read(&self, ago: Duration) -> Samples {
        let period = |(&(percent, pid), before)| Period {
            age: ago + SAMPLE_PERIOD * before,
            percent,
            pid,
        };
        Samples {
            periods: self.periods.iter().zip(0_u32..).map(period).collect(),
            instances: self.instances.clone(),
        }
    }
}

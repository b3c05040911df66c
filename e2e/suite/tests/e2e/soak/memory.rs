//! The memory of the controller and of each plugin, round by round.

use std::collections::BTreeMap;
use std::time::Duration;

use aliquot_e2e::{Local, Node, controller};

/// What an allocator's spare pages may come to. A leak passes it in a long enough run.
const SLACK_KIB: u64 = 3 << 10;

/// Four for each median.
const FEWEST_SAMPLES: usize = 16;

/// A run this long must tell whether memory is flat. It takes about twice the samples for that.
const LONG_RUN: Duration = Duration::from_secs(600);

/// By the pod's name and its count of restarts.
#[derive(Default)]
pub struct Memory(BTreeMap<(String, i32), Vec<u64>>);

impl Memory {
    pub fn sample(&mut self, local: &Local, nodes: &[Node]) {
        for pod in nodes.iter().map(Node::plugin).chain([controller::leader()]) {
            let samples = self.0.entry((pod.name().into(), pod.restarts()));
            samples.or_default().push(local.memory_kib(&pod));
        }
        assert_eq!(
            self.0.len(),
            nodes.len() + 1,
            "one has restarted: {:?}",
            self.0
        );
    }

    /// Compares the last quarter of the samples with the second, since the first is a warm-up. A
    /// short `run` can only fail to show growth, and says so.
    pub fn assert_flat(&self, run: Duration) {
        let count = self.0.values().map(Vec::len).min().unwrap_or(0);
        if count < FEWEST_SAMPLES {
            let caveat = format!("{count} samples are too few to show that memory is flat");
            assert!(run < LONG_RUN, "{caveat}");
            println!("{caveat}");
        }
        for ((pod, _), samples) in &self.0 {
            let median = |quarter: usize| {
                let from = samples.len() * quarter / 4;
                let mut part = samples[from..][..(samples.len() / 4).max(1)].to_vec();
                part.sort_unstable();
                part[part.len() / 2]
            };
            let (early, late) = (median(1), median(3));
            println!("{pod}: {early} KiB of anonymous memory, then {late}, in {count} samples");
            assert!(late <= early + SLACK_KIB, "{pod} grows: {samples:?}");
        }
    }
}

#[test]
fn a_long_run_passes_only_with_enough_samples_that_do_not_grow() {
    let passes = |samples: Vec<u64>| {
        let memory = Memory([(("pod".into(), 0), samples)].into());
        std::panic::catch_unwind(|| memory.assert_flat(LONG_RUN)).is_ok()
    };
    assert!(passes(vec![9000; FEWEST_SAMPLES]));
    assert!(!passes(vec![9000; FEWEST_SAMPLES - 1]));
    assert!(!passes((0..20).map(|round| round * 400).collect()));
}

//! What the control plane has spent so far.

use std::collections::BTreeMap;
use std::time::Duration;
use std::{fs, thread};

use aliquot_e2e::kubectl;

use crate::times::promptly;

/// `/proc` counts CPU time in hundredths of a second.
const TICK_MILLIS: f64 = 10.0;

/// As `/proc` has it, cut to 15 characters.
pub const CONTROLLER: &str = "aliquot-control";

/// Every process that does work for a pod, with a title for it.
pub const PROCESSES: [(&str, &str); 5] = [
    ("kube-apiserver", "API server"),
    ("etcd", "etcd"),
    ("kube-scheduler", "Scheduler"),
    ("kube-controller", "Claims"),
    (CONTROLLER, "Aliquot"),
];

pub fn cpu_millis_of_each() -> [f64; 5] {
    PROCESSES.map(|(name, _)| cpu_millis(name))
}

/// Waits for every component to have taken in what has happened so far.
pub fn wait_until_quiet() {
    promptly("the control plane to be quiet", || {
        let spent = || cpu_millis_of_each().iter().sum::<f64>();
        let before = spent();
        thread::sleep(Duration::from_secs(1));
        spent() - before < 100.0
    });
}

/// The CPU time of the process with that name, or 0 if there is none.
pub fn cpu_millis(name: &str) -> f64 {
    let processes = fs::read_dir("/proc").expect("/proc is mounted").flatten();
    let mut stats = processes.filter_map(|dir| fs::read_to_string(dir.path().join("stat")).ok());
    let stat = stats.find(|stat| stat.contains(&format!("({name})")));
    let user_and_system = stat.iter().flat_map(|s| s.split(' ').skip(13).take(2));
    let ticks = user_and_system.map(|ticks| ticks.parse::<f64>().expect("a number"));
    ticks.fold(0.0, |sum, ticks| sum + ticks * TICK_MILLIS)
}

/// The writes that the API server has been sent, by verb and resource, leases apart.
#[derive(Debug)]
pub struct Writes(pub BTreeMap<String, f64>);

impl Writes {
    pub fn so_far() -> Self {
        let mut writes = BTreeMap::new();
        for line in kubectl(&["get", "--raw", "/metrics"]).lines() {
            if let Some((what, count)) = parse(line) {
                *writes.entry(what).or_default() += count;
            }
        }
        Self(writes)
    }

    pub fn since(mut self, earlier: &Self) -> Self {
        self.0.retain(|what, count| {
            *count -= earlier.0.get(what).unwrap_or(&0.0);
            *count > 0.0
        });
        self
    }

    pub fn total(&self) -> f64 {
        self.0.values().fold(0.0, |sum, count| sum + count)
    }
}

fn parse(metric: &str) -> Option<(String, f64)> {
    let (labels, count) = (metric.strip_prefix("apiserver_request_total{")?).split_once("} ")?;
    let label = |name: &str| {
        let mut labels = labels.split(',').filter_map(|label| label.split_once('='));
        Some(labels.find(|(key, _)| *key == name)?.1.trim_matches('"'))
    };
    let (verb, resource, part) = (label("verb")?, label("resource")?, label("subresource")?);
    let counts = !matches!(verb, "GET" | "LIST" | "WATCH") && resource != "leases";
    let what = format!("{verb} {resource}/{part}");
    counts.then_some((what.trim_end_matches('/').into(), count.parse().ok()?))
}

//! The nodes on which one pod has been tried in vain.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// How long a node is left alone after its first refusal. Each further one doubles that.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct Refusals {
    /// Each node's latest pause, and its end.
    nodes: BTreeMap<String, (Duration, Instant)>,
    last_cause: String,
}

impl Refusals {
    pub fn add(&mut self, node: &str, cause: String, now: Instant) {
        let pause = match self.nodes.get(node) {
            // The pod's other claims are leaving the node, for the same refusal.
            Some((_, until)) if *until > now => return,
            Some((pause, _)) => (*pause * 2).min(LONGEST_PAUSE),
            None => FIRST_PAUSE,
        };
        self.nodes.insert(node.into(), (pause, now + pause));
        self.last_cause = cause;
    }

    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    /// When a node that has refused may be tried again.
    pub fn until(&self, node: &str) -> Option<Instant> {
        self.nodes.get(node).map(|(_, until)| *until)
    }

    pub fn last_cause(&self) -> &str {
        &self.last_cause
    }
}

//! The nodes on which one pod has been tried in vain.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// How long a node is left alone after its first refusal. Each further one doubles that.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct Refusals {
    nodes: BTreeMap<String, Pause>,
    everywhere: Option<Pause>,
    last_cause: String,
}

#[derive(Clone, Copy, Debug)]
struct Pause {
    length: Duration,
    until: Instant,
}

impl Pause {
    fn after(last: Option<Self>, now: Instant) -> Self {
        let length = match last {
            // The pod's other claims are leaving the node, for the same refusal.
            Some(last) if last.until > now => return last,
            Some(last) => (last.length * 2).min(LONGEST_PAUSE),
            None => FIRST_PAUSE,
        };
        Self {
            length,
            until: now + length,
        }
    }
}

impl Refusals {
    pub fn add(&mut self, node: &str, cause: String, now: Instant) {
        self.nodes.insert(
            node.into(),
            Pause::after(self.nodes.get(node).copied(), now),
        );
        self.last_cause = cause;
    }

    /// The scheduler has no other node for the pod either, so moving on would only hold other GPUs.
    pub fn add_everywhere(&mut self, now: Instant) {
        self.everywhere = Some(Pause::after(self.everywhere, now));
    }

    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty() && self.everywhere.is_none()
    }

    pub fn has_refused(&self, node: &str) -> bool {
        self.nodes.contains_key(node)
    }

    /// When the pod may be tried on `node` again, if that is still to come.
    pub fn paused_until(&self, node: &str, now: Instant) -> Option<Instant> {
        let pauses = self.nodes.get(node).into_iter().chain(&self.everywhere);
        pauses
            .map(|pause| pause.until)
            .max()
            .filter(|until| *until > now)
    }

    pub fn last_cause(&self) -> &str {
        &self.last_cause
    }
}

//! Keeps one namespace's costly pods from taking the others' time.
//!
//! The allocator bounds the work for one pod, but a tenant can have thousands. A namespace that has
//! had more than its part gets its further pods tried one after another, as time pays for them.

use std::collections::{BTreeSet, HashMap};

use super::Turn;
use crate::objects::Key;

/// What trying one pod may take without counting. An ordinary pod among 5,000 nodes takes less.
const FREE_STEPS: usize = 100_000;

/// About 15 ms of work in each tick of 250.
const STEPS_PER_TICK: usize = 2_000_000;

/// How far ahead a namespace may get, so that a few costly pods wait for nothing.
const CREDIT: usize = 8 * STEPS_PER_TICK;

#[derive(Default)]
pub struct Pace {
    /// Only the namespaces that owe something, or have pods in line.
    tabs: HashMap<String, Tab>,
    /// The pod whose turn it is.
    called: Option<Key>,
}

#[derive(Default)]
struct Tab {
    owed: usize,
    line: BTreeSet<(Turn, Key)>,
}

impl Pace {
    /// Whether the pod may be tried now. If not, [`call`](Self::call) will name it.
    pub fn admits(&mut self, pod: &Key, turn: Turn) -> bool {
        let is_admitted = !self.delays(pod, turn);
        self.called.take_if(|called| called == pod);
        is_admitted
    }

    /// The opposite, without using up the pod's turn.
    pub fn delays(&mut self, pod: &Key, turn: Turn) -> bool {
        let Some(tab) = self.tabs.get_mut(&pod.namespace) else {
            return false;
        };
        let is_called = self.called.as_ref() == Some(pod);
        let is_delayed = !is_called && (tab.owed > CREDIT || !tab.line.is_empty());
        if is_delayed {
            tab.line.insert((turn, pod.clone()));
        }
        is_delayed
    }

    pub fn charge(&mut self, pod: &Key, steps: usize) {
        if steps > FREE_STEPS {
            self.tabs.entry(pod.namespace.clone()).or_default().owed += steps - FREE_STEPS;
        }
    }

    /// The next pod in a line whose namespace can afford it. The pod may be gone by now.
    pub fn call(&mut self) -> Option<Key> {
        let mut solvent = self.tabs.values_mut().filter(|tab| tab.owed <= CREDIT);
        self.called = solvent.find_map(|tab| Some(tab.line.pop_first()?.1));
        self.called.clone()
    }

    pub fn tick(&mut self) {
        self.tabs.retain(|_, tab| {
            tab.owed = tab.owed.saturating_sub(STEPS_PER_TICK);
            tab.owed > 0 || !tab.line.is_empty()
        });
    }
}

//! Keeps one namespace's costly pods from taking the others' time.
//!
//! The allocator bounds the work for one pod, but a tenant can have thousands. A namespace that has
//! used more than its part has its further pods tried one after another, at a fixed rate.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use crate::cache::{CachedPod, QueueOrder};
use crate::model::Key;

/// What trying one pod may take without counting. An ordinary pod among 5,000 nodes takes less.
const FREE_STEPS: usize = 100_000;

/// About 15 ms of work in each tick of 250.
const STEPS_PER_TICK: usize = 2_000_000;

/// How far ahead a namespace may get, so that a few costly pods wait for nothing.
const CREDIT: usize = 8 * STEPS_PER_TICK;

#[derive(Default)]
pub struct Throttle {
    /// This has only the namespaces that owe something, or have pods in line.
    namespaces: HashMap<Arc<str>, Debt>,
    /// The pod whose turn it is.
    called: Option<Key>,
}

#[derive(Default)]
struct Debt {
    owed: usize,
    line: BTreeSet<(QueueOrder, Key)>,
}

impl Throttle {
    /// Whether the pod may be tried now. If not, [`call`](Self::call) will name it.
    pub fn admits(&mut self, pod: &CachedPod) -> bool {
        let is_admitted = !self.delays(pod);
        self.called.take_if(|called| *called == pod.key);
        is_admitted
    }

    /// Puts the pod in line if it may not be tried now. Unlike `admits`, this does not use up its turn.
    pub fn delays(&mut self, pod: &CachedPod) -> bool {
        let Some(debt) = self.namespaces.get_mut(&pod.key.namespace) else {
            return false;
        };
        let is_called = self.called.as_ref() == Some(&pod.key);
        let is_delayed = !is_called && (debt.owed > CREDIT || !debt.line.is_empty());
        if is_delayed {
            debt.line.insert((pod.order(), pod.key.clone()));
        }
        is_delayed
    }

    pub fn charge(&mut self, pod: &Key, steps: usize) {
        if steps > FREE_STEPS {
            let debt = self.namespaces.entry(pod.namespace.clone()).or_default();
            debt.owed += steps - FREE_STEPS;
        }
    }

    /// The next pod in a line whose namespace can afford it. The pod may be gone by now.
    pub fn call(&mut self) -> Option<Key> {
        let debts = self.namespaces.values_mut();
        let mut affording = debts.filter(|debt| debt.owed <= CREDIT);
        self.called = affording.find_map(|debt| Some(debt.line.pop_first()?.1));
        self.called.clone()
    }

    pub fn tick(&mut self) {
        self.namespaces.retain(|_, debt| {
            debt.owed = debt.owed.saturating_sub(STEPS_PER_TICK);
            debt.owed > 0 || !debt.line.is_empty()
        });
    }
}

//! Bounds the work of each query, so that none holds up the others. Work is counted in steps, not
//! timed.

use aliquot_selector::{EvalError, Selector};

use crate::Node;

/// The steps that selectors may take in one query. That is enough for a simple test of 40,000 GPUs'
/// UUIDs.
const SELECTOR_STEPS: usize = 3_000_000;

/// One step of a selector takes about as long as this many steps of a search.
const SELECTOR_WEIGHT: usize = 4;

/// The work that some queries have done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Effort {
    /// Each step takes a few nanoseconds.
    pub steps: usize,
    /// Selectors ran out of steps before they had seen every node. Repeating the query gets further.
    pub unfinished: bool,
}

/// Runs selectors, and counts their steps against one query's limit.
#[derive(Debug)]
pub(crate) struct Meter {
    left: usize,
    pub effort: Effort,
}

impl Default for Meter {
    fn default() -> Self {
        Self::with(SELECTOR_STEPS)
    }
}

impl Meter {
    pub fn with(selector_steps: usize) -> Self {
        Self {
            left: selector_steps,
            effort: Effort::default(),
        }
    }

    /// Resets the limit for the next query.
    pub fn refill(&mut self) {
        self.left = SELECTOR_STEPS;
    }

    pub fn is_spent(&self) -> bool {
        self.left == 0
    }

    /// Whether the GPU at `at` matches all `selectors`. As in Kubernetes, the first that does not
    /// match decides. `None` if the steps run out first.
    pub fn matches(
        &mut self,
        selectors: &[Selector],
        node: &Node,
        at: usize,
    ) -> Option<Result<bool, EvalError>> {
        let Some(driver) = &node.driver else {
            return Some(Ok(selectors.is_empty()));
        };
        for selector in selectors {
            if self.is_spent() {
                self.effort.unfinished = true;
                return None;
            }
            let (answer, steps) = selector.matches_with_cost(driver, &node.gpus[at]);
            self.left = self.left.saturating_sub(steps);
            self.effort.steps += steps * SELECTOR_WEIGHT;
            if answer != Ok(true) {
                return Some(answer);
            }
        }
        Some(Ok(true))
    }
}

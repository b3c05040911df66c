//! Compiled selectors by their text, so that claims from one template share their cached answers.

use std::collections::HashMap;
use std::mem;

use crate::{InvalidSelector, Selector};

/// How much text a generation holds: about 700 ordinary selectors, or 25 of the longest.
const GENERATION_BYTES: usize = 256 * 1024;

/// How many bytes an entry is counted as, in addition to its text.
const ENTRY_BYTES: usize = 256;

/// A bounded cache. A selector that has not been used for a whole generation is dropped.
#[derive(Debug, Default)]
pub struct Selectors {
    recent: HashMap<String, Result<Selector, InvalidSelector>>,
    recent_bytes: usize,
    older: HashMap<String, Result<Selector, InvalidSelector>>,
    compiled_bytes: usize,
}

impl Selectors {
    /// As [`Selector::compile`]. Refusals are remembered too.
    pub fn get(&mut self, expression: &str) -> Result<Selector, InvalidSelector> {
        if let Some(known) = self.recent.get(expression) {
            return known.clone();
        }
        let known = self.older.remove(expression);
        let compiled = known.unwrap_or_else(|| {
            self.compiled_bytes += expression.len();
            Selector::compile(expression)
        });
        if self.recent_bytes >= GENERATION_BYTES {
            self.older = mem::take(&mut self.recent);
            self.recent_bytes = 0;
        }
        self.recent_bytes += ENTRY_BYTES + expression.len();
        self.recent.insert(expression.into(), compiled.clone());
        compiled
    }

    /// How much text has had to be compiled since the last call.
    pub fn take_compiled_bytes(&mut self) -> usize {
        mem::take(&mut self.compiled_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_selector_in_use_outlasts_a_stream_of_others() {
        let mut cache = Selectors::default();
        let first = cache.get("true").unwrap();
        for n in 0..200 {
            cache.get(&format!("{n} == 0 //{:10000}", "")).unwrap();
            let again = cache.get("true").unwrap();
            assert!(std::ptr::eq(first.expression(), again.expression()));
        }
        assert!(cache.recent.len() + cache.older.len() < 60);
    }
}

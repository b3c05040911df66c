//! Keeps one copy of each value that many nodes have, so that a pass over the nodes finds it in the
//! CPU's cache.

use std::hash::Hash;
use std::sync::Arc;

use foldhash::HashSet;

/// A set of shared values. One that is no longer used is dropped when the next new value is added.
#[derive(Debug)]
pub struct Interned<T>(HashSet<Arc<T>>);

impl<T> Default for Interned<T> {
    fn default() -> Self {
        Self(HashSet::default())
    }
}

impl<T: Eq + Hash> Interned<T> {
    /// The copy that is kept, which is `value` if there was none.
    pub fn share(&mut self, value: &Arc<T>) -> Arc<T> {
        self.0.get(value).cloned().unwrap_or_else(|| {
            self.0.retain(|kept| Arc::strong_count(kept) > 1);
            self.0.insert(value.clone());
            value.clone()
        })
    }
}

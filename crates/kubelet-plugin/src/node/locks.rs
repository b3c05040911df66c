//! One lock for each claim or GPU, so that work on one never holds up the whole node.

use std::collections::BTreeSet;

use tokio::sync::watch;

pub struct Locks<K>(watch::Sender<BTreeSet<K>>);

pub struct Guard<'a, K: Ord> {
    locks: &'a Locks<K>,
    keys: BTreeSet<K>,
}

impl<K: Ord + Clone> Locks<K> {
    pub fn new() -> Self {
        Self(watch::Sender::default())
    }

    /// Takes all of `keys` at once, and none until then, so that two callers cannot deadlock.
    pub async fn lock<'k>(&self, keys: impl IntoIterator<Item = &'k K>) -> Guard<'_, K>
    where
        K: 'k,
    {
        let keys: BTreeSet<K> = keys.into_iter().cloned().collect();
        let take = |held: &mut BTreeSet<K>| {
            let free = held.is_disjoint(&keys);
            if free {
                held.extend(keys.iter().cloned());
            }
            free
        };
        let mut changes = self.0.subscribe();
        while !self.0.send_if_modified(take) {
            changes.changed().await.expect("the sender is borrowed");
        }
        Guard { locks: self, keys }
    }

    pub fn is_locked(&self, key: &K) -> bool {
        self.0.borrow().contains(key)
    }
}

impl<K: Ord> Drop for Guard<'_, K> {
    fn drop(&mut self) {
        self.locks
            .0
            .send_modify(|held| held.retain(|key| !self.keys.contains(key)));
    }
}

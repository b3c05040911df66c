//! Takes in the watches' changes, and marks what each makes stale.

use std::mem::discriminant;
use std::time::Instant;

use super::{PodEntry, State, claim_keys};
use crate::objects::{Claim, Class, Key, Ledger, Node, Pod};
use crate::state::report::Reports;
use crate::watch::{Change, Delta};

impl State {
    pub fn observe(&mut self, change: Change, now: Instant) {
        let kind = discriminant(&change);
        let cluster_scoped = |name: &String| Key::new("", name);
        let listed = match change {
            Change::Pod(delta) => {
                match &delta {
                    Delta::Gone(key, Some(last)) => self.note_binding(key, last, now),
                    // A pod may have been bound, and gone, while the watch was down.
                    Delta::Listed(_) => self.never_bound.clear(),
                    _ => {}
                }
                self.apply(delta, now, Self::put_pod, |state| {
                    state.pods.keys().cloned().collect()
                })
            }
            Change::Claim(delta) => self.apply(delta, now, Self::put_claim, |state| {
                state.claims.keys().cloned().collect()
            }),
            Change::Class(delta) => self.apply(delta, now, Self::put_class, |state| {
                state.classes.keys().map(cluster_scoped).collect()
            }),
            Change::Node(delta) => self.apply(delta, now, Self::put_node, |state| {
                state.nodes.keys().map(cluster_scoped).collect()
            }),
            Change::Ledger(delta) => self.apply(delta, now, Self::put_ledger, |state| {
                state.nodes.keys().map(cluster_scoped).collect()
            }),
        };
        if listed {
            self.listed.insert(kind);
        }
    }

    /// Returns whether `delta` ends a list.
    fn apply<T>(
        &mut self,
        delta: Delta<T>,
        now: Instant,
        put: fn(&mut Self, Key, Option<T>, Instant),
        known: impl FnOnce(&Self) -> Vec<Key>,
    ) -> bool {
        match delta {
            Delta::Put(key, object) => put(self, key, Some(*object), now),
            Delta::Gone(key, _) => put(self, key, None, now),
            Delta::Listed(keys) => {
                for gone in known(self).into_iter().filter(|key| !keys.contains(key)) {
                    put(self, gone, None, now);
                }
                return true;
            }
        }
        false
    }

    fn put_pod(&mut self, key: Key, pod: Option<Pod>, now: Instant) {
        let pod = pod.filter(|pod| !pod.claims.is_empty());
        let old = self.pods.remove(&key);
        for claim in old.iter().flat_map(|old| claim_keys(&key, &old.pod)) {
            if self
                .consumers
                .get_mut(&claim)
                .is_some_and(|pods| pods.remove(&key) && pods.is_empty())
            {
                self.consumers.remove(&claim);
            }
        }
        let old = old.filter(|old| pod.as_ref().is_some_and(|pod| pod.uid == old.pod.uid));
        if old.is_none() {
            self.waiting.remove(&key);
            self.unbound.remove(&key);
        }
        let Some(pod) = pod else { return };

        self.note_binding(&key, &pod, now);
        for claim in claim_keys(&key, &pod) {
            self.consumers.entry(claim).or_default().insert(key.clone());
        }
        let entry = match old {
            Some(old) => {
                // What the scheduler and we say of a pod changes nothing that it needs.
                let Pod {
                    unschedulable,
                    verdict,
                    ..
                } = pod.clone();
                if pod
                    != (Pod {
                        unschedulable,
                        verdict,
                        ..old.pod
                    })
                {
                    self.stale_pods.insert(key.clone());
                }
                PodEntry {
                    pod,
                    refusals: old.refusals,
                    reports: old.reports,
                }
            }
            None => {
                self.stale_pods.insert(key.clone());
                let reports = Reports::new(pod.verdict.clone());
                PodEntry {
                    pod,
                    refusals: Default::default(),
                    reports,
                }
            }
        };
        self.pods.insert(key, entry);
    }

    fn note_binding(&mut self, key: &Key, pod: &Pod, now: Instant) {
        if pod.node.is_none() {
            return;
        }
        for claim in claim_keys(key, pod) {
            self.never_bound.remove(&claim);
        }
        if let Some(since) = self.unbound.remove(key) {
            let latest = self
                .last_binding
                .map_or(since, |(_, latest)| latest.max(since));
            self.last_binding = Some((now, latest));
        }
    }

    pub(super) fn put_claim(&mut self, key: Key, claim: Option<Claim>, now: Instant) {
        if let Some((old, new)) = self.claims.get(&key).zip(claim.as_ref())
            && old.uid == new.uid
            && old.version >= new.version
        {
            return;
        }
        let old = self.claims.remove(&key);
        let before = old.as_ref().and_then(Claim::allocation);
        let after = claim.as_ref().and_then(Claim::allocation);
        let consumers = self.consumers.get(&key).into_iter().flatten();
        self.stale_pods.extend(consumers.clone().cloned());

        if let Some((old, lost)) = old.as_ref().zip(before).filter(|_| before != after) {
            self.nodes
                .entry(lost.node.clone())
                .or_default()
                .claims
                .remove(&key);
            self.stale_nodes.insert(lost.node.clone());
            // A claim loses its allocation under a waiting pod only if the node did not suit it.
            for consumer in consumers {
                let entry = self.pods.get_mut(consumer);
                if let Some(entry) = entry.filter(|entry| old.reserved_for.contains(&entry.pod.uid))
                {
                    entry.refusals.add(
                        &lost.node,
                        "the scheduler did not accept the node".into(),
                        now,
                    );
                }
            }
        }
        if let Some(gained) = after.filter(|_| before != after) {
            self.nodes
                .entry(gained.node.clone())
                .or_default()
                .claims
                .insert(key.clone());
            self.stale_nodes.insert(gained.node.clone());
        }
        if let Some(claim) = claim {
            // Only a second pod's binding can go unseen, since the first is known to be watched.
            if claim.reserved_for.len() > 1 {
                self.never_bound.remove(&key);
            }
            self.claims.insert(key, claim);
        }
    }

    fn put_class(&mut self, key: Key, class: Option<Class>, _: Instant) {
        if self.classes.get(&key.name) != class.as_ref() {
            self.stale_pods.extend(self.pods.keys().cloned());
        }
        match class {
            Some(class) => self.classes.insert(key.name, class),
            None => self.classes.remove(&key.name),
        };
    }

    fn put_node(&mut self, key: Key, node: Option<Node>, _: Instant) {
        let entry = self.nodes.entry(key.name.clone()).or_default();
        if entry.node != node {
            self.room_opened |= node.as_ref().is_some_and(Node::is_served);
            entry.node = node;
            self.stale_nodes.insert(key.name);
        }
    }

    fn put_ledger(&mut self, key: Key, ledger: Option<Ledger>, _: Instant) {
        self.room_opened |= self
            .nodes
            .entry(key.name.clone())
            .or_default()
            .book
            .store(ledger);
        self.stale_nodes.insert(key.name);
    }
}

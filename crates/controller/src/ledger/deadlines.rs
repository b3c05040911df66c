//! Which pods keep each grant in place, and how long one that has lost its pods is waited for.
//!
//! A releasing grant has its deadline in the ledger, so every leader waits for the same time. All
//! times here are in seconds since the epoch.

use std::mem::take;

use aliquot_api::Grant;

use super::Ledgers;
use crate::cache::{Cache, CachedPod};
use crate::model::{Key, Pod, release_deadline};

impl Ledgers {
    /// Looks at a change to a pod, before the cache takes it in.
    pub fn observe_pod(&mut self, key: &Key, new: Option<&Pod>, cache: &Cache) {
        if let Some(new) = new {
            self.observe_binding(new);
            let node = new.node.as_ref().filter(|_| new.info.is_terminating());
            self.with_deadlines.extend(node.cloned());
        }
        if let Some(old) = cache.pod(key).filter(|old| !old.finished)
            && new.is_none_or(|new| new.uid != old.uid || new.finished)
            && let Some(node) = &old.node
            && let Some(ledger) = self.nodes.get_mut(node)
        {
            let deadline = release_deadline(Some(&old.info), cache.time_of_day);
            for (_, claim) in cache.claims_of(old) {
                ledger.set_deadline(&claim.uid, Some(deadline));
            }
            self.with_deadlines.insert(node.clone());
        }
    }

    /// Once a pod has been bound, only its node can say that its grants are no longer in use.
    pub fn observe_binding(&mut self, pod: &Pod) {
        for claim in pod.claim_keys().filter(|_| pod.node.is_some()) {
            self.never_bound.remove(claim);
        }
    }

    /// Any pod may have been bound, and have gone, while the watch was down.
    pub fn observe_pod_list(&mut self) {
        self.never_bound.clear();
    }

    /// The pods that keep `grant` in place. `None` if it stays whatever they do.
    pub fn pods_keeping<'a>(
        &self,
        grant: &Grant,
        node: &str,
        cache: &'a Cache,
    ) -> Option<Vec<&'a CachedPod>> {
        let key = Key::from(&grant.claim);
        let claim = cache.claim(&key).filter(|claim| {
            claim.uid == grant.claim.uid && claim.allocation().is_some_and(|it| it.node == node)
        });
        let is_running =
            |pod: &&CachedPod| !pod.is_inactive || (pod.node.is_some() && !pod.finished);
        match claim {
            _ if grant.releasing => Some(Vec::new()),
            _ if self.claims.allocating(&key).is_some() => None,
            None => Some(Vec::new()),
            // Kubernetes deallocates a claim only as its last pod goes.
            Some(claim) if claim.reserved_for.is_empty() || self.claims.is_writing(&key) => None,
            Some(_) => Some(cache.consumers(&key).filter(is_running).collect()),
        }
    }

    pub fn has_deadlines(&self, node: &str) -> bool {
        self.with_deadlines.contains(node)
    }

    /// Whether a grant that has lost its pods should have been released by now.
    pub fn is_overdue(&self, grant: &Grant, node: &str, cache: &Cache) -> bool {
        (self.of(node).deadline(grant)).is_some_and(|at| at <= cache.time_of_day)
    }

    /// Whether a grant on `node` has lost its last pod, and is not overdue.
    pub fn awaits_release(&self, node: &str, cache: &Cache) -> bool {
        self.has_deadlines(node)
            && (self.of(node).grants())
                .any(|it| self.is_abandoned(it, node, cache) && !self.is_overdue(it, node, cache))
    }

    fn is_abandoned(&self, grant: &Grant, node: &str, cache: &Cache) -> bool {
        (self.pods_keeping(grant, node, cache)).is_some_and(|pods| pods.is_empty())
    }

    /// Gives each abandoned grant a deadline. Returns the nodes on which one of those, or a
    /// terminating pod's, has passed `since` then.
    pub fn pass_deadlines(&mut self, since: i64, cache: &Cache) -> Vec<String> {
        let now = cache.time_of_day;
        let (mut passed, default) = (Vec::new(), release_deadline(None, now));
        for node in take(&mut self.with_deadlines) {
            let ledger = self.of(&node);
            let of_grants = Vec::from_iter(ledger.grants().map(|grant| {
                let deadline = ledger.deadline(grant).unwrap_or(default);
                let is_abandoned = self.is_abandoned(grant, &node, cache);
                (grant.claim.uid.clone(), is_abandoned.then_some(deadline))
            }));
            let pods = cache.pods_by_node.on(&node);
            let mut all =
                Vec::from_iter(pods.filter_map(|(_, pod)| pod.info.deadlines()).flatten());
            for (claim, deadline) in of_grants {
                self.of_mut(&node).set_deadline(&claim, deadline);
                all.extend(deadline);
            }
            if all.iter().any(|at| since < *at && *at <= now) {
                passed.push(node.clone());
            }
            if all.iter().any(|at| now < *at) {
                self.with_deadlines.insert(node);
            }
        }
        passed
    }
}

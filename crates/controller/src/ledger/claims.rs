//! The writes to claims. Each claim has at most one under way.

use std::collections::{BTreeSet, HashMap};

use aliquot_api::GrantId;

use crate::cache::Cache;
use crate::model::{Allocate, Claim, Key, Write};
use crate::work::Work;

#[derive(Default)]
pub struct ClaimWrites {
    /// An allocation is kept here from when it is assumed until it is in the claim.
    in_flight: HashMap<Key, Option<Box<Allocate>>>,
    /// The nodes that have a grant to release once a claim's write has ended.
    blocked_nodes: HashMap<Key, BTreeSet<String>>,
}

impl ClaimWrites {
    pub fn is_writing(&self, claim: &Key) -> bool {
        self.in_flight.contains_key(claim)
    }

    pub fn allocating(&self, claim: &Key) -> Option<&Allocate> {
        self.in_flight.get(claim)?.as_deref()
    }

    pub(super) fn assume(&mut self, allocate: Allocate) {
        (self.in_flight).insert(allocate.claim.clone(), Some(Box::new(allocate)));
    }

    /// Takes a claim's allocation back, unless a pod on its node may be using it. Returns whether
    /// it did.
    pub fn deallocate(&mut self, key: &Key, cache: &Cache, work: &mut Work) -> bool {
        let Some((claim, allocation)) = cache.claim(key).zip(cache.allocation(key)) else {
            return false;
        };
        let is_away = |uid: &String| {
            (cache.consumers(key))
                .any(|pod| pod.uid == *uid && pod.node.as_ref() != Some(&allocation.node))
        };
        claim.reserved_for.iter().all(is_away) && self.revoke(key, claim, work)
    }

    /// Takes a claim's allocation back whoever has reserved it, unless it is being written.
    pub fn revoke(&mut self, key: &Key, claim: &Claim, work: &mut Work) -> bool {
        self.start(key, Write::Deallocate(key.clone(), claim.version), work)
    }

    /// Makes sure that `grant` can no longer reach the claim, and then has `node` reconciled.
    pub(super) fn void(
        &mut self,
        key: &Key,
        claim: &Claim,
        grant: GrantId,
        node: &str,
        work: &mut Work,
    ) {
        let nodes = self.blocked_nodes.entry(key.clone()).or_default();
        nodes.insert(node.into());
        self.start(key, Write::Void(key.clone(), claim.version, grant), work);
    }

    fn start(&mut self, claim: &Key, write: Write, work: &mut Work) -> bool {
        let is_idle = !self.is_writing(claim);
        if is_idle {
            self.in_flight.insert(claim.clone(), None);
            work.writes.push(write);
        }
        is_idle
    }

    /// Ends the claim's write, however it went. Returns the allocation, if it was one.
    pub fn end(&mut self, claim: &Key, cache: &Cache, work: &mut Work) -> Option<Allocate> {
        work.requeue(cache.consumers(claim).map(|pod| &pod.key));
        let blocked = self.blocked_nodes.remove(claim);
        work.ledgers.extend(blocked.into_iter().flatten());
        let allocate = self.in_flight.remove(claim).flatten();
        let assumed = allocate.as_ref().map(|it| &it.allocation);
        if let Some(allocation) = assumed.or(cache.allocation(claim)) {
            work.reconcile(&allocation.node);
        }
        allocate.map(|allocate| *allocate)
    }
}

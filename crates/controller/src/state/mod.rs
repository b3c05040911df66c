//! Everything that the controller knows and decides. It does no I/O and reads no clock.
//!
//! Changes ([`observe`]) and the outcomes of writes mark pods and nodes as stale. A decision then
//! brings each stale node's ledger in line with the claims ([`settle`]), and each stale pod its
//! GPUs ([`serve`]) or the reason that it has none ([`report`]).

mod book;
mod observe;
mod refusals;
mod report;
mod serve;
mod settle;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::mem::{Discriminant, take};
use std::time::Instant;

use aliquot_api::GrantId;

use self::book::Book;
use self::refusals::Refusals;
use self::report::Reports;
use crate::objects::{Claim, Class, Key, Node, Pod};
use crate::watch::Change;
use crate::writes::{Allocate, Edit, Failure, Outcome, PodRef, Write};

/// How many kinds of object are watched.
const KINDS: usize = 5;

#[derive(Default)]
pub struct State {
    /// Nothing is decided until every kind has been listed once.
    listed: HashSet<Discriminant<Change>>,
    classes: HashMap<String, Class>,
    nodes: BTreeMap<String, NodeEntry>,
    claims: HashMap<Key, Claim>,
    /// Only those that have claims.
    pods: HashMap<Key, PodEntry>,
    /// The pods that name each claim.
    consumers: HashMap<Key, BTreeSet<Key>>,

    /// Claims with a write on its way. An allocation is kept here until it is in the claim.
    busy: HashMap<Key, Option<Box<Allocate>>>,
    /// Claims that were granted by this leader, and whose pod has not been seen on the node.
    never_bound: HashMap<Key, GrantId>,
    /// Pods that did not fit, to be tried again when room opens up.
    waiting: HashSet<Key>,
    /// Pods to be tried again at a certain time.
    timers: BTreeSet<(Instant, Key)>,
    /// Since when each pod has held all its claims without being bound.
    unbound: HashMap<Key, Instant>,
    /// When the scheduler last bound one of those, and since when the latest of them had waited.
    last_binding: Option<(Instant, Instant)>,

    room_opened: bool,
    stale_nodes: BTreeSet<String>,
    stale_pods: HashSet<Key>,
    writes: Vec<Write>,
}

#[derive(Default)]
struct NodeEntry {
    node: Option<Node>,
    book: Book,
    /// The claims that are allocated here.
    claims: BTreeSet<Key>,
}

struct PodEntry {
    pod: Pod,
    refusals: Refusals,
    reports: Reports,
}

impl State {
    /// The writes that bring the cluster closer to what it should be.
    pub fn decide(&mut self, now: Instant) -> Vec<Write> {
        if self.listed.len() < KINDS {
            return Vec::new();
        }
        // Ledgers first, so that a grant that one has lost is back before its GPU is offered.
        for node in self.stale_nodes.clone() {
            self.settle(&node);
        }

        if take(&mut self.room_opened) {
            self.stale_pods.extend(self.waiting.drain());
        }
        let stale = take(&mut self.stale_pods).into_iter().filter_map(|key| {
            let pod = &self.pods.get(&key)?.pod;
            Some((Reverse(pod.priority), pod.created, key))
        });
        for (.., pod) in stale.collect::<BTreeSet<_>>() {
            self.serve(&pod, now);
        }

        for node in take(&mut self.stale_nodes) {
            let entry = self.nodes.get_mut(&node);
            self.writes
                .extend(entry.and_then(|entry| entry.book.flush(&node)));
        }
        take(&mut self.writes)
    }

    /// Acts on what is due.
    pub fn tick(&mut self, now: Instant) {
        while self.timers.first().is_some_and(|(due, _)| *due <= now) {
            self.stale_pods
                .extend(self.timers.pop_first().map(|(_, pod)| pod));
        }
        self.give_up_on_unbound(now);
    }

    pub fn complete(&mut self, outcome: Outcome, now: Instant) {
        match outcome {
            Outcome::Ledger(node, result) => {
                let book = &mut self.nodes.entry(node.clone()).or_default().book;
                let (stored, (edits, room_opened)) = match result {
                    Ok(ledger) => (Ok(()), book.written(*ledger)),
                    Err(failure) => (Err(failure), (book.failed(), true)),
                };
                self.room_opened |= room_opened;
                self.stale_nodes.insert(node);
                for edit in edits {
                    if let Edit::Add(id, grant) = edit {
                        let claim = Key::new(&grant.claim.namespace, &grant.claim.name);
                        self.grant_stored(&claim, &id, stored.as_ref().err(), now);
                    }
                }
            }
            Outcome::Claim(key, result) => {
                self.claim_written(&key, result.as_ref().err(), now);
                // The watch may have shown since that the claim is gone.
                if let Ok(claim) = result
                    && self
                        .claims
                        .get(&key)
                        .is_some_and(|known| known.uid == claim.uid)
                {
                    self.put_claim(key, Some(*claim), now);
                }
            }
            Outcome::Report(pod, result) => self.reported(&pod, result),
        }
    }

    /// The second half of an allocation: the claim is written once its grant is in the ledger.
    fn grant_stored(&mut self, claim: &Key, id: &GrantId, failure: Option<&Failure>, now: Instant) {
        let allocate = self.busy.get(claim).and_then(Option::as_ref);
        // A grant that was put back into a ledger is in its claim already.
        let Some(allocate) = allocate.filter(|allocate| allocate.allocation.id == *id) else {
            return;
        };
        match failure {
            None => self.writes.push(Write::Allocate(allocate.clone())),
            Some(_) => self.claim_written(claim, failure, now),
        }
    }

    fn claim_written(&mut self, claim: &Key, failure: Option<&Failure>, now: Instant) {
        self.stale_pods
            .extend(self.consumers.get(claim).into_iter().flatten().cloned());
        let Some(allocate) = self.busy.remove(claim).flatten() else {
            let node = self
                .claims
                .get(claim)
                .and_then(Claim::allocation)
                .map(|a| a.node.clone());
            return self.stale_nodes.extend(node);
        };
        let Allocate {
            allocation, pod, ..
        } = *allocate;
        if let (Some(Failure::Error(error)), Some(entry)) = (failure, self.pod_mut(&pod)) {
            entry.refusals.add(
                &allocation.node,
                format!("the allocation could not be written: {error}"),
                now,
            );
        }
        self.stale_nodes.insert(allocation.node);
    }

    fn pod_mut(&mut self, pod: &PodRef) -> Option<&mut PodEntry> {
        self.pods
            .get_mut(&pod.key)
            .filter(|entry| entry.pod.uid == pod.uid)
    }

    /// The pods that name a claim.
    fn consumers(&self, claim: &Key) -> impl Iterator<Item = &Pod> {
        let keys = self.consumers.get(claim).into_iter().flatten();
        keys.filter_map(|key| Some(&self.pods.get(key)?.pod))
    }

    /// Takes a claim's allocation back, unless a pod that is bound may be using it.
    fn deallocate(&mut self, key: &Key) {
        let Some(claim) = self
            .claims
            .get(key)
            .filter(|claim| claim.allocation().is_some())
        else {
            return;
        };
        let is_unbound = |uid: &String| {
            self.consumers(key)
                .any(|pod| pod.uid == *uid && pod.node.is_none())
        };
        if claim.reserved_for.iter().all(is_unbound) && !self.busy.contains_key(key) {
            self.writes.push(Write::Deallocate {
                claim: key.clone(),
                version: claim.version,
            });
            self.busy.insert(key.clone(), None);
        }
    }
}

/// The claims of `pod`, whose key is `key`, that exist by now.
fn claim_keys(key: &Key, pod: &Pod) -> Vec<Key> {
    let names = pod.claims.iter().filter_map(|claim| claim.name.as_deref());
    names.map(|name| Key::new(&key.namespace, name)).collect()
}

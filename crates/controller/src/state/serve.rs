//! Gives one pod its turn: takes it out of the queue, reads its claims, and charges for the work.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::Instant;

use aliquot_allocator::NodeId;

use super::queue::Hold;
use super::unbound::Wait;
use super::{PodEntry, State, claim_keys};
use crate::objects::{Claim, Key, Pod};
use crate::wants::Named;

/// What compiling a selector takes, in the allocator's steps.
const STEPS_PER_CEL_BYTE: usize = 300;

impl State {
    pub(super) fn serve(&mut self, key: &Key, now: Instant) {
        // A pod keeps the GPUs that it holds while it waits for its namespace's turn.
        let has_hold = (self.queue.waiting.get(key)).is_some_and(|waiting| waiting.hold.is_some());
        if has_hold && self.pace.delays(key, self.pods[key].turn()) {
            return;
        }
        if self.awaits_its_node(key) {
            return;
        }
        let was_promised = self.preemption.has_promised(key);
        let held = self.leave_queue(key);
        let site = held.as_ref().and_then(|held| self.fleet.id(&held.node));
        let closed = site.filter(|id| was_promised && !self.fleet.opened.contains(id));
        // What other questions have taken, such as the catalog's, is no pod's to pay for.
        self.fleet.cluster.take_effort();
        self.serve_afresh(key, now);
        self.charge(key, now);
        let holds = self
            .queue
            .waiting
            .get(key)
            .and_then(|waiting| waiting.hold.as_ref());
        let is_promised = self.preemption.has_promised(key);
        if let Some(held) = held.filter(|held| holds != Some(held) || was_promised != is_promised) {
            self.pass_on(&held);
        } else if let Some(id) = closed {
            // Renewing the promise has freed the pod's CPU, but only to take it again.
            self.fleet.opened.remove(&id);
        }
        if !is_promised && self.told_to_wait.contains_key(key) {
            self.withdraw_nomination(key);
        }
    }

    /// Serves the pods that have waited for their namespace's turn.
    pub(super) fn serve_paced(&mut self, now: Instant) {
        while let Some(pod) = self.pace.call() {
            if self.pods.contains_key(&pod) {
                self.serve(&pod, now);
            }
        }
    }

    fn charge(&mut self, key: &Key, now: Instant) {
        let effort = self.fleet.cluster.take_effort();
        let compiling = self.offer.selectors.take_compiled_bytes() * STEPS_PER_CEL_BYTE;
        self.pace.charge(key, effort.steps + compiling);
        if let Some(waiting) = self
            .queue
            .waiting
            .get_mut(key)
            .filter(|_| effort.unfinished)
        {
            waiting.until = Some(now);
        }
    }

    pub(super) fn dequeue(&mut self, key: &Key) {
        if let Some(held) = self.leave_queue(key) {
            self.pass_on(&held);
        }
    }

    /// The waiting pods whose GPUs, CPU and memory would fit one of `nodes`.
    pub(super) fn hopeful(&mut self, nodes: &[NodeId]) -> HashSet<Key> {
        if nodes.is_empty() {
            return HashSet::new();
        }
        let (cluster, pace) = (&mut self.fleet.cluster, &mut self.pace);
        cluster.take_effort();
        let hopeful = self.queue.waiting.iter().filter(|(pod, waiting)| {
            if !pace.admits(pod, self.pods[*pod].turn()) {
                return false;
            }
            let fits = cluster.place_among(&waiting.needs.ask, nodes, |_| true);
            let effort = cluster.take_effort();
            pace.charge(pod, effort.steps);
            fits.is_some() || effort.unfinished
        });
        hopeful.map(|(pod, _)| pod.clone()).collect()
    }

    pub(super) fn might_fit(&mut self, key: &Key, nodes: &[NodeId]) -> bool {
        let Some((key, waiting)) = self.queue.waiting.remove_entry(key) else {
            return false;
        };
        let fits = self
            .search(&key, &waiting.needs)
            .is_some_and(|mut search| search.might_fit(nodes));
        self.queue.waiting.insert(key, waiting);
        fits
    }

    /// Gives other waiting pods their turn at a hold's GPUs, before any of lower priority sees them.
    fn pass_on(&mut self, hold: &Hold) {
        self.fleet.open(&hold.node);
        let next = self
            .queue
            .waiting
            .iter()
            .filter(|(_, waiting)| waiting.next_to_hold);
        let next: BTreeSet<_> = next.map(|(key, _)| (self.pods[key].turn(), key)).collect();
        let next = next.into_iter().take(hold.gpus.len());
        self.stale_pods.extend(next.map(|(_, key)| key.clone()));
    }

    fn leave_queue(&mut self, key: &Key) -> Option<Hold> {
        if self.told_to_wait.remove(key).is_some() {
            self.census = None;
        }
        self.deferred.remove(key);
        self.withdraw_promise(key);
        let hold = self.queue.waiting.remove(key)?.hold?;
        self.fleet.let_go(&hold.node, key);
        Some(hold)
    }

    fn serve_afresh(&mut self, key: &Key, now: Instant) {
        let waited = self.unbound.remove(key);
        let is_busy = |claim: &Key| self.busy.contains_key(claim);
        if claim_keys(key, &self.pods[key].pod).iter().any(is_busy) || self.review_binding(key) {
            return;
        }
        let PodEntry { pod, arrived, .. } = &*self.pods[key];
        let mut claims = named_claims(key, pod, &self.claims)
            .filter(|_| !pod.dormant)
            .unwrap_or_default();
        claims.retain(|named| self.offer.covers(named.claim));
        if !claims.is_empty() && self.schedulers.has_given_up_on(key) {
            self.set_home(key, None);
            return self.wait_for_scheduler(key);
        }
        let is_pending = |named: &Named<'_>| named.claim.allocation().is_none();
        if claims.iter().any(is_pending) && !self.pace.admits(key, self.pods[key].turn()) {
            return;
        }
        let needs = (!claims.is_empty()).then(|| self.offer.needs(pod, &claims));

        if pod.node.is_none() {
            let is_reserved = claims
                .iter()
                .any(|named| named.claim.reserved_for.contains(&pod.uid));
            let complete = needs
                .iter()
                .flatten()
                .find(|needs| needs.ask.claims.is_empty());
            let home = complete
                .and_then(|needs| needs.node.as_deref())
                .filter(|_| is_reserved);
            if complete.is_some() {
                let wait = waited.unwrap_or(Wait::new(*arrived, now));
                self.unbound.insert(key.clone(), wait);
            }
            self.set_home(key, home.map(|node| (node, pod.resident())));
            self.adopt_nomination(key, home);
        }
        match needs {
            None => {}
            Some(Ok(needs)) if needs.ask.claims.is_empty() => self.report_allocated(key),
            Some(Ok(needs)) => self.place(key, needs, now),
            Some(Err(refusal)) => {
                self.report_waiting(key, "InvalidClaim", refusal.to_string());
                self.take_back_own_claims(key);
            }
        }
    }

    /// A pod holds all its claims or none. One that only it has would tie it to a node for nothing.
    pub(super) fn take_back_own_claims(&mut self, key: &Key) {
        for claim in self.own_claims(key) {
            self.deallocate(&claim);
        }
    }

    /// Those of Aliquot's allocations that no other pod has.
    pub(super) fn own_claims(&self, key: &Key) -> Vec<Key> {
        let pod = &self.pods[key].pod;
        let is_own = |claim: &Claim| {
            claim.allocation().is_some() && *claim.reserved_for == [pod.uid.as_str()]
        };
        let mut own = claim_keys(key, pod);
        own.retain(|claim| self.claims.get(claim).is_some_and(is_own));
        own
    }
}

/// A pod's claims, each once. `None` unless all of them are there for it to use.
pub(super) fn named_claims<'a>(
    key: &Key,
    pod: &'a Pod,
    all: &'a HashMap<Key, Claim>,
) -> Option<Vec<Named<'a>>> {
    let mut claims: Vec<Named<'a>> = Vec::new();
    for entry in &pod.claims {
        let key = Key::new(&key.namespace, entry.name.as_deref()?);
        let claim = all
            .get(&key)
            .filter(|claim| !claim.deleting || claim.reserved_for.contains(&pod.uid))?;
        match claims.iter_mut().find(|named| named.key == key) {
            Some(named) => named.aliases.push(&entry.alias),
            None => claims.push(Named {
                key,
                claim,
                aliases: vec![&entry.alias],
            }),
        }
    }
    Some(claims)
}

//! Takes in the changes to pods and claims.

use std::time::Instant;

use super::closures::Rival;
use super::displace::BoundBy;
use super::report::Reports;
use super::{PodEntry, State, claim_keys};
use crate::objects::{Attempt, Claim, Key, Pod};
use crate::watch::KINDS;
use crate::writes::Write;

impl State {
    pub(super) fn put_pod(&mut self, key: Key, mut pod: Option<Pod>, now: Instant) {
        let foothold = pod.as_mut().and_then(|pod| pod.foothold.take());
        self.put_rival(Rival::Pod(key.clone()), foothold);
        self.missed.observe(&key, pod.as_ref());
        self.note_departure(&key, pod.as_ref());
        self.note_pod_for_outages(&key, pod.as_ref());
        let old = self.pods.remove(&key);
        for claim in old.iter().flat_map(|old| claim_keys(&key, &old.pod)) {
            let consumers = self.consumers.entry(claim.clone()).or_default();
            consumers.retain(|consumer| *consumer != key);
            if consumers.is_empty() {
                self.consumers.remove(&claim);
            }
            // The claim may have been left allocated for this pod's sake alone.
            let unreserved = (self.claims.get(&claim)).filter(|it| it.reserved_for.is_empty());
            let held = unreserved.and_then(Claim::allocation);
            self.stale_nodes.extend(held.map(|held| held.node.clone()));
        }
        self.with_volumes.remove(&key);
        let tracked = pod.as_ref().filter(|pod| !pod.claims.is_empty());
        let old = old.filter(|old| tracked.is_some_and(|pod| pod.uid == old.pod.uid));
        if old.is_none() {
            self.dequeue(&key);
        }

        if let Some(pod) = &mut pod {
            pod.profile = self.around.residents.intern(pod.profile.clone());
            if let Some(old) = &old {
                self.restore_claim_names(&key, &old.pod, pod);
            }
            self.note_binding(&key, pod, now);
        }
        match pod.as_ref().map(|pod| (pod, &pod.node)) {
            Some((pod, Some(node))) if !pod.finished => {
                self.set_home(&key, Some((node, pod.resident())))
            }
            // Where its claims are, if anywhere, is looked at when it is served.
            Some((_, None)) if old.is_some() => {}
            _ => self.set_home(&key, None),
        }
        if old.is_none() {
            self.unbound.remove(&key);
            self.schedulers.forget(&key);
        }
        if let Some(pod) = pod.filter(|pod| !pod.claims.is_empty()) {
            self.track_pod(key, pod, old, now);
        }
    }

    /// In Kubernetes 1.34, the claim controller can erase some of a pod's claims from its status
    /// as it writes the others, over and over (kubernetes/kubernetes#138407). The pod would hold its
    /// GPUs and never be bound. What we write back has another owner, and so stays.
    fn restore_claim_names(&mut self, key: &Key, old: &Pod, new: &mut Pod) {
        let mut erased = Vec::new();
        for claim in new.claims.iter_mut().filter(|claim| claim.name.is_none()) {
            let known = old.claims.iter().find(|known| known.alias == claim.alias);
            if let Some(known) = known.filter(|known| known.name.is_some()) {
                claim.clone_from(known);
                erased.push(known.clone());
            }
        }
        let is_ours = |claim| (self.claims.get(claim)).is_some_and(|c| self.offer.covers(c));
        if !erased.is_empty() && claim_keys(key, new).iter().any(is_ours) {
            (self.writes).push(Write::NameClaims(new.reference(key), erased));
        }
    }

    fn track_pod(&mut self, key: Key, pod: Pod, old: Option<Box<PodEntry>>, now: Instant) {
        for claim in claim_keys(&key, &pod) {
            let consumers = self.consumers.entry(claim);
            // Nearly every claim has one, and a growing vector would start with room for four.
            (consumers.or_insert_with(|| Vec::with_capacity(1))).push(key.clone());
        }
        if pod
            .rules
            .as_ref()
            .is_some_and(|rules| !rules.volumes.is_empty())
        {
            self.with_volumes.insert(key.clone());
        }
        let was_in_doubt = self.schedulers.is_in_doubt(&key);
        (self.schedulers).observe(&key, old.as_ref().map(|old| &old.pod), &pod, now);
        let entry = if let Some(mut entry) = old {
            if entry.pod.attempt != pod.attempt {
                entry.attempted = now;
                if pod.attempt == Attempt::Bound {
                    entry.refusals = Default::default();
                }
            }
            // What the scheduler and we say of a pod changes nothing that it needs.
            entry.pod.attempt = pod.attempt;
            entry.pod.has_started = pod.has_started;
            entry.pod.verdict.clone_from(&pod.verdict);
            entry.has_our_nomination &= entry.pod.nominated.is_none() || pod.nominated.is_some();
            if entry.pod != pod || was_in_doubt != self.schedulers.is_in_doubt(&key) {
                self.stale_pods.insert(key.clone());
            }
            entry.pod = pod;
            entry
        } else {
            self.stale_pods.insert(key.clone());
            self.arrivals += 1;
            Box::new(PodEntry {
                arrival: self.arrivals,
                arrived: now,
                attempted: now,
                bound_by: BoundBy::of(&pod, self.listed.len() == KINDS),
                learned: false,
                has_our_nomination: false,
                refusals: Default::default(),
                prospects: Default::default(),
                reports: Reports::new(pod.verdict.clone()),
                pod,
            })
        };
        self.pods.insert(key, entry);
    }

    pub(super) fn note_binding(&mut self, key: &Key, pod: &Pod, now: Instant) {
        if pod.node.is_some() {
            for claim in claim_keys(key, pod) {
                self.never_bound.remove(&claim);
            }
            self.unbound.bound(key, now);
        }
    }

    pub(super) fn put_claim(&mut self, key: Key, mut claim: Option<Claim>, now: Instant) {
        if let Some((old, new)) = self.claims.get(&key).zip(claim.as_ref())
            && old.uid == new.uid
            && old.version >= new.version
        {
            return;
        }
        let foothold = claim.as_mut().and_then(|claim| claim.foothold.take());
        self.put_rival(Rival::Claim(key.clone()), foothold);
        let old = self.claims.remove(&key);
        let before = old.as_ref().and_then(Claim::allocation);
        let after = claim.as_ref().and_then(Claim::allocation);
        let consumers = self.consumers.get(&key).into_iter().flatten();
        self.stale_pods.extend(consumers.clone().cloned());

        if let Some((old, held)) = old.as_ref().zip(before) {
            if before != after {
                self.fleet.site(&held.node).claims.remove(&key);
            }
            let kept = claim.iter().filter(|_| before == after);
            let kept = Vec::from_iter(kept.flat_map(|claim| &claim.reserved_for));
            if kept.is_empty() {
                self.stale_nodes.insert(held.node.clone());
            }
            // A pod that is not bound loses its reservation only if the node did not suit it, or if
            // its GPU or its node has failed.
            let has_failed = self.fleet.is_ailing(held)
                || self.fleet.is_refused(held)
                || self.outages.contains_key(&held.node);
            for consumer in consumers.filter(|_| !has_failed) {
                if let Some(entry) = self.pods.get_mut(consumer)
                    && !entry.pod.dormant
                    && entry.pod.node.is_none()
                    && old.reserved_for.contains(&entry.pod.uid)
                    && !kept.contains(&&entry.pod.uid)
                    && !self.schedulers.has_given_up_on(consumer)
                {
                    let cause = "the scheduler did not accept the node".into();
                    entry.refusals.add(&held.node, cause, now);
                }
            }
        }
        if let Some(gained) = after.filter(|_| before != after) {
            self.fleet.site(&gained.node).claims.insert(key.clone());
            self.stale_nodes.insert(gained.node.clone());
        }
        let lost = before
            .filter(|_| before != after)
            .map(|lost| lost.id.clone());
        self.claims.extend(claim.map(|claim| {
            let past_grant = lost
                .or(claim.past_grant)
                .or(old.and_then(|old| old.past_grant));
            (
                key,
                Claim {
                    past_grant,
                    ..claim
                },
            )
        }));
    }
}

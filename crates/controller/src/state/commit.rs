//! The writes of an allocation, in their order: the ledger first, and then each claim.

use std::time::Instant;

use aliquot_allocator::Placement;
use aliquot_api::{Grant, GrantId};
use aliquot_dialect::gpu_annotations;
use tracing::info;

use super::preempt::PREEMPTED;
use super::{State, claim_keys};
use crate::objects::{Allocation, Claim, Device, Key, Ledger};
use crate::writes::{Allocate, Edit, Failure, Outcome, Write};

impl State {
    /// Queues all of a pod's grants for one ledger write.
    pub(super) fn allocate(
        &mut self,
        key: &Key,
        ask: aliquot_allocator::Pod,
        placement: Placement,
    ) {
        let node = self.fleet.names[placement.node.index()].clone();
        let mut steers = self.steer(key);
        self.report_unused(key);
        self.stuck.allocated(&self.pods[key]);
        let pod = &self.pods[key].pod;
        let first = placement
            .claims
            .iter()
            .flatten()
            .flat_map(|r| r.gpus.keys())
            .next();
        let described = first.and_then(|uuid| self.fleet.cluster.gpus(placement.node).gpu(uuid));
        let annotations = described.filter(|_| pod.reads_gpu).map(gpu_annotations);
        for (wanted, requests) in ask.claims.into_iter().zip(placement.claims) {
            let gpus = self.fleet.cluster.gpus(placement.node);
            let devices = requests.iter().flat_map(|request| {
                let mut wants = wanted.requests.iter().flatten();
                let want = wants.find(|want| want.name == request.name);
                request
                    .gpus
                    .keys()
                    .filter_map(|uuid| gpus.gpu(uuid))
                    .map(move |gpu| Device {
                        request: request.name.clone(),
                        name: gpu.device_name(),
                        admin: request.admin,
                        tolerations: want
                            .map(|want| want.tolerations.clone())
                            .unwrap_or_default(),
                    })
            });
            let devices = devices.collect();

            let id = GrantId::new(uuid::Uuid::new_v4().to_string());
            let claim = Key::new(&key.namespace, &wanted.claim.name);
            info!(%claim, node, grant = %id, "allocating");
            match pod.node {
                None => self.never_bound.insert(claim.clone(), id.clone()),
                Some(_) => self.never_bound.remove(&claim),
            };
            let lineage = self.accounts.tenants.lineage(&key.namespace);
            let grant = Grant {
                claim: wanted.claim,
                requests,
                ancestors: lineage[1..].iter().map(|name| (*name).into()).collect(),
                releasing: false,
                release_by: None,
            };
            self.fleet
                .site(&node)
                .book
                .queue(Edit::Add(id.clone(), grant.clone()));

            let Claim {
                version,
                generated,
                missing_finalizers,
                ..
            } = &self.claims[&claim];
            let allocate = Allocate {
                claim: claim.clone(),
                version: *version,
                generated: *generated,
                missing_finalizers: missing_finalizers.clone(),
                allocation: Allocation::new(node.clone(), id, &grant),
                devices,
                pod: pod.reference(key),
                nominates: std::mem::take(&mut steers),
                annotations: annotations.clone(),
                wake_kubelet: pod.node.is_some(),
            };
            self.busy.insert(claim, Some(Box::new(allocate)));
        }
        self.fleet.sync_gpus(&node, &self.around);
        self.set_home(key, Some((&node, pod.resident())));
        self.count(&node);
        self.stale_nodes.insert(node);
    }

    /// Takes a claim's allocation back, unless a pod on its node may be using it. Returns whether
    /// it does.
    pub(super) fn deallocate(&mut self, key: &Key) -> bool {
        let Some(claim) = self
            .claims
            .get(key)
            .filter(|claim| claim.allocation().is_some())
        else {
            return false;
        };
        let consumers = self
            .consumers
            .get(key)
            .into_iter()
            .flatten()
            .filter_map(|key| self.pods.get(key));
        let node = claim.allocation().map(|held| &held.node);
        let is_away = |uid: &String| {
            consumers
                .clone()
                .any(|e| e.pod.uid == *uid && e.pod.node.as_ref() != node)
        };
        let is_free = claim.reserved_for.iter().all(is_away) && !self.busy.contains_key(key);
        if is_free {
            self.writes.push(Write::Deallocate {
                claim: key.clone(),
                version: claim.version,
            });
            self.busy.insert(key.clone(), None);
        }
        is_free
    }

    pub fn complete(&mut self, outcome: Outcome, now: Instant) {
        match outcome {
            Outcome::Ledger(node, result) => {
                // A copy made here reuses this thread's heap, where the one that it replaces lies.
                // Without that, fencing every ledger would double their memory.
                let result = result.map(|ledger| self.fleet.deduplicated(Ledger::clone(&ledger)));
                let book = &mut self.fleet.site(&node).book;
                let (failure, (edits, opened)) = match result {
                    Ok(ledger) => (None, book.written(ledger)),
                    Err(failure) => {
                        let edits = book.failed(&failure, now);
                        (Some(failure), (edits, true))
                    }
                };
                if opened {
                    self.fleet.open(&node);
                }
                self.stale_nodes.insert(node.clone());
                for edit in edits {
                    if let (Edit::Close(closure), None) = (&edit, &failure) {
                        self.announce_closure(&node, closure.as_ref());
                    }
                    if let Edit::Add(id, Grant { claim, .. }) = edit {
                        self.grant_written(
                            &Key::new(&claim.namespace, &claim.name),
                            &id,
                            failure.as_ref(),
                            now,
                        );
                    }
                }
            }
            Outcome::Claim(key, result) => {
                if result.is_ok() {
                    self.time_allocation(&key, now);
                }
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
            Outcome::Posted(notice, result) => self.board.written(&notice, result.is_ok()),
            Outcome::Eviction(eviction, result) if eviction.reason == PREEMPTED => {
                self.preempted(eviction, result, now);
            }
            Outcome::Eviction(eviction, result) => self.evicted(eviction, result, now),
            Outcome::Replacement(pod, read) => self.stuck.replacement_read(&pod, read),
            Outcome::NodeUpdate(node) => self.autoscalers.written(&node),
            Outcome::Told => {}
            Outcome::Leads(leads) => self.fence.lease_read(leads),
        }
    }

    /// Notes how long a pod took, if `claim` is the last of its claims to be written.
    fn time_allocation(&mut self, claim: &Key, now: Instant) {
        if let Some(Some(write)) = self.busy.get(claim)
            && let Some(entry) = self.pods.get(&write.pod.key)
            && (claim_keys(&write.pod.key, &entry.pod).iter())
                .all(|other| other == claim || !self.busy.contains_key(other))
        {
            self.allocations.push(now - entry.arrived);
        }
    }

    fn grant_written(
        &mut self,
        claim: &Key,
        id: &GrantId,
        failure: Option<&Failure>,
        now: Instant,
    ) {
        let allocate = self.busy.get(claim).and_then(Option::as_ref);
        // A grant that was put back into a ledger is in its claim already.
        let Some(allocate) = allocate.filter(|allocate| allocate.allocation.id == *id) else {
            return;
        };
        if failure.is_none() {
            return self.writes.push(Write::Allocate(allocate.clone()));
        }
        self.never_bound.remove(claim);
        self.claim_written(claim, failure, now);
    }

    fn claim_written(&mut self, claim: &Key, failure: Option<&Failure>, now: Instant) {
        self.stale_pods
            .extend(self.consumers.get(claim).into_iter().flatten().cloned());
        self.stale_nodes
            .extend(self.unsure.remove(claim).into_iter().flatten());
        let Some(allocate) = self.busy.remove(claim).flatten() else {
            let held = self.claims.get(claim).and_then(Claim::allocation);
            return self.stale_nodes.extend(held.map(|held| held.node.clone()));
        };
        let Allocate {
            allocation, pod, ..
        } = *allocate;
        if let (Some(Failure::Error(error)), Some(entry)) = (failure, self.pod_mut(&pod)) {
            entry.refusals.add_failed_write(
                &allocation.node,
                format!("the allocation could not be written: {error}"),
                now,
            );
        }
        self.stale_nodes.insert(allocation.node);
    }
}

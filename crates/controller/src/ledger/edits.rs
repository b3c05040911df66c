//! Every change that the controller makes to a ledger. No other file queues an [`Edit`].
//!
//! | Change | By | When |
//! |---|---|---|
//! | Add a grant | [`Ledgers::assume`] | The scheduler has placed a pod. |
//! | Resize a grant | [`Ledgers::resize`] | Its claim may grow, or its claim's status has moved on. |
//! | Create the ledger | [`Ledgers::reconcile`] | A served node has none. |
//! | Release a grant, and then remove it | [`Ledgers::reconcile`] | No claim has it, and then the node has let go. |
//! | Put a grant back | [`Ledgers::reconcile`] | A claim has it, but the ledger has lost it. |
//! | Close or open the node | [`Ledgers::set_closed`] | The node's availability has changed. |
//! | Write this leader's mark | [`Ledgers::advance_fence`] | Budgets wait for the [fence](super::fence). |
//!
//! Reconciling works from what is stored, so it also finishes whatever an earlier leader left undone.

use std::time::Instant;

use aliquot_api::{Closure, Grant, GrantId};
use tracing::{info, warn};

use super::Ledgers;
use crate::cache::Cache;
use crate::model::{Allocate, Allocation, Edit, Key, release_deadline};
use crate::quota::Quotas;
use crate::work::Work;

impl Ledgers {
    /// Books a grant at once. It is written to the ledger at the next flush, and then to its claim.
    pub fn assume(&mut self, grant: Grant, allocate: Allocate, work: &mut Work) {
        let Allocation { node, id, .. } = &allocate.allocation;
        info!(claim = %allocate.claim, node, grant = %id, "allocating");
        match allocate.is_bound {
            false => self.never_bound.insert(allocate.claim.clone(), id.clone()),
            true => self.never_bound.remove(&allocate.claim),
        };
        self.of_mut(node).queue(Edit::Add(id.clone(), grant));
        work.reconcile(node);
        self.claims.assume(allocate);
    }

    /// Replaces a stored grant that is not being edited. What that adds is booked at once.
    pub fn resize(&mut self, node: &str, id: GrantId, grant: Grant, work: &mut Work) {
        self.of_mut(node).queue(Edit::Resize(id, grant));
        work.reconcile(node);
    }

    /// Records in the ledger why the node is closed. Only people read that, so it can wait its turn.
    pub fn set_closed(&mut self, node: &str, closure: Option<Closure>) {
        let ledger = self.of_mut(node);
        if ledger.is_idle() && ledger.stored().is_some_and(|it| it.closed != closure) {
            ledger.queue(Edit::Close(closure));
        }
    }

    /// Marks the next few ledgers. Returns whether budgets have just stopped waiting for that.
    pub fn advance_fence(&mut self, is_needed: bool, now: Instant, work: &mut Work) -> bool {
        let has_closed = self.fence.set_needed(is_needed, now);
        for node in self.fence.due(&self.nodes, now) {
            let ledger = self.nodes.entry(node.clone()).or_default();
            if let Some(stored) = ledger.stored().filter(|_| !ledger.is_fencing()) {
                // The mark has to differ from the last, or the generation would not change.
                let mark = format!("{}/{}", self.fence.mark, stored.generation.number);
                ledger.queue(Edit::Fence(mark));
                work.reconcile(&node);
            }
        }
        has_closed
    }

    /// Brings the node's ledger and the claims in line with each other.
    pub fn reconcile(&mut self, node: &str, cache: &Cache, quotas: &mut Quotas, work: &mut Work) {
        let ledger = self.nodes.entry(node.into()).or_default();
        if let Some(served) = cache.served_node(node) {
            (work.writes).extend(ledger.create(node, &served.uid, &self.fence.mark));
        }
        let is_vacant = ledger.stored().is_none()
            && ledger.is_idle()
            && cache.allocations_on(node).next().is_none();
        self.with_deadlines.insert(node.into());
        self.release_unclaimed(node, cache, work);
        self.count(node, cache, quotas);
        self.fence.review(node, &self.nodes[node], work);
        self.restore_lost(node, cache, quotas, work);
        self.deallocate_useless(node, cache, quotas, work);
        if is_vacant {
            self.nodes.remove(node);
        }
    }

    fn release_unclaimed(&mut self, node: &str, cache: &Cache, work: &mut Work) {
        let ledger = &self.nodes[node];
        let Some(stored) = ledger.stored() else {
            return;
        };
        let mut edits = Vec::new();
        for (id, grant) in &stored.grants {
            if ledger.is_editing(id) {
                continue;
            }
            if grant.releasing {
                edits.extend(stored.status.released.get(id).cloned().map(Edit::Remove));
                continue;
            }
            let key = Key::from(&grant.claim);
            let assumed = self.claims.allocating(&key).map(|it| &it.allocation);
            if (assumed.into_iter().chain(cache.allocation(&key))).any(|it| it.id == *id) {
                continue;
            }
            // A write that timed out, or an earlier leader's, could still put the grant in the claim.
            if let Some(claim) = cache.claim(&key)
                && claim.uid == grant.claim.uid
                && claim.allocation().is_none()
                && claim.past_grant.as_ref() != Some(id)
            {
                self.claims.void(&key, claim, id.clone(), node, work);
                continue;
            }
            info!(claim = %key, node, grant = %id, "releasing");
            let was_never_bound = self.never_bound.get(&key) == Some(id);
            if was_never_bound {
                self.never_bound.remove(&key);
            }
            edits.push(if was_never_bound && !ledger.has_prepared(id) {
                Edit::Remove(id.clone())
            } else {
                let default = release_deadline(None, cache.time_of_day);
                Edit::MarkReleasing(id.clone(), ledger.deadline(grant).unwrap_or(default))
            });
        }
        edits.into_iter().for_each(|it| self.of_mut(node).queue(it));
    }

    /// A claim has no grant if the ledger was deleted, or if its write landed after we gave up on it.
    /// By then its GPUs or its budget may have gone to another claim.
    fn restore_lost(&mut self, node: &str, cache: &Cache, quotas: &Quotas, work: &mut Work) {
        if self.of(node).inventory().next().is_none() {
            return;
        }
        for (id, grant) in self.lost_grants(node, cache) {
            let claim = Key::from(&grant.claim);
            if quotas.is_exceeded_by(&grant)
                && (self.claims.is_writing(&claim) || self.claims.deallocate(&claim, cache, work))
            {
                continue;
            }
            match self.of(node).unreserved_gpus().book(&grant.requests) {
                Ok(()) => {
                    info!(%claim, node, "restoring a lost grant");
                    self.of_mut(node).queue(Edit::Add(id, grant));
                }
                Err(error) => {
                    warn!(%claim, node, %error, "cannot restore a lost grant");
                    self.claims.deallocate(&claim, cache, work);
                }
            }
        }
    }

    /// Takes back the allocations that no pod should start with, so that their pods are placed again.
    fn deallocate_useless(&mut self, node: &str, cache: &Cache, quotas: &Quotas, work: &mut Work) {
        let ledger = &self.nodes[node];
        let has_unhealthy = ledger.inventory().any(|gpu| gpu.unhealthy.is_some());
        for (key, allocation) in cache.allocations_on(node) {
            // An old leader whose clock has stood still can put a late grant in its claim after all.
            let is_over_budget = (ledger.late_grants())
                .any(|(id, grant)| *id == allocation.id && quotas.is_exceeded_by(grant));
            // When a binding fails, the scheduler removes the reservation and leaves the allocation.
            // If several pods name the claim, it may be binding another, so their timeouts decide.
            let (claim, mut pods) = (cache.claim(key), cache.consumers(key));
            let is_abandoned = claim.is_some_and(|it| it.reserved_for.is_empty())
                && pods.clone().count() <= 1
                && !pods.any(|pod| pod.node.as_deref() == Some(node));
            let is_unhealthy = has_unhealthy && ledger.books_unhealthy_gpu(allocation);
            if is_over_budget || is_abandoned || is_unhealthy {
                self.claims.deallocate(key, cache, work);
            }
        }
    }
}

//! Brings one node's ledger in line with the claims.
//!
//! It works from what is stored alone, so it also finishes whatever an earlier leader left undone.

use std::collections::hash_map::Entry;

use aliquot_api::{Grant, GrantId};
use tracing::{info, warn};

use super::State;
use crate::objects::{Claim, Key};
use crate::writes::{Edit, Write};

impl State {
    pub(super) fn settle(&mut self, node: &str) {
        let served = self.around.nodes.get(node).filter(|node| node.is_served());
        let site = self.fleet.site(node);
        self.writes.extend(
            served.and_then(|served| site.book.create(node, &served.uid, &self.fence.mark)),
        );
        let is_vacant =
            site.book.stored().is_none() && site.book.is_idle() && site.claims.is_empty();

        self.preemption.departures.nodes.insert(node.into());
        self.review_closure(node);
        self.free_unclaimed_grants(node);
        self.count(node);
        self.check_fence(node);
        self.restore_lost_grants(node);
        self.leave_unhealthy_gpus(node);
        self.take_back_refused_grants(node);
        self.take_back_unreserved(node);
        self.fleet.sync_gpus(node, &self.around);
        if is_vacant {
            self.fleet.sites.remove(node);
        }
    }

    fn free_unclaimed_grants(&mut self, node: &str) {
        let book = &mut self.fleet.site(node).book;
        let Some(ledger) = book.stored() else { return };
        let mut edits = Vec::new();
        for (id, grant) in ledger.grants.iter().filter(|(id, _)| !book.is_editing(id)) {
            if grant.releasing {
                edits.extend(ledger.status.released.get(id).cloned().map(Edit::Remove));
                continue;
            }
            let claim = Key::new(&grant.claim.namespace, &grant.claim.name);
            let writing = self
                .busy
                .get(&claim)
                .and_then(Option::as_ref)
                .map(|w| &w.allocation);
            let written = self.claims.get(&claim).and_then(Claim::allocation);
            if writing
                .into_iter()
                .chain(written)
                .any(|allocation| allocation.id == *id)
            {
                continue;
            }
            // A write that timed out, or an earlier leader's, could still put the grant in the claim.
            if let Some(open) = self.claims.get(&claim).filter(|open| {
                open.uid == grant.claim.uid
                    && open.allocation().is_none()
                    && open.past_grant.as_ref() != Some(id)
            }) {
                self.unsure
                    .entry(claim.clone())
                    .or_default()
                    .insert(node.into());
                if let Entry::Vacant(idle) = self.busy.entry(claim.clone()) {
                    idle.insert(None);
                    let (version, grant) = (open.version, id.clone());
                    self.writes.push(Write::Void {
                        claim,
                        version,
                        grant,
                    });
                }
                continue;
            }
            info!(%claim, node, grant = %id, "releasing");
            let never_bound = self.never_bound.get(&claim) == Some(id);
            edits.push(if never_bound && !ledger.status.prepared.contains(id) {
                Edit::Remove(id.clone())
            } else {
                let default = self.preemption.departures.default_deadline();
                Edit::MarkReleasing(id.clone(), book.deadline(grant).unwrap_or(default))
            });
            if never_bound {
                self.never_bound.remove(&claim);
            }
        }
        edits.into_iter().for_each(|edit| book.queue(edit));
    }

    /// A pod that is not bound yet can still be placed again.
    fn leave_unhealthy_gpus(&mut self, node: &str) {
        let site = &self.fleet.sites[node];
        let mut gpus = (site.book.stored().into_iter()).flat_map(|l| &l.status.inventory.gpus);
        if gpus.all(|gpu| gpu.unhealthy.is_none()) {
            return;
        }
        let ailing = site.claims.iter().filter(|claim| {
            let held = self.claims.get(claim).and_then(Claim::allocation);
            held.is_some_and(|held| self.fleet.is_ailing(held))
        });
        for claim in ailing.cloned().collect::<Vec<_>>() {
            self.deallocate(&claim);
        }
    }

    /// A claim has no grant if the ledger was deleted, or if its write landed after we gave up on it.
    /// By then its GPUs or its budget may have gone to another.
    fn restore_lost_grants(&mut self, node: &str) {
        let ledger = self.fleet.site(node).book.stored();
        if ledger.is_none_or(|ledger| ledger.status.inventory.gpus.is_empty()) {
            return;
        }
        for (id, grant) in self.lost_grants(node) {
            let claim = Key::new(&grant.claim.namespace, &grant.claim.name);
            if self.accounts.is_overdrawn_by(&grant)
                && (self.busy.contains_key(&claim) || self.deallocate(&claim))
            {
                continue;
            }
            let book = &mut self.fleet.site(node).book;
            match book.unreserved_gpus().book(&grant.requests) {
                Ok(()) => {
                    info!(%claim, node, "restoring a lost grant");
                    book.queue(Edit::Add(id, grant));
                }
                Err(error) => {
                    warn!(%claim, node, %error, "cannot restore a lost grant");
                    self.deallocate(&claim);
                }
            }
        }
    }

    /// The grants that claims have on `node`, if it exists, but that its ledger lacks.
    pub(super) fn lost_grants(&self, node: &str) -> Vec<(GrantId, Grant)> {
        let (Some(site), Some(_)) = (self.fleet.sites.get(node), self.around.nodes.get(node))
        else {
            return Vec::new();
        };
        let held = (site.claims.iter()).filter_map(|claim| self.claims.get(claim)?.allocation());
        let lost = held.filter(|held| !site.book.knows(&held.id));
        lost.map(|held| (held.id.clone(), held.grant())).collect()
    }
}

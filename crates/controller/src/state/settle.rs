//! Brings one node's ledger in line with the claims.
//!
//! It works from what is stored alone, so it also finishes whatever an earlier leader left undone.

use tracing::{info, warn};

use super::State;
use crate::objects::{Claim, Key};

impl State {
    pub(super) fn settle(&mut self, node: &str) {
        let Some(entry) = self.nodes.get_mut(node) else {
            return;
        };
        if let Some(served) = entry.node.as_ref().filter(|node| node.is_served()) {
            self.writes.extend(entry.book.create(node, &served.uid));
        }
        if entry.book.stored().is_some() {
            self.free_unclaimed_grants(node);
            self.restore_lost_grants(node);
        } else if entry.node.is_none() && entry.claims.is_empty() && entry.book.is_idle() {
            self.nodes.remove(node);
            self.never_bound
                .retain(|claim, _| self.claims.contains_key(claim));
        }
    }

    fn free_unclaimed_grants(&mut self, node: &str) {
        let Some(book) = self.nodes.get_mut(node).map(|entry| &mut entry.book) else {
            return;
        };
        let Some(ledger) = book.stored() else { return };
        let (mut free, mut release) = (Vec::new(), Vec::new());
        for (id, grant) in ledger.grants.iter().filter(|(id, _)| !book.is_editing(id)) {
            if grant.releasing {
                free.extend(ledger.status.released.get(id).cloned());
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
            info!(%claim, node, grant = %id, "releasing");
            if self.never_bound.get(&claim) == Some(id) && !ledger.status.prepared.contains(id) {
                self.never_bound.remove(&claim);
                free.push(id.clone());
            } else {
                release.push(id.clone());
            }
        }
        free.into_iter().for_each(|id| book.remove(id));
        release.into_iter().for_each(|id| book.mark_releasing(id));
    }

    /// A claim has no grant if the ledger was deleted, or if its write landed after we gave up on it.
    fn restore_lost_grants(&mut self, node: &str) {
        let Some(entry) = self.nodes.get_mut(node) else {
            return;
        };
        let mut displaced = Vec::new();
        for claim in &entry.claims {
            let Some(allocation) = self.claims.get(claim).and_then(Claim::allocation) else {
                continue;
            };
            let Some(ledger) = entry.book.stored() else {
                return;
            };
            let known =
                ledger.grants.contains_key(&allocation.id) || entry.book.is_editing(&allocation.id);
            if known || ledger.status.inventory.gpus.is_empty() {
                continue;
            }
            match entry
                .book
                .add(allocation.id.clone(), allocation.grant.clone())
            {
                Ok(()) => info!(%claim, node, "restoring a lost grant"),
                Err(error) => {
                    warn!(%claim, node, %error, "cannot restore a lost grant");
                    displaced.push(claim.clone());
                }
            }
        }
        displaced.iter().for_each(|claim| self.deallocate(claim));
    }
}

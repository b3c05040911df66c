//! One node's ledger as the controller sees it: what is stored, and the edits on their way there.
//!
//! A grant, or its growth, counts from the moment it is queued until its removal is stored. One write
//! is under way at a time, and takes every edit that was queued during the one before.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use aliquot_allocator::Node;
use aliquot_api::{
    ClaimUid, Gpu, GpuUuid, Grant, GrantId, GrantedRequest, LedgerSpec, NodeAllocationState,
    Sharing,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use crate::model::{Allocation, Edit, Failure, Generation, Ledger, Write};

/// A ledger whose writes have all failed for this long is unwritable, until one succeeds.
const UNWRITABLE_AFTER: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub struct NodeLedger {
    stored: Option<Ledger>,
    /// The generation on which the edits were decided.
    base: Generation,
    queued: Vec<Edit>,
    writing: Option<Vec<Edit>>,
    /// The base of a write that added or resized grants, and may yet land although it was given up on.
    doubtful: Option<Generation>,
    failures: Option<Failures>,
    /// The grants that appeared while the ledger was unwritable. Budgets were counted without them.
    late: BTreeSet<GrantId>,
    /// When the node should have let go of the grants that have lost their last pod.
    deadlines: BTreeMap<ClaimUid, i64>,
}

/// The errors since the last write that succeeded.
#[derive(Clone, Copy, Debug)]
pub struct Failures {
    pub count: u32,
    first: Instant,
    pub last: Instant,
}

/// How many MPS daemons `requests` need. Each has GPUs of its own, or a MIG instance.
pub fn daemons<'a>(requests: impl Iterator<Item = &'a GrantedRequest>) -> u64 {
    let clients =
        requests.filter(|request| !request.admin && matches!(request.sharing, Sharing::Mps(_)));
    let firsts = clients.filter_map(|request| request.gpus.first_key_value());
    let places: BTreeSet<_> = firsts.map(|(gpu, booking)| (gpu, &booking.mig)).collect();
    places.len() as u64
}

impl NodeLedger {
    pub fn stored(&self) -> Option<&Ledger> {
        self.stored.as_ref()
    }

    /// Every grant that counts.
    pub fn grants(&self) -> impl Iterator<Item = &Grant> {
        let added = self.edits().filter_map(|edit| match edit {
            Edit::Add(id, grant) if !self.is_stored(id) => Some(grant),
            _ => None,
        });
        let stored = self.stored.iter().flat_map(|stored| &stored.grants);
        let stored = stored.map(|(id, stored)| {
            let grown = self.edits().find_map(|edit| match edit {
                Edit::Resize(edited, grant) if edited == id && grant.covers(stored) => Some(grant),
                _ => None,
            });
            grown.unwrap_or(stored)
        });
        stored.chain(added)
    }

    /// The requests in those grants.
    pub fn requests(&self) -> impl Iterator<Item = &GrantedRequest> {
        self.grants().flat_map(|grant| &grant.requests)
    }

    /// The GPUs, with those grants on them.
    pub fn gpus(&self) -> Node {
        self.stored().map_or_else(Node::default, |it| {
            Node::with_profiles(&it.status.inventory, &it.mig_profiles, self.requests())
        })
    }

    /// [`Self::gpus`], for checking a grant that may be older than an admin's reservation.
    pub fn unreserved_gpus(&self) -> Node {
        self.stored().map_or_else(Node::default, |it| {
            let inventory = it.status.inventory.clone().without_reservations();
            Node::with_profiles(&inventory, &it.mig_profiles, self.requests())
        })
    }

    /// Whether the node cannot prepare this grant, because a GPU refuses the change that it needs.
    pub fn has_refused(&self, id: &GrantId) -> bool {
        (self.stored.as_ref()).is_some_and(|ledger| ledger.status.refused.contains(id))
    }

    pub fn has_prepared(&self, id: &GrantId) -> bool {
        (self.stored.as_ref()).is_some_and(|ledger| ledger.status.prepared.contains(id))
    }

    /// Whether the node says that the grant has been idle for its timeout. It is not believed of a
    /// grant that has none.
    pub fn reports_idle(&self, id: &GrantId) -> bool {
        let ledger = self.stored().filter(|it| it.status.idle.contains_key(id));
        (ledger.and_then(|it| it.grants.get(id))).is_some_and(|grant| {
            (grant.requests.iter()).all(|request| request.idle_timeout_seconds.is_some())
        })
    }

    pub fn reports_any_idle(&self) -> bool {
        self.stored().is_some_and(|it| !it.status.idle.is_empty())
    }

    pub fn inventory(&self) -> impl Iterator<Item = &Gpu> {
        (self.stored.iter()).flat_map(|ledger| &ledger.status.inventory.gpus)
    }

    pub fn books_any(&self, gpus: &[GpuUuid]) -> bool {
        let booking = self.requests().filter(|request| !request.admin);
        let mut booked = booking.flat_map(|request| request.gpus.keys());
        booked.any(|gpu| gpus.contains(gpu))
    }

    pub fn books_unhealthy_gpu(&self, allocation: &Allocation) -> bool {
        let mut unhealthy = self.inventory().filter(|gpu| gpu.unhealthy.is_some());
        unhealthy.any(|gpu| {
            let mut requests = allocation.grant().requests.into_iter();
            requests.any(|request| !request.admin && request.gpus.contains_key(&gpu.uuid))
        })
    }

    /// Whether the ledger has a grant of this claim.
    pub fn has(&self, claim: &ClaimUid) -> bool {
        self.stored_grants().any(|grant| grant.claim.uid == *claim)
    }

    pub fn is_idle(&self) -> bool {
        self.queued.is_empty() && self.writing.is_none()
    }

    /// Whether an edit of this grant is on its way.
    pub fn is_editing(&self, id: &GrantId) -> bool {
        self.edits().any(|edit| match edit {
            Edit::Add(edited, _)
            | Edit::Resize(edited, _)
            | Edit::MarkReleasing(edited, _)
            | Edit::Remove(edited) => edited == id,
            Edit::Fence(_) | Edit::Close(_) => false,
        })
    }

    /// Whether this grant is stored, or on its way.
    pub fn knows(&self, id: &GrantId) -> bool {
        self.is_stored(id) || self.is_editing(id)
    }

    /// Whether only the writes that the leader with `mark` has under way can land.
    pub fn is_fenced(&self, mark: &str) -> bool {
        self.stored.as_ref().is_none_or(|stored| {
            stored.fence.as_ref().is_some_and(|f| f.starts_with(mark))
                && self.doubtful.as_ref() != Some(&stored.generation)
        })
    }

    pub fn is_fencing(&self) -> bool {
        self.edits().any(|edit| matches!(edit, Edit::Fence(_)))
    }

    pub fn failures(&self) -> Option<Failures> {
        self.failures
    }

    pub fn is_unwritable(&self) -> bool {
        (self.failures).is_some_and(|failures| failures.last >= failures.first + UNWRITABLE_AFTER)
    }

    pub fn late_grants(&self) -> impl Iterator<Item = (&GrantId, &Grant)> {
        (self.late.iter()).filter_map(|id| self.stored.as_ref()?.grants.get_key_value(id))
    }

    /// When the node should have released a grant that has no pod, in seconds since the epoch.
    pub fn deadline(&self, grant: &Grant) -> Option<i64> {
        (grant.release_by).or_else(|| self.deadlines.get(&grant.claim.uid).copied())
    }

    pub(super) fn set_deadline(&mut self, claim: &ClaimUid, deadline: Option<i64>) {
        match deadline.filter(|_| self.has(claim)) {
            Some(deadline) => self.deadlines.insert(claim.clone(), deadline),
            None => self.deadlines.remove(claim),
        };
    }

    /// Takes in a state of the ledger, unless a later one is known. Returns whether room may have
    /// opened up.
    pub(super) fn store(&mut self, ledger: Option<Ledger>) -> bool {
        let grew = match (&self.stored, &ledger) {
            (Some(old), Some(new)) if old.is_same(new) && old.version >= new.version => {
                return false;
            }
            (Some(old), Some(new)) => {
                old.status.inventory != new.status.inventory
                    || old.mig_profiles != new.mig_profiles
                    || old.grants.iter().any(|(id, old)| {
                        let kept = new.grants.get(id);
                        kept.is_none_or(|new| old.resize.is_some() && !new.covers(old))
                    })
            }
            (_, new) => new.is_some(),
        };
        if self.is_unwritable() {
            let ids = ledger.iter().flat_map(|ledger| ledger.grants.keys());
            let late = Vec::from_iter(ids.filter(|id| !self.knows(id)).cloned());
            self.late.extend(late);
        }
        self.stored = ledger;
        self.failures = self.failures.filter(|_| self.stored.is_some());
        self.forget_removed_grants();
        self.rebase();
        grew
    }

    pub(super) fn queue(&mut self, edit: Edit) {
        self.queued.push(edit);
    }

    /// The write that creates the ledger, if there is none and none is under way.
    pub(super) fn create(&mut self, node: &str, node_uid: &str, fence: &str) -> Option<Write> {
        (self.stored.is_none() && self.is_idle()).then(|| {
            self.writing = Some(Vec::new());
            let mut ledger = NodeAllocationState::new(node, LedgerSpec::default());
            ledger.spec.fence = Some(fence.into());
            ledger.metadata.owner_references = Some(vec![OwnerReference {
                api_version: "v1".into(),
                kind: "Node".into(),
                name: node.into(),
                uid: node_uid.into(),
                ..OwnerReference::default()
            }]);
            Write::CreateLedger(Box::new(ledger))
        })
    }

    /// The write that stores the queued edits, if there are any and none is under way.
    pub(super) fn flush(&mut self, node: &str) -> Option<Write> {
        (self.writing.is_none() && !self.queued.is_empty()).then(|| {
            let edits = std::mem::take(&mut self.queued);
            self.writing = Some(edits.clone());
            Write::EditLedger(node.into(), self.base.clone(), edits)
        })
    }

    /// Ends the write under way. Returns its edits, and whether room may have opened up.
    pub(super) fn written(&mut self, ledger: Ledger) -> (Vec<Edit>, bool) {
        let edits = self.writing.take().unwrap_or_default();
        self.failures = None;
        self.base = ledger.generation.clone();
        // The watch may have shown since that this ledger is gone, and a reply must not undo that.
        let stored = self.stored();
        let current = stored.map_or(edits.is_empty(), |stored| stored.is_same(&ledger));
        let grew = current && self.store(Some(ledger));
        self.rebase();
        (edits, grew)
    }

    /// Ends the write under way, and drops what was decided after it too. Returns all those edits.
    pub(super) fn failed(&mut self, failure: &Failure, now: Instant) -> Vec<Edit> {
        if matches!(failure, Failure::Error(_)) && self.stored.is_some() {
            let (count, first) = self.failures.map_or((0, now), |it| (it.count, it.first));
            self.failures = Some(Failures {
                count: count.saturating_add(1),
                first,
                last: now,
            });
        }
        let mut edits = self.writing.take().unwrap_or_default();
        if edits
            .iter()
            .any(|edit| matches!(edit, Edit::Add(..) | Edit::Resize(..)))
        {
            self.doubtful = Some(self.base.clone());
        }
        edits.append(&mut self.queued);
        self.rebase();
        edits
    }

    /// The maps are built anew because an emptied one keeps its memory, and there are thousands.
    fn forget_removed_grants(&mut self) {
        let late = std::mem::take(&mut self.late).into_iter();
        self.late = late.filter(|id| self.knows(id)).collect();
        let deadlines = std::mem::take(&mut self.deadlines).into_iter();
        self.deadlines = deadlines.filter(|(claim, _)| self.has(claim)).collect();
    }

    fn stored_grants(&self) -> impl Iterator<Item = &Grant> {
        self.stored.iter().flat_map(|stored| stored.grants.values())
    }

    fn is_stored(&self, id: &GrantId) -> bool {
        self.stored().is_some_and(|it| it.grants.contains_key(id))
    }

    fn edits(&self) -> impl Iterator<Item = &Edit> {
        self.writing.iter().flatten().chain(&self.queued)
    }

    /// The base stays while edits are on their way, so that they fail if anyone else writes first.
    fn rebase(&mut self) {
        if let Some(stored) = self.stored.as_ref().filter(|_| self.is_idle()) {
            self.base = stored.generation.clone();
        }
    }
}

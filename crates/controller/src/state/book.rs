//! One node's ledger as the controller sees it: what is stored, and the edits on their way there.
//!
//! A grant counts from the moment it is queued until its removal is stored. One write is under way
//! at a time, and takes every edit that was queued during the one before.

use aliquot_allocator::{Conflict, Node};
use aliquot_api::{Grant, GrantId};

use crate::objects::Ledger;
use crate::writes::{Edit, Write};

#[derive(Debug, Default)]
pub struct Book {
    stored: Option<Ledger>,
    /// The UID and generation of the ledger on which the edits were decided.
    base: (String, i64),
    queued: Vec<Edit>,
    writing: Option<Vec<Edit>>,
    view: Node,
}

impl Book {
    pub fn stored(&self) -> Option<&Ledger> {
        self.stored.as_ref()
    }

    /// The GPUs, with every grant that counts.
    pub fn view(&self) -> &Node {
        &self.view
    }

    pub fn is_idle(&self) -> bool {
        self.queued.is_empty() && self.writing.is_none()
    }

    /// Whether an edit of this grant is on its way.
    pub fn is_editing(&self, id: &GrantId) -> bool {
        self.edits().any(|edit| {
            let (Edit::Add(edited, _) | Edit::MarkReleasing(edited) | Edit::Remove(edited)) = edit;
            edited == id
        })
    }

    /// Takes in a state of the ledger, unless a later one is known. Returns whether room may have
    /// opened up.
    pub fn store(&mut self, ledger: Option<Ledger>) -> bool {
        let grew = match (&self.stored, &ledger) {
            (Some(old), Some(new)) if old.uid == new.uid && old.version >= new.version => {
                return false;
            }
            (Some(old), Some(new)) => {
                old.status.inventory != new.status.inventory
                    || old.grants.keys().any(|id| !new.grants.contains_key(id))
            }
            (_, new) => new.is_some(),
        };
        self.stored = ledger;
        self.refresh();
        grew
    }

    /// Queues a grant, if it fits.
    pub fn add(&mut self, id: GrantId, grant: Grant) -> Result<(), Conflict> {
        self.view.book(&grant.requests)?;
        self.queued.push(Edit::Add(id, grant));
        Ok(())
    }

    pub fn mark_releasing(&mut self, id: GrantId) {
        self.queued.push(Edit::MarkReleasing(id));
    }

    pub fn remove(&mut self, id: GrantId) {
        self.queued.push(Edit::Remove(id));
    }

    /// The write that creates the ledger, if there is none and none is under way.
    pub fn create(&mut self, node: &str, node_uid: &str) -> Option<Write> {
        (self.stored.is_none() && self.is_idle()).then(|| {
            self.writing = Some(Vec::new());
            Write::CreateLedger {
                node: node.into(),
                node_uid: node_uid.into(),
            }
        })
    }

    /// The write that stores the queued edits, if there are any and none is under way.
    pub fn flush(&mut self, node: &str) -> Option<Write> {
        (self.writing.is_none() && !self.queued.is_empty()).then(|| {
            let edits = self
                .writing
                .insert(std::mem::take(&mut self.queued))
                .clone();
            let (uid, generation) = self.base.clone();
            Write::EditLedger {
                node: node.into(),
                uid,
                generation,
                edits,
            }
        })
    }

    /// Ends the write under way. Returns its edits, and whether room may have opened up.
    pub fn written(&mut self, ledger: Ledger) -> (Vec<Edit>, bool) {
        let edits = self.writing.take().unwrap_or_default();
        self.base = (ledger.uid.clone(), ledger.generation);
        // The watch may have shown since that this ledger is gone, and a reply must not undo that.
        let current = self
            .stored
            .as_ref()
            .map_or(edits.is_empty(), |stored| stored.uid == ledger.uid);
        let grew = current && self.store(Some(ledger));
        self.refresh();
        (edits, grew)
    }

    /// Ends the write under way, and drops what was decided after it too. Returns all those edits.
    pub fn failed(&mut self) -> Vec<Edit> {
        let mut edits = self.writing.take().unwrap_or_default();
        edits.append(&mut self.queued);
        self.refresh();
        edits
    }

    fn edits(&self) -> impl Iterator<Item = &Edit> {
        self.writing.iter().flatten().chain(&self.queued)
    }

    fn refresh(&mut self) {
        let Some(stored) = &self.stored else {
            self.view = Node::default();
            return;
        };
        // With edits on their way the base stays, so that another's write in between fails them.
        if self.is_idle() {
            self.base = (stored.uid.clone(), stored.generation);
        }
        let added = self.edits().filter_map(|edit| match edit {
            Edit::Add(id, grant) if !stored.grants.contains_key(id) => Some(grant),
            _ => None,
        });
        let requests = stored
            .grants
            .values()
            .chain(added)
            .flat_map(|grant| &grant.requests);
        self.view = Node::new(&stored.status.inventory, requests);
    }
}

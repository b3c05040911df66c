use std::collections::BTreeMap;
use std::sync::Arc;

use aliquot_api::{Closure, Grant, GrantId, LedgerStatus, MigProfile, NodeAllocationState};

/// By product name.
pub type MigProfiles = BTreeMap<String, Vec<MigProfile>>;

#[derive(Clone, Debug, Default)]
pub struct Ledger {
    /// The UID of the Node that it was made for.
    pub owner: Option<String>,
    pub version: u64,
    /// This changes with the spec alone, whereas `version` counts the plugin's writes too.
    pub generation: Generation,
    pub grants: BTreeMap<GrantId, Grant>,
    pub fence: Option<String>,
    pub closed: Option<Closure>,
    pub status: LedgerStatus,
    /// These are taken out of `status`, so that nodes of one make can share them.
    pub mig_profiles: Arc<MigProfiles>,
}

/// One state of one ledger's spec. An edit that was decided on it fails once the ledger has another.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Generation {
    pub uid: String,
    pub number: i64,
}

impl Ledger {
    /// Whether both are states of one object.
    pub fn is_same(&self, other: &Self) -> bool {
        self.generation.uid == other.generation.uid
    }
}

impl From<NodeAllocationState> for Ledger {
    fn from(ledger: NodeAllocationState) -> Self {
        let version = super::key::version(&ledger.metadata);
        let mut owners = ledger.metadata.owner_references.into_iter().flatten();
        let uid = ledger.metadata.uid.unwrap_or_default();
        let number = ledger.metadata.generation.unwrap_or(0);
        let mut status = ledger.status.unwrap_or_default();
        let mut grants = ledger.spec.grants;
        // Decoding leaves room for four requests, and a cluster may have 50,000 grants of one.
        for grant in grants.values_mut() {
            grant.requests.shrink_to_fit();
        }
        Self {
            owner: owners.find(|it| it.kind == "Node").map(|it| it.uid),
            version,
            generation: Generation { uid, number },
            grants,
            closed: ledger.spec.closed,
            mig_profiles: Arc::new(std::mem::take(&mut status.inventory.mig_profiles)),
            status,
            fence: ledger.spec.fence,
        }
    }
}

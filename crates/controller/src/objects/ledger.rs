use std::collections::BTreeMap;

use aliquot_api::{Grant, GrantId, LedgerStatus, NodeAllocationState};

#[derive(Clone, Debug, Default)]
pub struct Ledger {
    pub uid: String,
    /// The UID of the Node that it was made for.
    pub owner: Option<String>,
    pub version: u64,
    /// Counts changes of the grants alone, whereas `version` counts the plugin's writes too.
    pub generation: i64,
    pub grants: BTreeMap<GrantId, Grant>,
    pub status: LedgerStatus,
}

impl From<NodeAllocationState> for Ledger {
    fn from(ledger: NodeAllocationState) -> Self {
        let version = super::version(&ledger.metadata);
        let mut owners = ledger.metadata.owner_references.into_iter().flatten();
        Self {
            uid: ledger.metadata.uid.unwrap_or_default(),
            owner: owners
                .find(|owner| owner.kind == "Node")
                .map(|owner| owner.uid),
            version,
            generation: ledger.metadata.generation.unwrap_or(0),
            grants: ledger.spec.grants,
            status: ledger.status.unwrap_or_default(),
        }
    }
}

//! What the cluster wants of the node: the ledger's grants, and whether the node is in service.

use std::collections::BTreeMap;

use aliquot_api::{Grant, GrantId, GrantedRequest};
use tokio::sync::watch;

use crate::checkpoint::SetupSpec;

pub type Grants = BTreeMap<GrantId, Grant>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Availability {
    #[default]
    Open,
    /// Nothing is kept set up, or set up early, for pods that may come.
    Closed,
    /// The node is closed, and the pods that hold its GPUs are to be evicted.
    Vacating,
}

#[derive(Clone, Default)]
pub struct Desired {
    grants: watch::Sender<Grants>,
    availability: watch::Sender<Availability>,
}

impl Desired {
    pub fn set_grants(&self, grants: Grants) {
        self.grants.send_replace(grants);
    }

    /// Returns whether it has changed.
    pub fn set_availability(&self, availability: Availability) -> bool {
        self.availability.send_replace(availability) != availability
    }

    pub fn grants(&self) -> watch::Ref<'_, Grants> {
        self.grants.borrow()
    }

    pub fn subscribe(&self) -> watch::Receiver<Grants> {
        self.grants.subscribe()
    }

    /// Whether a grant that is not being released has a request that passes `test`.
    pub fn any_live(&self, test: impl FnMut(&GrantedRequest) -> bool) -> bool {
        let grants = self.grants();
        let live = grants.values().filter(|grant| !grant.releasing);
        live.flat_map(|grant| &grant.requests).any(test)
    }

    /// Whether any grant has a request that `spec` serves, even one that is being released.
    pub fn includes(&self, spec: &SetupSpec) -> bool {
        let grants = self.grants();
        (grants.values().flat_map(|grant| &grant.requests)).any(|request| spec.serves(request))
    }

    pub fn is(&self, availability: Availability) -> bool {
        *self.availability.borrow() == availability
    }
}

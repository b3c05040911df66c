//! The requests that the engine makes of the API server, and their outcomes.

use std::collections::BTreeMap;

use aliquot_api::{Closure, Grant, GrantId, NodeAllocationState};

use super::{
    Allocation, Claim, Condition, Device, Event, Evicted, Eviction, Generation, Key, Ledger,
    NodeUpdate, PodClaim, PodRef, RecordResize, Replacement,
};

/// The name of the MPS daemons' disruption budget, in Aliquot's namespace.
pub const DAEMON_BUDGET: &str = "aliquot-mps-daemon";

/// That budget leaves out the pods that have this label.
pub const DRAINABLE_LABEL: &str = "aliquot.dev/drainable";

#[derive(Clone, Debug)]
pub enum Write {
    CreateLedger(Box<NodeAllocationState>),
    /// Edits the node's ledger, if that is still at this generation.
    EditLedger(String, Generation, Vec<Edit>),
    Allocate(Box<Allocate>),
    /// Takes the allocation out of a claim that is still at this version.
    Deallocate(Key, u64),
    /// Marks a claim that is still at this version, so that no earlier write of the grant can land.
    Void(Key, u64, GrantId),
    RecordResize(Box<RecordResize>),
    /// Sets the pod's condition. The flag says that its reason is new, which gets an event too.
    SetCondition(PodRef, Condition, bool),
    /// Writes this content, or deletes the object if there is none.
    Publish(Status, Option<serde_json::Value>),
    /// Reads the Lease.
    ConfirmLead,
    Evict(Eviction),
    PatchPod(PodRef, PodPatch),
    /// Creates the MPS daemons' disruption budget, or deletes it.
    DaemonBudget(bool),
    /// Reads a bound pod and these claims, since the cache no longer has what they asked for.
    ReadReplacement(PodRef, Vec<Key>),
    Event(Box<Event>),
    UpdateNode(NodeUpdate),
}

#[derive(Clone, Debug)]
pub enum PodPatch {
    /// Sets its `nominatedNodeName`, or clears that.
    Nominate(Option<String>),
    /// Adds to its `resourceClaimStatuses`.
    NameClaims(Vec<PodClaim>),
    /// Gives an MPS daemon's pod the label that lets it be evicted, or takes that away.
    Drainable(bool),
    /// Has its kubelet try it again, now that its plugin is back.
    Wake,
    /// Adds annotations. Like any change to a pod, this makes its kubelet try it again at once.
    Annotate(serde_json::Value),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Edit {
    Add(GrantId, Grant),
    /// Replaces a grant with one that either covers it, or is covered by it.
    Resize(GrantId, Grant),
    /// The number is the grant's `releaseBy`.
    MarkReleasing(GrantId, i64),
    Remove(GrantId),
    Fence(String),
    /// `None` opens the node again.
    Close(Option<Closure>),
}

#[derive(Clone, Debug)]
pub struct Allocate {
    pub claim: Key,
    pub version: u64,
    pub generated: bool,
    pub missing_finalizers: Option<Vec<String>>,
    pub allocation: Allocation,
    pub devices: Vec<Device>,
    pub pod: PodRef,
    /// These are put on the pod before the allocation is written, so it starts with them.
    pub annotations: Option<BTreeMap<&'static str, String>>,
    /// The pod's `nominatedNodeName` is set first, so that the scheduler looks at no other node.
    pub nominates: bool,
    /// The pod is bound already, so its kubelet has tried the claim and given up for a minute.
    pub is_bound: bool,
}

/// An object that the controller writes for tenants to read. The first kinds are written first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub enum Status {
    #[strum(to_string = "the GpuCatalog")]
    Catalog,
    /// Only the budget's status is written.
    #[strum(to_string = "GpuBudget {0}")]
    Budget(Key),
    #[strum(to_string = "the GpuAllowance of {0}")]
    Allowance(String),
}

pub enum Outcome {
    Ledger(String, Result<Box<Ledger>, Failure>),
    Claim(Key, Result<Box<Claim>, Failure>),
    Resize(Box<RecordResize>, Result<Box<Claim>, Failure>),
    Condition(PodRef, Result<Condition, Failure>),
    Published(Status, Result<(), Failure>),
    /// Whether this replica was seen to hold the Lease.
    Leads(bool),
    Eviction(Eviction, Result<Evicted, Failure>),
    /// `None` if it could not be read.
    Replacement(PodRef, Option<Box<Replacement>>),
    /// This node's update has ended, well or not.
    NodeUpdate(String),
    /// Nothing depends on how the write went.
    Done,
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("the object has changed")]
    Conflict,
    /// The write may or may not have happened.
    #[error("{0}")]
    Error(String),
}

impl From<kube::core::Status> for Failure {
    fn from(status: kube::core::Status) -> Self {
        let mut causes = status.details.iter().flat_map(|details| &details.causes);
        // A JSON patch whose test fails gets a 422 with only these words. A validation error or a
        // policy's refusal has the same code, but would be the same again on a second try.
        const FAILED_TEST: &str = "the server rejected our request";
        let has_failed_test = status.message.starts_with(FAILED_TEST);
        match status.code {
            404 | 409 => Self::Conflict,
            422 if has_failed_test || causes.any(|it| it.field == "metadata.uid") => Self::Conflict,
            _ => Self::Error(status.message),
        }
    }
}

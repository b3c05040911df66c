//! What the state asks to have written, and what it is told of that.

use std::collections::BTreeMap;

use aliquot_api::{Closure, Grant, GrantId};
use kube::core::Status;

use super::{Evicted, Eviction, News, NodeUpdate, Notice, Replacement};
use crate::objects::{Allocation, Claim, Device, Key, Ledger, PodClaim, PodRef, Verdict};

#[derive(Clone, Debug)]
pub enum Write {
    CreateLedger {
        node: String,
        node_uid: String,
        fence: String,
    },
    EditLedger {
        node: String,
        uid: String,
        generation: i64,
        edits: Vec<Edit>,
    },
    Allocate(Box<Allocate>),
    Deallocate {
        claim: Key,
        version: u64,
    },
    /// Marks the claim, so that no earlier write to it can land.
    Void {
        claim: Key,
        version: u64,
        grant: GrantId,
    },
    /// Sets the pod's condition. A new reason gets an event too.
    Report {
        pod: PodRef,
        verdict: Verdict,
        new_reason: bool,
    },
    /// With its content, or none to delete it.
    Post(Notice, Option<serde_json::Value>),
    /// Reads the Lease.
    ConfirmLead,
    Evict(Eviction),
    /// Sets a pod's `nominatedNodeName`, or clears it.
    Nominate(PodRef, Option<String>),
    /// Adds to a pod's `resourceClaimStatuses`.
    NameClaims(PodRef, Vec<PodClaim>),
    /// Gives an MPS daemon's pod the label that lets it be evicted, or takes it away.
    LabelDrainable(PodRef, bool),
    /// Creates the MPS daemons' disruption budget, or deletes it.
    DaemonBudget(bool),
    /// Reads a pod, and these claims of its.
    ReadReplacement(PodRef, Vec<Key>),
    /// Has the pod's kubelet try it again.
    Wake(PodRef),
    Tell(Box<News>),
    UpdateNode(NodeUpdate),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Edit {
    Add(GrantId, Grant),
    /// With the grant's `releaseBy`.
    MarkReleasing(GrantId, i64),
    Remove(GrantId),
    Fence(String),
    /// Or opens the node.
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
    /// For the pod. They go ahead of the allocation, and so are there when it starts.
    pub annotations: Option<BTreeMap<&'static str, String>>,
    /// The pod's `nominatedNodeName` is set first, so that the scheduler looks at no other node.
    pub nominates: bool,
    /// The pod is bound already, so its kubelet has tried the claim and given up for a minute.
    pub wake_kubelet: bool,
}

pub enum Outcome {
    Ledger(String, Result<Box<Ledger>, Failure>),
    Claim(Key, Result<Box<Claim>, Failure>),
    Report(PodRef, Result<Verdict, Failure>),
    Posted(Notice, Result<(), Failure>),
    /// Whether this replica was seen to hold the Lease.
    Leads(bool),
    Eviction(Eviction, Result<Evicted, Failure>),
    /// `None` if it could not be read.
    Replacement(PodRef, Option<Box<Replacement>>),
    /// It has ended for this node, well or not.
    NodeUpdate(String),
    Told,
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("the object has changed")]
    Conflict,
    /// The write may or may not have happened.
    #[error("{0}")]
    Error(String),
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        let mut causes = status.details.iter().flat_map(|details| &details.causes);
        // A JSON patch whose test fails gets a 422 with only these words. A validation error or a
        // policy's refusal has the same code, but would be the same again on a second try.
        let has_changed = match status.code {
            404 | 409 => true,
            422 => {
                status
                    .message
                    .starts_with("the server rejected our request")
                    || causes.any(|cause| cause.field == "metadata.uid")
            }
            _ => false,
        };
        if has_changed {
            Self::Conflict
        } else {
            Self::Error(status.message)
        }
    }
}

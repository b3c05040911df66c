//! Every reason for which the controller evicts a pod.

use super::{Event, PodRef};

#[derive(Clone, Debug)]
pub struct Eviction {
    pub pod: PodRef,
    pub cause: EvictionCause,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EvictionCause {
    /// The pod makes room for this preemptor on this node.
    Preempted(PodRef, String),
    DriverUpgrade,
    MigRefused,
    IntervalRefused,
    NoAllocation,
    NodeUnavailable,
    /// The text says which limit was not turned into a claim.
    MissedByWebhook(String),
}

/// The API server's answer to an eviction.
#[derive(Debug, PartialEq, Eq)]
pub enum Evicted {
    Yes,
    /// A PodDisruptionBudget does not allow it now, as the API server words it.
    Protected(String),
}

impl Eviction {
    /// The event that the pod gets once it has been evicted.
    pub fn event(&self) -> Event {
        use EvictionCause::*;
        let moved = |why| format!("evicted, so that it can be placed elsewhere: {why}");
        let (reason, message) = match &self.cause {
            // The preemptor's name could tell one tenant of another's work.
            Preempted(PodRef { uid, .. }, node) => (
                "Preempted",
                format!("preempted on node {node} by a pod of higher priority, with the UID {uid}"),
            ),
            DriverUpgrade => (
                "DriverUpgrade",
                "evicted, so that the node's NVIDIA driver can be replaced".into(),
            ),
            MigRefused => ("MIGRefused", moved("its GPU refused a MIG change")),
            IntervalRefused => (
                "IntervalRefused",
                moved("its GPU refused the time-slice interval"),
            ),
            NoAllocation => ("Displaced", moved("its node has no GPUs for it")),
            MissedByWebhook(why) => (
                "MissedByWebhook",
                format!("evicted, so that its controller replaces it: {why}"),
            ),
            NodeUnavailable => ("NodeUnavailable", moved("its node cannot prepare GPUs")),
        };
        Event::warning(self.pod.clone(), reason, message)
    }
}

//! Every reason for which the controller evicts a pod.

use super::key::PodRef;

#[derive(Clone, Debug)]
pub struct Eviction {
    pub pod: PodRef,
    pub cause: EvictionCause,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EvictionCause {
    Preempted {
        by: PodRef,
        node: String,
    },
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

impl EvictionCause {
    /// The reason and the message of the event that an evicted pod gets.
    pub fn event(&self) -> (&'static str, String) {
        let moved = |why| format!("evicted, so that it can be placed elsewhere: {why}");
        match self {
            // The preemptor's name could tell one tenant of another's work.
            Self::Preempted { by, node } => (
                "Preempted",
                format!(
                    "preempted on node {node} by a pod of higher priority, with the UID {}",
                    by.uid
                ),
            ),
            Self::DriverUpgrade => (
                "DriverUpgrade",
                "evicted, so that the node's NVIDIA driver can be replaced".into(),
            ),
            Self::MigRefused => ("MIGRefused", moved("its GPU refused a MIG change")),
            Self::IntervalRefused => (
                "IntervalRefused",
                moved("its GPU refused the time-slice interval"),
            ),
            Self::NoAllocation => ("Displaced", moved("its node has no GPUs for it")),
            Self::MissedByWebhook(why) => (
                "MissedByWebhook",
                format!("evicted, so that its controller replaces it: {why}"),
            ),
            Self::NodeUnavailable => ("NodeUnavailable", moved("its node cannot prepare GPUs")),
        }
    }
}

//! Every reason for which the controller evicts a pod, and the budgets that may forbid it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use aliquot_api::IDLE_RECLAIMED;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;

use super::labels::Selector;
use super::{Event, PodRef};

#[derive(Clone, Debug, derive_new::new)]
pub struct Eviction {
    pub pod: PodRef,
    pub cause: EvictionCause,
    /// Every copy shares this, so that it reaches a write that is waiting its turn.
    #[new(default)]
    is_cancelled: Arc<AtomicBool>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EvictionCause {
    /// The pod makes room for this preemptor on this node.
    Preempted(PodRef, String),
    /// The same, because the pod is idle.
    IdleReclaimed(PodRef, String),
    DriverUpgrade,
    MigRefused,
    IntervalRefused,
    NoAllocation,
    NodeUnavailable,
    /// The text says which limit was not turned into a claim.
    MissedByWebhook(String),
}

impl EvictionCause {
    /// Whether the eviction is part of a preemptor's plan.
    pub fn makes_room(&self) -> bool {
        matches!(self, Self::Preempted(..) | Self::IdleReclaimed(..))
    }
}

/// The API server's answer to an eviction.
#[derive(Debug, PartialEq, Eq)]
pub enum Evicted {
    Yes,
    /// A PodDisruptionBudget does not allow it now, as the API server words it.
    Protected(String),
    /// The eviction was cancelled before it was sent.
    Cancelled,
}

impl Eviction {
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
    }

    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::Relaxed)
    }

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
            IdleReclaimed(PodRef { uid, .. }, node) => (
                IDLE_RECLAIMED,
                format!(
                    "evicted from node {node}, because its GPUs were idle for their idleTimeout \
                     and the pod with the UID {uid} was waiting for the room"
                ),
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

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DisruptionBudget {
    /// `None` covers no pod, and an empty selector covers all of the namespace's.
    pub pods: Option<Selector>,
    /// How many of them may be evicted now.
    pub allowed: usize,
    pub is_managed_by_helm: bool,
}

impl From<PodDisruptionBudget> for DisruptionBudget {
    fn from(budget: PodDisruptionBudget) -> Self {
        // The API server allows no eviction until the status has caught up with the spec.
        let current = |seen: Option<i64>| seen >= budget.metadata.generation;
        let status = (budget.status).filter(|status| current(status.observed_generation));
        let allowed = status.and_then(|status| status.disruptions_allowed?.try_into().ok());
        let manager =
            (budget.metadata.labels.as_ref()).and_then(|it| it.get("app.kubernetes.io/managed-by"));
        Self {
            pods: (budget.spec.and_then(|spec| spec.selector)).map(Selector::from),
            is_managed_by_helm: manager.is_some_and(|it| it == "Helm"),
            allowed: allowed.unwrap_or(0),
        }
    }
}

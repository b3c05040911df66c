//! What a pod's scheduler has said of it.

use k8s_openapi::api::core::v1::PodCondition;

/// With these words kube-scheduler says that it came before the pod's claims were made or allocated.
const TOO_EARLY: [&str; 4] = [
    "cannot allocate all claims",
    "deallocation of ResourceClaim completed",
    "ResourceClaim not created yet",
    "waiting for ephemeral volume controller",
];

/// The scheduler's last attempt at a pod. It stays in the pod's status during the next one, so it
/// never shows that no binding is under way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Attempt {
    #[default]
    Untried,
    /// The scheduler waits for the pod's claims to be made or allocated.
    TooEarly,
    /// The scheduler found no node, for some other reason.
    Unschedulable,
    /// The scheduler met an error, perhaps while it was binding the pod.
    Failed,
    Bound,
}

impl Attempt {
    /// Reads the `PodScheduled` condition of a pod that is not bound.
    pub fn of(condition: Option<&PodCondition>) -> Self {
        let Some(condition) = condition.filter(|condition| condition.status == "False") else {
            return Self::Untried;
        };
        let message = condition.message.as_deref().unwrap_or_default();
        match condition.reason.as_deref() {
            // The API server writes this one, and leaves it when the last gate is lifted.
            Some("SchedulingGated") => Self::Untried,
            Some("SchedulerError") => Self::Failed,
            _ if TOO_EARLY.iter().any(|words| message.contains(words)) => Self::TooEarly,
            _ => Self::Unschedulable,
        }
    }
}

//! What Aliquot tells people: the condition that says why a pod waits, and events.

use kube::runtime::events::EventType;
use strum::{Display, VariantArray};

use super::PodRef;

#[derive(Clone, Debug, PartialEq, Eq, derive_new::new)]
pub struct Condition {
    pub allocated: bool,
    pub reason: String,
    pub message: String,
}

impl Condition {
    /// The event that a pod gets when this condition's reason is new.
    pub fn event(&self, pod: PodRef) -> Event {
        let mut event = Event::warning(pod, &self.reason, self.message.clone());
        if self.allocated {
            event.type_ = EventType::Normal;
        }
        event
    }
}

/// Why a pod waits. The variants' names are documented, and appear in conditions and metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, VariantArray)]
pub enum Reason {
    InvalidClaim,
    NoRoom,
    Preempting,
    NodeRejected,
    PluginUnavailable,
    NoScheduler,
    WrongNode,
    OverBudget,
    OverQuota,
    InvalidBudget,
    CountingBudgets,
    NotEntitled,
    OverClassMaximum,
}

#[derive(Clone, Debug, derive_new::new)]
pub struct Event {
    pub about: Subject,
    pub type_: EventType,
    pub reason: String,
    pub message: String,
}

#[derive(Clone, Debug)]
pub enum Subject {
    Pod(PodRef),
    Node(String),
}

impl Event {
    pub fn warning(pod: PodRef, reason: impl ToString, message: String) -> Self {
        let (about, reason) = (Subject::Pod(pod), reason.to_string());
        Self::new(about, EventType::Warning, reason, message)
    }
}

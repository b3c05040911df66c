//! The condition that Aliquot sets on a pod, to tell its owner why it waits.

use std::fmt;

use kube::runtime::events::EventType;

use super::{Event, PodRef};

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
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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

impl Reason {
    pub const ALL: [Self; 13] = [
        Self::InvalidClaim,
        Self::NoRoom,
        Self::Preempting,
        Self::NodeRejected,
        Self::PluginUnavailable,
        Self::NoScheduler,
        Self::WrongNode,
        Self::OverBudget,
        Self::OverQuota,
        Self::InvalidBudget,
        Self::CountingBudgets,
        Self::NotEntitled,
        Self::OverClassMaximum,
    ];
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

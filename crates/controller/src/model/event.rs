use kube::runtime::events::EventType;

use super::PodRef;

#[derive(Clone, Debug)]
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
        Self {
            about: Subject::Pod(pod),
            type_: EventType::Warning,
            reason: reason.to_string(),
            message,
        }
    }
}

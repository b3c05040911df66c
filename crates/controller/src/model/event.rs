use kube::runtime::events::EventType;

use super::PodRef;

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

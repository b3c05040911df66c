use aliquot_api::DRIVER;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::Client;
use kube::runtime::events::{Event, EventType, Recorder, Reporter};

use super::Writer;
use crate::objects::PodRef;

/// The longest note that an event may have, in bytes.
const MAX_NOTE: usize = 1024;

/// An event.
#[derive(Clone, Debug)]
pub struct News {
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

pub fn recorder(client: Client, identity: &str) -> Recorder {
    let reporter = Reporter {
        controller: DRIVER.into(),
        instance: Some(identity.into()),
    };
    Recorder::new(client, reporter)
}

/// As much of `message` as an event can hold.
pub fn note(message: &str) -> String {
    message[..message.floor_char_boundary(MAX_NOTE)].to_owned()
}

impl Writer {
    /// Nothing depends on an event, and a namespace that is being deleted takes none.
    pub(super) async fn tell(&self, news: News) {
        let (kind, namespace, name, uid) = match news.about {
            Subject::Pod(PodRef { key, uid }) => ("Pod", Some(key.namespace), key.name, uid),
            // `kubectl describe node` looks for the name in place of the UID.
            Subject::Node(name) => ("Node", None, name.clone(), name),
        };
        let regarding = ObjectReference {
            api_version: Some("v1".into()),
            kind: Some(kind.into()),
            namespace,
            name: Some(name.clone()),
            uid: Some(uid),
            ..ObjectReference::default()
        };
        let event = Event {
            type_: news.type_,
            reason: news.reason,
            note: Some(note(&news.message)),
            action: "Allocate".into(),
            secondary: None,
        };
        let publish = self.recorder.publish(&event, &regarding);
        match tokio::time::timeout(super::TIMEOUT, publish).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => tracing::warn!(kind, name, %error, "cannot record event"),
            Err(error) => tracing::warn!(kind, name, %error, "cannot record event"),
        }
    }
}

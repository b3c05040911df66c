use std::time::Duration;

use aliquot_api::DRIVER;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::Client;
use kube::runtime::events::{self, Recorder, Reporter};

use crate::model::{Event, PodRef, Subject};

/// How long the API server gets to answer any write.
pub(super) const TIMEOUT: Duration = Duration::from_secs(10);

/// The longest note that an event may have, in bytes.
const MAX_NOTE: usize = 1024;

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

/// Nothing depends on an event, and a namespace that is being deleted takes none.
pub(super) async fn record(recorder: &Recorder, event: Event) {
    let (kind, namespace, name, uid) = match event.about {
        Subject::Pod(PodRef { key, uid }) => (
            "Pod",
            Some(key.namespace.to_string()),
            key.name.to_string(),
            uid,
        ),
        // `kubectl describe node` looks for the name in place of the UID.
        Subject::Node(name) => ("Node", None, name.clone(), name),
    };
    let regarding = ObjectReference {
        api_version: Some("v1".into()),
        kind: Some(kind.into()),
        namespace,
        name: Some(name),
        uid: Some(uid),
        ..ObjectReference::default()
    };
    let event = events::Event {
        type_: event.type_,
        reason: event.reason,
        note: Some(note(&event.message)),
        action: "Allocate".into(),
        secondary: None,
    };

    let published = tokio::time::timeout(TIMEOUT, recorder.publish(&event, &regarding)).await;
    if let Err(error) = published.unwrap_or_else(|late| Err(kube::Error::Service(late.into()))) {
        tracing::warn!(kind, name = regarding.name, %error, "cannot record event");
    }
}

use std::time::Duration;

use aliquot_api::DRIVER;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::Client;
use kube::runtime::events::{self, Recorder, Reporter};

use crate::model::{Event, Key, PodRef, Subject};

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

/// A failure is only logged. Nothing depends on an event, and a namespace that is being deleted
/// takes none.
pub async fn record(recorder: &Recorder, action: &str, event: Event) {
    let (kind, key, uid) = match event.about {
        Subject::Pod(PodRef { key, uid }) => ("Pod", key, uid),
        // `kubectl describe node` looks for the name in place of the UID.
        Subject::Node(name) => ("Node", Key::new("", &name), name),
    };
    let regarding = ObjectReference {
        api_version: Some("v1".into()),
        kind: Some(kind.into()),
        namespace: Some(key.namespace.to_string()).filter(|it| !it.is_empty()),
        name: Some(key.name.to_string()),
        uid: Some(uid),
        ..ObjectReference::default()
    };
    let event = events::Event {
        type_: event.type_,
        reason: event.reason,
        note: Some(event.message[..event.message.floor_char_boundary(MAX_NOTE)].into()),
        action: action.into(),
        secondary: None,
    };

    let published = tokio::time::timeout(TIMEOUT, recorder.publish(&event, &regarding)).await;
    if let Err(error) = published.unwrap_or_else(|late| Err(kube::Error::Service(late.into()))) {
        tracing::warn!(kind, name = regarding.name, %error, "cannot record event");
    }
}

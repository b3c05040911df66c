//! Makes the claim that each admitted pod names.
//!
//! Only admitted pods are watched, and only while they are pending. The pod owns its claim, so
//! Kubernetes deletes that when the pod finishes or goes, as it does one from a template.

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use aliquot_api::Guarded;
use aliquot_dialect::{ADMITTED_LABEL, CLAIM_ALIAS, Dialects, InvalidPod, recorded_classes};
use anyhow::anyhow;
use futures::StreamExt;
use futures::future::select_all;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaim};
use k8s_openapi::jiff::Timestamp;
use kube::api::PostParams;
use kube::runtime::controller::{self, Action, Controller};
use kube::runtime::events::Recorder;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::watcher;
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::json;
use tracing::{info, warn};

use super::cluster::mirror;
use crate::io::{record, recorder};
use crate::model::{Class, Event, GENERATED, Key, ORIGIN, Origin, PodRef};

/// Enough to keep up with the workload controllers, whose pods these are.
const MAX_IN_FLIGHT: u16 = 16;

/// How soon a claim is made again, if it is deleted while its pod waits.
const RECHECK: Duration = Duration::from_secs(300);

/// A failure is tried again after a quarter of the pod's age, within these bounds.
const SOONEST_RETRY: Duration = Duration::from_secs(1);
const LATEST_RETRY: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Refused(#[from] InvalidPod),
    #[error("the pod asks for DeviceClass {0}, but Aliquot has no class of that name")]
    NoClass(String),
    #[error("{0}")]
    Api(String),
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        Self::Api(match error {
            kube::Error::Api(status) => status.message,
            other => other.to_string(),
        })
    }
}

struct Maker {
    client: Client,
    dialects: Arc<Dialects>,
    classes: Store<DeviceClass>,
    recorder: Recorder,
}

/// Runs until its watch ends.
pub async fn make_claims(client: Client, dialects: Arc<Dialects>, identity: &str) -> anyhow::Error {
    let admitted = watcher::Config::default().labels(ADMITTED_LABEL);
    let pending = admitted.fields("status.phase=Pending");
    let mut watches = Vec::new();
    let classes = mirror(&client, &mut watches);
    let maker = Maker {
        classes: classes.clone(),
        recorder: recorder(client.clone(), identity),
        client: client.clone(),
        dialects,
    };
    let making = Controller::new(Api::all(client), pending)
        .with_config(controller::Config::default().concurrency(MAX_IN_FLIGHT))
        .run(reconcile, retry, Arc::new(maker))
        .for_each(|outcome| {
            if let Err(controller::Error::QueueError(error)) = outcome {
                warn!(kind = "Pod", %error, "watch failed");
            }
            ready(())
        });
    let making = async {
        if classes.wait_until_ready().await.is_ok() {
            making.await;
        }
    };
    tokio::select! {
        () = making => anyhow!("the watch of admitted pods has ended"),
        _ = select_all(watches) => anyhow!("the watch of classes has ended"),
    }
}

async fn reconcile(pod: Arc<Guarded<Pod>>, maker: Arc<Maker>) -> Result<Action, Error> {
    let Ok(pod) = &pod.0 else {
        return Ok(Action::await_change());
    };
    let Err(error) = maker.make(pod).await else {
        return Ok(Action::requeue(RECHECK));
    };
    let pod = PodRef::new(&Key::of(&pod.metadata), &pod.uid().unwrap_or_default());
    // Kubernetes gives this reason when it cannot make a claim from a template.
    let reason = "FailedResourceClaimCreation";
    let event = Event::warning(pod, reason, error.to_string());
    record(&maker.recorder, "CreateClaim", event).await;
    Err(error)
}

fn retry(pod: Arc<Guarded<Pod>>, error: &Error, _: Arc<Maker>) -> Action {
    warn!(namespace = pod.namespace(), pod = pod.name_any(), %error, "cannot make claim");
    let created = pod.creation_timestamp().map(|time| time.0);
    let age = Timestamp::now().duration_since(created.unwrap_or_default());
    Action::requeue((age.unsigned_abs() / 4).clamp(SOONEST_RETRY, LATEST_RETRY))
}

impl Maker {
    async fn make(&self, pod: &Pod) -> Result<(), Error> {
        if pod.meta().deletion_timestamp.is_some() {
            return Ok(());
        }
        let written = json!(pod);
        let Some(owed) = self.dialects.owed(&written)? else {
            return Ok(());
        };
        let namespace = pod.namespace().unwrap_or_default();
        let claims = Api::<ResourceClaim>::namespaced(self.client.clone(), &namespace);
        // Creating it blindly would charge the namespace's quota a second time.
        if claims.get_metadata_opt(&owed.name).await?.is_some() {
            return Ok(());
        }
        // A forged record must not get its pod a claim on another driver's devices.
        for class in recorded_classes(&written).values() {
            let found = self.classes.get(&ObjectRef::new(class.name()));
            if !found.is_some_and(|found| Class::from(DeviceClass::clone(&found)).is_ours()) {
                return Err(Error::NoClass(class.name().into()));
            }
        }
        let origin = json!(Origin::new(pod, owed.resources)).to_string();
        let metadata = json!({
            "name": owed.name,
            "annotations": {GENERATED: CLAIM_ALIAS, ORIGIN: origin},
            "ownerReferences": [pod.controller_owner_ref(&())],
        });
        let claim = serde_json::from_value(json!({"metadata": metadata, "spec": owed.spec}));
        let claim = claim.expect("a translation is a claim");
        claims.create(&PostParams::default(), &claim).await?;
        let (pod, claim) = (pod.name_any(), owed.name);
        info!(namespace, pod, claim, "made claim");
        Ok(())
    }
}

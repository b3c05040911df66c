use aliquot_api::{CONDITION, GrantId};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::{Patch, PatchParams};
use kube::runtime::events::EventType;
use serde_json::{Value, json};

use super::{News, Subject, Writer};
use crate::objects::{PodClaim, PodRef, Verdict};

/// The MPS daemons' disruption budget leaves out the pods that have this label.
pub const DRAINABLE_LABEL: &str = "aliquot.dev/drainable";

/// The annotation of a pod that got its GPUs only after it was bound.
pub(super) const LATE_GRANT: &str = "aliquot.dev/grant";

impl Writer {
    /// An event is gone after an hour. The condition lasts for as long as the pod waits.
    pub(super) async fn report(
        &self,
        pod: &PodRef,
        verdict: &Verdict,
        new_reason: bool,
    ) -> kube::Result<()> {
        let Verdict {
            allocated,
            reason,
            message,
        } = verdict;
        let mut condition = json!({
            "type": CONDITION,
            "status": if *allocated { "True" } else { "False" },
            "reason": reason,
            "message": message,
        });
        if new_reason {
            condition["lastTransitionTime"] = json!(Time(Timestamp::now()));
        }
        self.add_status(pod, json!({"conditions": [condition]}))
            .await?;
        if !new_reason {
            return Ok(());
        }

        let news = News {
            about: Subject::Pod(pod.clone()),
            type_: if *allocated {
                EventType::Normal
            } else {
                EventType::Warning
            },
            reason: reason.clone(),
            message: message.clone(),
        };
        self.tell(news).await;
        Ok(())
    }

    pub(super) async fn nominate(&self, pod: &PodRef, node: Option<&str>) -> kube::Result<()> {
        self.add_status(pod, json!({"nominatedNodeName": node}))
            .await
    }

    pub(super) async fn name_claims(&self, pod: &PodRef, claims: &[PodClaim]) -> kube::Result<()> {
        let entry =
            |claim: &PodClaim| json!({"name": claim.alias, "resourceClaimName": claim.name});
        let entries = Value::from_iter(claims.iter().map(entry));
        self.add_status(pod, json!({"resourceClaimStatuses": entries}))
            .await
    }

    /// Any change to a pod makes its kubelet try it again at once.
    pub(super) async fn wake_kubelet(&self, pod: &PodRef, grant: &GrantId) -> kube::Result<()> {
        self.annotate(pod, json!({LATE_GRANT: grant})).await
    }

    pub(super) async fn wake_kubelet_again(&self, pod: &PodRef) -> kube::Result<()> {
        let now = Time(Timestamp::now());
        self.annotate(pod, json!({"aliquot.dev/plugin-returned": now}))
            .await
    }

    pub(super) async fn annotate(&self, pod: &PodRef, annotations: Value) -> kube::Result<()> {
        self.add_metadata(pod, "annotations", annotations).await
    }

    pub(super) async fn label_drainable(&self, pod: &PodRef, is_so: bool) -> kube::Result<()> {
        let labels = json!({DRAINABLE_LABEL: is_so.then_some("true")});
        self.add_metadata(pod, "labels", labels).await
    }

    async fn add_metadata(&self, pod: &PodRef, field: &str, entries: Value) -> kube::Result<()> {
        let patch = json!({"metadata": {"uid": pod.uid, field: entries}});
        let (pods, params) = (self.pods(pod), PatchParams::default());
        pods.patch_metadata(&pod.key.name, &params, &Patch::Merge(patch))
            .await?;
        Ok(())
    }

    /// Lists are merged, entry by entry.
    async fn add_status(&self, pod: &PodRef, status: Value) -> kube::Result<()> {
        let patch = json!({"metadata": {"uid": pod.uid}, "status": status});
        let (pods, params) = (self.pods(pod), PatchParams::default());
        pods.patch_status(&pod.key.name, &params, &Patch::Strategic(patch))
            .await?;
        Ok(())
    }

    fn pods(&self, pod: &PodRef) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &pod.key.namespace)
    }
}

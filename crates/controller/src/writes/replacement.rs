//! Reads what a bound pod once asked for. The controller keeps that only while a pod waits.

use std::collections::HashMap;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::api::ListParams;
use kube::{Api, ResourceExt};

use super::Writer;
use super::pod::LATE_GRANT;
use crate::objects::{Claim, Key, Pod, PodRef};

/// The controllers that replace a pod which is still terminating. A StatefulSet never does, and a Job
/// does under only one of its policies.
const PROMPT_OWNERS: [&str; 2] = ["ReplicaSet", "ReplicationController"];

/// A pod and its claims as they would be if they were made again: not bound, and not allocated.
pub struct Replacement {
    pub pod: Pod,
    pub claims: HashMap<Key, Claim>,
    /// It is made without a wait for the old pod to end.
    pub comes_at_once: bool,
}

impl Replacement {
    pub fn new(mut pod: core::Pod, claims: Vec<ResourceClaim>) -> Self {
        // A pod that was bound before it was allocated has its node from its template.
        if !pod.annotations().contains_key(LATE_GRANT) {
            pod.spec.get_or_insert_default().node_name = None;
        }
        let claims = claims.into_iter().map(|mut claim| {
            claim.status = None;
            (Key::of(&claim.metadata), claim.into())
        });
        let comes_at_once = (pod.owner_references().iter())
            .any(|owner| owner.controller == Some(true) && PROMPT_OWNERS.contains(&&*owner.kind));
        Self {
            comes_at_once,
            pod: pod.into(),
            claims: claims.collect(),
        }
    }
}

impl Writer {
    /// `None` if the pod is gone.
    pub(super) async fn read_replacement(
        &self,
        PodRef { key, .. }: &PodRef,
        claims: &[Key],
    ) -> kube::Result<Option<Box<Replacement>>> {
        let api = Api::<ResourceClaim>::namespaced(self.client.clone(), &key.namespace);
        let mut read = Vec::new();
        for claim in claims {
            read.push(api.get(&claim.name).await?);
        }
        // The controller's role lets it list pods, but not get one.
        let named = ListParams::default().fields(&format!("metadata.name={}", key.name));
        let pods = Api::<core::Pod>::namespaced(self.client.clone(), &key.namespace);
        let pod = pods.list(&named).await?.items.pop();
        Ok(pod.map(|pod| Box::new(Replacement::new(pod, read))))
    }
}

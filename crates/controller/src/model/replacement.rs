use std::collections::HashMap;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::ResourceExt;

use super::{Claim, Key, Pod};

/// The annotation of a pod that got its GPUs only after it was bound.
pub const LATE_GRANT: &str = "aliquot.dev/grant";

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

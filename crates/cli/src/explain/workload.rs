//! The state of a workload's pods, and which of them most needs explaining.

use std::fmt;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde::Serialize;

use crate::output::count;
use crate::pods;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Workload {
    kind: &'static str,
    name: String,
    /// The counts leave out the pods that are being deleted.
    running: usize,
    pending: usize,
    ended: usize,
    /// How many more pods it should have.
    pub missing: usize,
    /// Why Kubernetes could not create them.
    pub failure: Option<String>,
}

impl Workload {
    pub fn new(kind: &'static str, object: &DynamicObject, pods: &[Pod]) -> Self {
        let staying = Vec::from_iter(pods.iter().filter(|pod| !is_deleted(pod)));
        let in_phase = |phase| (staying.iter().filter(|pod| pods::phase(pod) == phase)).count();
        let (running, pending) = (in_phase("Running"), in_phase("Pending"));
        let (spec, status) = (&object.data["spec"], &object.data["status"]);
        let wanted = (spec["replicas"].as_u64()).or(status["desiredNumberScheduled"].as_u64());
        let wanted = wanted.and_then(|wanted| usize::try_from(wanted).ok());
        // A Deployment has no event of its own for this, since its ReplicaSet creates the pods.
        let mut conditions = status["conditions"].as_array().into_iter().flatten();
        let failure = conditions.find(|condition| condition["type"] == "ReplicaFailure");
        Self {
            kind,
            name: object.name_any(),
            running,
            pending,
            ended: staying.len() - running - pending,
            missing: wanted.unwrap_or(0).saturating_sub(running + pending),
            failure: failure.and_then(|failure| Some(failure["message"].as_str()?.into())),
        }
    }
}

/// Picks a waiting pod if there is one, or else a running one, and of those the newest.
pub fn most_telling(pods: Vec<Pod>) -> Option<Pod> {
    pods.into_iter().max_by_key(|pod| {
        let phase = pods::phase(pod);
        let rank = (!is_deleted(pod), phase == "Pending", phase == "Running");
        (rank, pod.creation_timestamp())
    })
}

fn is_deleted(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_some()
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, name, .. } = self;
        let all = count(self.running + self.pending + self.missing, "pod");
        write!(f, "{kind} {name} has {} of {all} running", self.running)?;
        let others = [
            (self.pending, "pending"),
            (self.missing, "not created"),
            (self.ended, "ended"),
        ];
        for (number, state) in others.into_iter().filter(|(number, _)| *number > 0) {
            write!(f, ", {number} {state}")?;
        }
        match &self.failure {
            Some(failure) => write!(f, ". Kubernetes cannot create more: {failure}"),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn its_pods_are_counted_and_one_that_waits_is_explained() {
        let pod = |name, phase, deleted: Option<&str>| {
            let metadata = json!({"name": name, "deletionTimestamp": deleted});
            from_value(json!({"metadata": metadata, "status": {"phase": phase}})).unwrap()
        };
        let pods: Vec<Pod> = vec![
            pod("waits", "Pending", None),
            pod("goes", "Pending", Some("2020-01-01T00:00:00Z")),
            pod("runs", "Running", None),
            pod("evicted", "Failed", None),
        ];
        let refused = json!({"type": "ReplicaFailure", "message": "exceeded quota"});
        let deployment = json!({
            "metadata": {"name": "web"}, "spec": {"replicas": 4}, "status": {"conditions": [refused]},
        });
        assert_eq!(
            Workload::new("Deployment", &from_value(deployment).unwrap(), &pods).to_string(),
            "Deployment web has 1 of 4 pods running, 1 pending, 2 not created, 1 ended. \
             Kubernetes cannot create more: exceeded quota"
        );
        assert_eq!(most_telling(pods).unwrap().name_any(), "waits");
    }
}

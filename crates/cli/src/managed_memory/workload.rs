//! The kinds of workload that can be rolled, and how far one has got.

use std::fmt;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::{Api, Client};
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Deployment,
    StatefulSet,
    DaemonSet,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Workload {
    namespace: String,
    kind: Kind,
    pub name: String,
}

#[derive(Debug, PartialEq)]
pub enum Progress {
    Done,
    Rolling {
        updated: u64,
        available: u64,
        wanted: u64,
    },
    /// The workload's update strategy keeps a new template from replacing every pod.
    Held(&'static str),
}

impl Workload {
    pub fn new(namespace: &str, owner: &OwnerReference) -> Option<Self> {
        let kind = match (owner.api_version.as_str(), owner.kind.as_str()) {
            ("apps/v1", "Deployment") => Kind::Deployment,
            ("apps/v1", "StatefulSet") => Kind::StatefulSet,
            ("apps/v1", "DaemonSet") => Kind::DaemonSet,
            _ => return None,
        };
        Some(Self {
            namespace: namespace.into(),
            kind,
            name: owner.name.clone(),
        })
    }

    pub fn api(&self, client: &Client) -> Api<DynamicObject> {
        let kind = GroupVersionKind::gvk("apps", "v1", &format!("{:?}", self.kind));
        Api::namespaced_with(
            client.clone(),
            &self.namespace,
            &ApiResource::from_gvk(&kind),
        )
    }

    pub fn progress(&self, object: &DynamicObject) -> Progress {
        progress(self.kind, object.metadata.generation, &object.data)
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}/{}", self.kind, self.namespace, self.name)
    }
}

fn progress(kind: Kind, generation: Option<i64>, object: &Value) -> Progress {
    let (spec, status) = (&object["spec"], &object["status"]);
    let strategy = &spec["updateStrategy"];
    if spec["paused"] == true {
        return Progress::Held("it is paused");
    } else if strategy["type"] == "OnDelete" {
        return Progress::Held("its update strategy is OnDelete");
    } else if strategy["rollingUpdate"]["partition"].as_u64() > Some(0) {
        return Progress::Held("its update has a partition");
    }
    let [wanted, all, updated, available] = match kind {
        Kind::Deployment | Kind::StatefulSet => [
            &spec["replicas"],
            &status["replicas"],
            &status["updatedReplicas"],
            &status["availableReplicas"],
        ],
        Kind::DaemonSet => [
            &status["desiredNumberScheduled"],
            &status["currentNumberScheduled"],
            &status["updatedNumberScheduled"],
            &status["numberAvailable"],
        ],
    }
    .map(|count| count.as_u64().unwrap_or(0));
    // Until its controller has seen the change, the counts are those of the last rollout.
    let is_seen = status["observedGeneration"].as_i64() >= generation;
    if is_seen && [all, updated, available] == [wanted; 3] {
        return Progress::Done;
    }
    Progress::Rolling {
        updated: if is_seen { updated } else { 0 },
        available,
        wanted,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_rollout_is_done_when_only_new_and_available_pods_are_left() {
        let is_done = |observed, all, updated, available| {
            let status = json!({"observedGeneration": observed, "replicas": all,
                "updatedReplicas": updated, "availableReplicas": available});
            let object = json!({"spec": {"replicas": 2}, "status": status});
            progress(Kind::Deployment, Some(5), &object) == Progress::Done
        };
        assert!(is_done(5, 2, 2, 2));
        assert!(!is_done(4, 2, 2, 2));
        assert!(!is_done(5, 3, 2, 2));
        assert!(!is_done(5, 2, 1, 2));
        assert!(!is_done(5, 2, 2, 1));
    }

    #[test]
    fn a_workload_that_would_never_finish_is_held() {
        for spec in [
            json!({"paused": true}),
            json!({"updateStrategy": {"type": "OnDelete"}}),
            json!({"updateStrategy": {"rollingUpdate": {"partition": 1}}}),
        ] {
            let progress = progress(Kind::StatefulSet, Some(1), &json!({"spec": spec}));
            assert!(matches!(progress, Progress::Held(_)), "{spec}");
        }
    }
}

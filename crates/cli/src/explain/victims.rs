//! The pods that a preemptor waits for. Its condition names none, since they may be another
//! tenant's, so they are looked up with the user's own rights.

use aliquot_api::IDLE_RECLAIMED;
use k8s_openapi::api::core::v1::{Event, Pod};
use k8s_openapi::jiff::Timestamp;
use kube::api::ListParams;
use kube::{Client, ResourceExt};

use crate::output::age;
use crate::{lists, pods};

/// A sentence for each pod that has yet to leave the node where room is being made for `pod`.
pub async fn find(client: &Client, pod: &Pod) -> Vec<String> {
    let nominated = || pod.status.as_ref()?.nominated_node_name.as_deref();
    let Some(node) = pods::node(pod).or_else(nominated) else {
        return Vec::new();
    };
    let params = ListParams::default().fields(&format!("spec.nodeName={node}"));
    if let Ok(all) = lists::whole::<Pod>(client, None, params.clone()).await {
        return describe(client, None, &all).await;
    }
    let namespace = Some(client.default_namespace());
    let own = lists::whole::<Pod>(client, namespace, params).await;
    let own = describe(client, namespace, &own.unwrap_or_default()).await;
    let others = "An admin's kubectl aliquot explain names those that are in other namespaces";
    [own, vec![others.into()]].concat()
}

/// Only its event says that a pod was evicted for being idle.
async fn describe(client: &Client, namespace: Option<&str>, pods: &[Pod]) -> Vec<String> {
    let params = ListParams::default().fields(&format!("reason={IDLE_RECLAIMED}"));
    let events = lists::whole::<Event>(client, namespace, params).await;
    let idle = Vec::from_iter(events.iter().flatten().map(|it| &it.involved_object.uid));
    let describe = |pod: &Pod| leaving(pod, idle.contains(&&pod.metadata.uid));
    pods.iter().filter_map(describe).collect()
}

fn leaving(pod: &Pod, was_idle: bool) -> Option<String> {
    // A pod's deletion timestamp is the end of its grace period.
    let due = pod.metadata.deletion_timestamp.as_ref()?.0;
    if matches!(pods::phase(pod), "Succeeded" | "Failed") {
        return None;
    }
    let (namespace, name) = (pod.namespace()?, pod.name_any());
    let left = u64::try_from(due.duration_since(Timestamp::now()).as_secs());
    let when = match left {
        Ok(left) => format!("has {} of its grace period left", age(left)),
        Err(_) => format!("is {} past its grace period", age(pods::seconds_since(due))),
    };
    let why = if was_idle {
        ", which was evicted for being idle,"
    } else {
        ""
    };
    Some(format!(
        "Pod {namespace}/{name}{why} is still leaving that node, and {when}"
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_a_pod_that_is_ending_and_has_not_ended_is_waited_for() {
        let said = |due: Value, phase| {
            let metadata = json!({"namespace": "batch", "name": "a", "deletionTimestamp": due});
            let pod = json!({"metadata": metadata, "status": {"phase": phase}});
            leaving(&serde_json::from_value(pod).unwrap(), false).unwrap_or_default()
        };
        let (past, future) = ("2020-01-01T00:00:00Z", "2200-01-01T00:00:00Z");
        assert!(said(past.into(), "Running").ends_with("d past its grace period"));
        assert!(said(future.into(), "Running").starts_with("Pod batch/a is still leaving"));
        assert_eq!(said(past.into(), "Failed"), "");
        assert_eq!(said(Value::Null, "Running"), "");
    }
}

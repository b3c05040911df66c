//! The controller's replicas.

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1 as core;
use kube::Api;

use crate::cluster::{call, list};
use crate::{Node, Pod, SYSTEM_NAMESPACE, Undo, client, eventually, kubectl_line, until};

/// Of both the Deployment and the Lease.
const NAME: &str = "aliquot-controller";

/// Runs `replicas` of it until the result is dropped. That affects every node, so the caller must
/// have [leased them all](Node::lease_all).
pub fn scale(_all: &[Node], replicas: usize) -> Undo<'_> {
    let deployment = call(Api::<Deployment>::namespaced(client(), SYSTEM_NAMESPACE).get(NAME));
    let before = deployment.spec.replicas.unwrap_or(1);
    let undo = Undo::new(move || set_replicas(before.try_into().expect("not negative")));
    set_replicas(replicas);
    undo
}

pub fn replicas() -> Vec<Pod> {
    pods().iter().map(Pod::new).collect()
}

/// Waits until a replica that exists holds the Lease.
pub fn leader() -> Pod {
    let leases = Api::<Lease>::namespaced(client(), SYSTEM_NAMESPACE);
    eventually("a leader", || {
        let holder = call(leases.get(NAME)).spec?.holder_identity?;
        replicas().into_iter().find(|pod| pod.name() == holder)
    })
}

/// Has the webhook admit a pod, which is not stored.
pub fn try_webhook() -> Result<(), String> {
    let pod = "{metadata: {name: a}, spec: {containers:
        [{name: a, image: a, resources: {limits: {aliquot.dev/gpu: '1'}}}]}}";
    let pods = Api::<core::Pod>::namespaced(client(), SYSTEM_NAMESPACE);
    crate::dry_run(&pods, crate::yaml(pod)).map(drop)
}

fn set_replicas(count: usize) {
    kubectl_line(&format!(
        "scale deployment {NAME} -n {SYSTEM_NAMESPACE} --replicas={count}"
    ));
    until(&format!("{count} controllers"), || {
        let pods = pods();
        pods.len() == count && pods.iter().all(is_ready)
    });
    until("the webhook", || count == 0 || try_webhook().is_ok());
}

fn is_ready(pod: &core::Pod) -> bool {
    let statuses = pod.status.iter().flat_map(|s| &s.container_statuses);
    statuses.flatten().any(|status| status.ready)
}

fn pods() -> Vec<core::Pod> {
    let pods = Api::namespaced(client(), SYSTEM_NAMESPACE);
    list(&pods, "app.kubernetes.io/component=controller")
}

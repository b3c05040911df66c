//! Which GPUs a container gets: requests, counts, and claims that several pods name.

use std::collections::BTreeSet;

use aliquot_e2e::{Node, Pod, block_on, gpu, until};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::api::ListParams;

/// The container's GPUs, on which NVML, CUDA and `/dev` must agree.
fn visible(pod: &Pod) -> BTreeSet<String> {
    let listed = pod.listed_gpus();
    assert_eq!(listed, pod.probe().into_iter().map(|g| g.uuid).collect());
    assert_eq!(pod.sh("ls /dev/nvidia[0-9]*").lines().count(), listed.len());
    listed
}

#[test]
#[ignore = "needs a cluster"]
fn a_container_sees_exactly_the_gpus_of_its_own_request() {
    let node = Node::lease().with_gpus(2);
    let namespace = node.namespace();
    let claim = namespace.template(&[gpu("{}").named("a"), gpu("{memory: 1Gi}").named("b")]);
    let pod = (namespace.pod("pod").claim(&claim))
        .container("a", &[claim.request("a")])
        .container("b", &[claim.request("b")])
        .container("none", &[])
        .start();

    let claims = namespace.api::<ResourceClaim>();
    let claims = block_on(claims.list(&ListParams::default())).unwrap();
    let allocation = claims.items[0].status.clone().unwrap().allocation.unwrap();
    let results = allocation.devices.unwrap().results.unwrap();
    assert_eq!(results.len(), 2);
    for result in results {
        assert_eq!(result.pool, node.name());
        let named = |uuid: &String| node.gpu(uuid).device_name();
        let seen = visible(&pod.container(&result.request));
        assert_eq!(Vec::from_iter(seen.iter().map(named)), [result.device]);
    }
    assert_eq!(visible(&pod), node.granted_gpus());
    assert_eq!(pod.container("none").sh("find /dev -name 'nvidia*'"), "");
}

#[test]
#[ignore = "needs a cluster"]
fn a_count_of_shares_is_that_many_different_gpus() {
    let node = Node::lease().with_gpus(2);
    let namespace = node.namespace();
    let pod = namespace.pod("pod").gpu(gpu("{memory: 1Gi}").count(2));
    assert_eq!(visible(&pod.start()).len(), 2);
}

#[test]
#[ignore = "needs a cluster"]
fn a_pod_gets_all_of_its_claims_or_none() {
    let node = Node::lease().with_gpus(2);
    let (others, namespace) = (node.namespace(), node.namespace());
    node.leave_one_gpu(&others);

    let pod = namespace.pod("pod").gpu("{}").gpu("{}").create();
    pod.wait_for_verdict("NoRoom");
    assert_eq!(node.grants().len(), 1, "only the holder has a grant");

    others.clear();
    pod.wait_until_running();
    assert_eq!(visible(&pod).len(), 2);
}

#[test]
#[ignore = "needs a cluster"]
fn a_claim_that_several_pods_name_lasts_until_the_last_has_gone() {
    let node = Node::lease();
    let namespace = node.namespace();
    let claim = namespace.claim(&[gpu("{}")]);
    let [a, b] = ["a", "b"].map(|name| namespace.pod(name).claim(&claim).holding().create());
    let uuid = a.report().remove(0).uuid;
    assert_eq!(b.report()[0].uuid, uuid);
    assert_eq!(node.driver_gpu(&uuid).processes.len(), 2);

    a.delete();
    assert_eq!(visible(&b), [uuid].into());
    assert_eq!(node.grants().len(), 1);

    b.delete();
    until("the grant to go", || node.grants().is_empty());
    let later = namespace.pod("later").claim(&claim).start();
    assert_eq!(visible(&later), node.granted_gpus());
}

//! Choosing among the places where a share fits.

use aliquot_api::AliquotConfig;
use aliquot_e2e::{Namespace, Node, create_global, yaml};

/// Starts a pod with a small share, and returns its node and its GPU.
fn place(namespace: &Namespace<'_>, name: &str, placement: &str) -> (String, String) {
    let config = format!("{{memory: 1Gi, placement: {{{placement}}}}}");
    let pod = namespace.pod(name).gpu(&*config).holding().create();
    (pod.wait_until_bound(), pod.report().remove(0).uuid)
}

#[test]
#[ignore = "needs a cluster"]
fn the_clusters_policies_apply_unless_a_claim_has_its_own() {
    let nodes = Node::lease_all();
    let _config = create_global::<AliquotConfig>(yaml(
        "{metadata: {name: default}, spec: {placement: {node: Spread, gpu: Spread}}}",
    ));
    let namespace = Namespace::on(&nodes);
    let first = place(&namespace, "first", "");

    let packed = place(&namespace, "packed", "node: Binpack, gpu: Binpack");
    assert_eq!(packed, first);
    let beside = place(&namespace, "beside", "node: Binpack");
    assert!(beside.0 == first.0 && beside.1 != first.1, "{beside:?}");
    assert_ne!(place(&namespace, "spread", "").0, first.0);
}

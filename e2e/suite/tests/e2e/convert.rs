//! Other systems' manifests, through `kubectl aliquot convert`, as real pods.

use std::collections::BTreeSet;

use aliquot_e2e::{Namespace, Node, Pod, aliquot};
use nvidia_sim_protocol::Timeslice;

use crate::examples::apply;

/// Returns the pods, by name.
fn convert_and_apply<const N: usize>(namespace: &Namespace<'_>, name: &str) -> [Pod; N] {
    // Tests run in their package's directory.
    let ran = aliquot(&format!(
        "convert -f ../../crates/convert/tests/manifests/{name}.yaml"
    ));
    assert!(ran.succeeded, "{}", ran.stderr);
    let (_, mut pods) = apply(namespace, &ran.stdout);
    pods.sort_by(|one, other| one.name().cmp(other.name()));
    pods.try_into().ok().expect("so many pods")
}

fn gpus_are_shared_and_kept_apart(manifest: &str) {
    let node = Node::lease().with_gpus(4);
    let namespace = node.namespace();
    let [first, second, third] = convert_and_apply(&namespace, manifest);

    let sliced = first.report().remove(0).uuid;
    assert_eq!(second.report()[0].uuid, sliced);
    assert_eq!(node.gpu(&sliced).index, 1);
    assert_eq!(node.driver_gpu(&sliced).timeslice, Timeslice::Long);

    let [left, right, apart] =
        ["left", "right", "apart"].map(|c| third.container(c).report().remove(0));
    assert_eq!(left.uuid, right.uuid);
    assert_eq!(BTreeSet::from([&sliced, &left.uuid, &apart.uuid]).len(), 3);
    assert_eq!([left.mps, right.mps, apart.mps], [true, true, false]);
    assert!(left.has_percent_of(node.driver_gpu(&left.uuid).model, 50));
    assert_eq!(third.container("left").fill()[0].limit_mib(), 2048);
}

fn mig_instances_lie_on_one_gpu(manifest: &str) {
    let node = Node::lease();
    let namespace = node.namespace();
    let [pod] = convert_and_apply(&namespace, manifest);

    let [small, large] = ["small", "large"].map(|c| pod.container(c).report().remove(0));
    assert_eq!(
        [small.total_mib, large.total_mib].map(|mib| mib.div_ceil(1024)),
        [10, 40]
    );
    let instances = node
        .driver()
        .gpus
        .into_iter()
        .map(|gpu| gpu.mig.instances.len());
    assert_eq!(Vec::from_iter(instances.filter(|count| *count > 0)), [2]);
}

#[test]
#[ignore = "needs a cluster"]
fn nvidias_current_manifests_run() {
    gpus_are_shared_and_kept_apart("current");
}

#[test]
#[ignore = "needs a cluster"]
fn nvidias_classic_manifests_run() {
    gpus_are_shared_and_kept_apart("classic");
}

#[test]
#[ignore = "needs a cluster"]
fn nvidias_current_mig_manifests_run() {
    mig_instances_lie_on_one_gpu("current-mig");
}

#[test]
#[ignore = "needs a cluster"]
fn nvidias_classic_mig_manifests_run() {
    mig_instances_lie_on_one_gpu("classic-mig");
}

#[test]
#[ignore = "needs a cluster"]
fn hamis_and_kais_manifests_get_their_count_and_size() {
    let node = Node::lease().with_gpus(2);
    let namespace = node.namespace();
    let [pod] = convert_and_apply(&namespace, "hami");
    assert_eq!(
        Vec::from_iter(pod.report().iter().map(|gpu| gpu.total_mib)),
        [3000, 3000]
    );
    namespace.clear();

    let [pod] = convert_and_apply(&namespace, "kai");
    let share = pod.report().remove(0);
    let card = node.gpu(&share.uuid).bookable_memory;
    assert_eq!(share.total_mib, card.as_mib() / 4);
    assert_eq!(pod.sh("echo $GPU_PORTION").trim(), "0.25");
}

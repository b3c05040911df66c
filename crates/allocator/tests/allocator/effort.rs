//! No query takes long, whatever the pod requests.

use aliquot_allocator::{Cluster, NoFit, Node, Pod};
use aliquot_api::{GpuUuid, Measure};
use serde_json::json;

use crate::cluster::{cluster, gpus, n_gpus, node, one_gpu, pod, selecting, server};

/// Nodes of eight GPUs, each with a UUID of its own such as `GPU-3-7`.
fn fleet(nodes: usize) -> Cluster {
    cluster((0..nodes).map(|node| {
        let mut inventory = server(8);
        for gpu in &mut inventory.gpus {
            gpu.uuid = GpuUuid::new(format!("GPU-{node}-{}", gpu.index));
        }
        Node::new(&inventory, [])
    }))
}

/// Spends about 10,000 steps on each GPU.
fn costly(suffix: &str) -> Pod {
    let test = format!("uuid.endsWith(lists.range(10000).size() > 0 ? '{suffix}' : '')");
    pod(&[selecting(&test, one_gpu(json!({})))])
}

#[test]
fn a_selector_that_is_costly_on_every_gpu_is_cut_short_in_a_large_cluster() {
    let mut fleet = fleet(2000);
    let pod = costly("nowhere");
    assert_eq!(fleet.place(&pod, |_| true), None);
    assert_eq!(fleet.explain(&pod, |_| true), NoFit::CostlySelectors);
    let effort = fleet.take_effort();
    // All 16,000 GPUs would take 640 million.
    assert!(effort.unfinished && effort.steps < 25_000_000, "{effort:?}");

    let plain = crate::cluster::pod(&[selecting("uuid.endsWith('-1999-7')", one_gpu(json!({})))]);
    assert_eq!(fleet.place(&plain, |_| true).unwrap().node.index(), 1999);
    assert!(!fleet.take_effort().unfinished);
}

#[test]
fn asking_again_carries_on_from_where_it_was_cut_short() {
    let (mut fleet, pod) = (fleet(100), costly("-99-7"));
    let mut tries = (1..10).filter_map(|nth| Some((nth, fleet.place(&pod, |_| true)?.node)));
    let (nth, node) = tries.next().unwrap();
    assert_eq!((nth, node.index()), (3, 99));
}

#[test]
fn a_selector_that_names_uuids_runs_on_their_nodes_and_one_other() {
    let mut fleet = fleet(500);
    let mut place = |test| {
        let placement = fleet.place(&pod(&[selecting(test, one_gpu(json!({})))]), |_| true);
        let effort = fleet.take_effort();
        // Merely to look up the answers for all 4,000 GPUs would take 32,000.
        assert!(effort.steps < 5000, "{effort:?}");
        placement.map(|placement| (placement.node.index(), gpus(&placement)))
    };
    assert_eq!(place("uuid == 'GPU-321-5'"), Some((321, "321-5".into())));
    assert_eq!(
        place("uuid in ['GPU-0-2', 'GPU-x']"),
        Some((0, "0-2".into()))
    );
    assert_eq!(place("uuid == 'GPU-x'"), None);
}

#[test]
fn nodes_whose_gpus_are_too_dear_together_are_not_searched() {
    let mut cluster = cluster([node(&[80, 80]), node(&[80, 24, 24])]);
    let mut pod = pod(&[n_gpus(2, json!({}))]);
    pod.allowance = [(Measure::Memory, 100 << 10)].into_iter().collect();
    let mut searched = Vec::new();
    let placement = cluster.place(&pod, |id| {
        searched.push(id.index());
        true
    });
    assert_eq!(placement.unwrap().node.index(), 1);
    assert_eq!(searched, [1]);
}

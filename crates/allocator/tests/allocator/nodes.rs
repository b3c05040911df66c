//! What a node needs beside free GPUs: CPU and memory, the caller's filter, and no holds.

use aliquot_allocator::{Cluster, NoFit, NodeId, Pod, Resources};
use aliquot_api::GpuUuid;
use serde_json::json;

use crate::cluster::*;

const PLENTY: Resources = Resources {
    cpu_millis: 8000,
    memory_bytes: 1 << 30,
    pods: 10,
};

fn add(cluster: &mut Cluster, gib: &[u64]) -> NodeId {
    let id = cluster.add_node();
    cluster.set_gpus(id, node(gib));
    id
}

fn whole(count: usize, priority: i32) -> Pod {
    Pod {
        priority,
        ..pod(&[n_gpus(count, json!({}))])
    }
}

fn uuids(indexes: &[u32]) -> Vec<GpuUuid> {
    indexes
        .iter()
        .map(|index| GpuUuid::new(format!("GPU-{index}")))
        .collect()
}

#[test]
fn a_shortage_of_other_resources_is_named() {
    for (resources, reason) in [
        (
            Resources {
                cpu_millis: 8001,
                ..PLENTY
            },
            "short of CPU",
        ),
        (
            Resources {
                memory_bytes: 2 << 30,
                ..PLENTY
            },
            "short of main memory",
        ),
        (Resources { pods: 11, ..PLENTY }, "takes no more pods"),
    ] {
        let cluster = &mut Cluster::default();
        let id = add(cluster, &[80]);
        cluster.set_resources(id, PLENTY, PLENTY);
        let error = run_pod(
            cluster,
            &Pod {
                resources,
                ..whole(1, 0)
            },
        )
        .unwrap_err()
        .to_string();
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn only_a_new_mps_daemon_needs_a_pod_slot() {
    let cluster = &mut Cluster::default();
    let id = add(cluster, &[80]);
    let mut with_slots = |pods| {
        cluster.set_resources(id, PLENTY, Resources { pods, ..PLENTY });
        run(
            cluster,
            &[one_gpu(
                json!({"memory": "1Gi", "sharing": {"strategy": "MPS"}}),
            )],
        )
    };
    assert!(
        with_slots(1)
            .unwrap_err()
            .to_string()
            .contains("no pod slot left for an MPS daemon")
    );
    assert!(with_slots(2).is_ok());
    assert!(with_slots(1).is_ok());
}

#[test]
fn the_filter_is_asked_of_the_best_node_first_and_of_no_more_than_needed() {
    let cluster = &mut Cluster::default();
    let ids = [4, 1, 2, 8].map(|gpus| add(cluster, &vec![80; gpus]));
    let mut asked = Vec::new();
    let placement = cluster.place(&whole(1, 0), |id| {
        asked.push(id);
        id != ids[1]
    });
    assert_eq!(placement.unwrap().node, ids[2]);
    assert_eq!(asked, [ids[1], ids[2]]);
}

#[test]
fn the_only_suitable_node_is_found_among_many() {
    let cluster = &mut cluster((0..200).map(|_| node(&[80])));
    for only in [0, 63, 64, 199] {
        let placement = cluster.place(&whole(1, 0), |id| id.index() == only);
        assert_eq!(placement.unwrap().node.index(), only);
    }
}

#[test]
fn a_pinned_pod_goes_nowhere_else() {
    let cluster = &mut Cluster::default();
    let (small, large) = (add(cluster, &[80]), add(cluster, &[80, 80]));
    assert_eq!(
        cluster
            .place_among(&whole(1, 0), &[large], |_| true)
            .unwrap()
            .node,
        large
    );
    assert_eq!(cluster.place_among(&whole(2, 0), &[small], |_| true), None);
}

#[test]
fn a_removed_node_leaves_nothing_to_its_successor() {
    let cluster = &mut Cluster::default();
    let id = add(cluster, &[80]);
    cluster.set_holds(id, vec![(GpuUuid::new("GPU-0"), 9)]);
    cluster.remove_node(id);
    assert_eq!(run_pod(cluster, &whole(1, 0)), Err(NoFit::NoGpus));
    assert_eq!(add(cluster, &[80]), id);
    run_pod(cluster, &whole(1, 0)).unwrap();
}

#[test]
fn a_held_gpu_takes_no_pod_of_lower_priority() {
    let cluster = &mut Cluster::default();
    let id = add(cluster, &[80]);
    cluster.set_holds(id, vec![(GpuUuid::new("GPU-0"), 5)]);
    let error = run_pod(cluster, &whole(1, 4)).unwrap_err().to_string();
    assert!(
        error.contains("1 kept for a waiting pod of higher priority"),
        "{error}"
    );
    run_pod(cluster, &whole(1, 5)).unwrap();
}

#[test]
fn the_nearest_gpus_have_the_least_to_vacate_and_no_equal_hold() {
    let cluster = &mut Cluster::default();
    let id = add(cluster, &[80; 4]);
    for (index, memory) in [(0, "70Gi"), (1, "10Gi"), (2, "40Gi")] {
        let subrequest = selecting(
            &format!("index == {index}"),
            one_gpu(json!({"memory": memory})),
        );
        run(cluster, &[subrequest]).unwrap();
    }
    assert_eq!(
        cluster.nearest(&whole(2, 5), |_| true),
        Some((id, uuids(&[1, 3])))
    );
    cluster.set_holds(id, vec![(GpuUuid::new("GPU-1"), 5)]);
    assert_eq!(
        cluster.nearest(&whole(2, 5), |_| true),
        Some((id, uuids(&[2, 3])))
    );
    assert_eq!(
        cluster.nearest(&whole(2, 6), |_| true),
        Some((id, uuids(&[1, 3])))
    );
    assert_eq!(cluster.nearest(&whole(5, 6), |_| true), None);
}

#[test]
fn the_nearest_node_is_judged_by_its_total_resources() {
    let cluster = &mut Cluster::default();
    let (small, busy) = (add(cluster, &[80]), add(cluster, &[80]));
    cluster.set_resources(small, Resources::default(), Resources::default());
    cluster.set_resources(busy, PLENTY, Resources::default());
    assert_eq!(cluster.nearest(&whole(1, 0), |_| true).unwrap().0, busy);
}

#[test]
fn each_replica_is_told_of_its_own_claim() {
    let cluster = &mut cluster([node(&[80])]);
    for name in ["first", "second"] {
        let mut pod = whole(2, 0);
        pod.claims[0].claim.name = name.into();
        assert!(cluster.explain(&pod, |_| true).to_string().contains(name));
    }
}

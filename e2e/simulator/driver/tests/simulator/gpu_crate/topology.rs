//! NVLink peers and NUMA nodes.

use crate::fixture::Node;

#[test]
fn nvlink_peers_follow_the_model() {
    let peers = |gpus| -> Vec<_> {
        let gpus = Node::with_gpus(gpus).inventory().gpus.into_iter();
        gpus.map(|gpu| gpu.nvlink_peers).collect()
    };
    assert_eq!(peers("H100:3"), [[1, 2], [0, 2], [0, 1]]);
    assert_eq!(peers("A100-40:4"), [[1], [0], [3], [2]]);
    assert!(peers("T4:2,H100:1").iter().all(Vec::is_empty));
}

#[test]
fn the_gpus_are_split_between_two_numa_nodes() {
    let gpus = Node::with_gpus("H100:4").inventory().gpus;
    let nodes: Vec<_> = gpus.iter().map(|gpu| gpu.numa_node).collect();
    assert_eq!(nodes, [0, 0, 1, 1].map(Some));
}

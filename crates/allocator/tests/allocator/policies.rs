//! Which of several possible places each policy prefers.

use aliquot_allocator::{Cluster, Node, Pod, Resources, Subrequest};
use aliquot_api::Policy;
use serde_json::json;

use crate::cluster::*;

fn share(memory: &str) -> Subrequest {
    one_gpu(json!({"memory": memory}))
}

fn whole(count: usize) -> Subrequest {
    n_gpus(count, json!({}))
}

/// Such as `1:0`, for the second node's first GPU.
fn spot(cluster: &mut Cluster, pod: &Pod) -> String {
    let placement = run_pod(cluster, pod).expect("there is room");
    format!("{}:{}", placement.node.index(), gpus(&placement))
}

fn book_on(
    cluster: &mut Cluster,
    (node, gpu): (usize, u32),
    subrequest: Subrequest,
    owner: Option<&str>,
) {
    let mut pod = pod(&[selecting(&format!("index == {gpu}"), subrequest)]);
    pod.owner = owner.map(Into::into);
    let placement = cluster.place(&pod, |id| id.index() == node);
    book(cluster, &placement.expect("there is room"));
}

fn teach(cluster: &mut Cluster, pod: &Pod, times: usize) {
    (0..times).for_each(|_| cluster.learn(pod));
}

#[test]
fn the_node_and_the_gpu_have_a_policy_each() {
    let spots = |node_policy, policy| {
        let cluster = &mut cluster([node(&[80; 2]), node(&[80; 2])]);
        let pod = Pod {
            policy: node_policy,
            ..pod(&[Subrequest {
                policy,
                ..share("25%")
            }])
        };
        [(); 4].map(|()| spot(cluster, &pod)).join(" ")
    };
    assert_eq!(spots(Policy::Binpack, Policy::Binpack), "0:0 0:0 0:0 0:0");
    assert_eq!(spots(Policy::Binpack, Policy::Spread), "0:0 0:1 0:0 0:1");
    assert_eq!(spots(Policy::Spread, Policy::Binpack), "0:0 1:0 0:0 1:0");
    assert_eq!(spots(Policy::Spread, Policy::Spread), "0:0 1:0 0:1 1:1");
}

#[test]
fn a_cold_start_fills_one_gpu_with_one_owners_replicas() {
    for config in [
        json!({"memory": "25%"}),
        json!({"compute": 25, "sharing": {"strategy": "MPS"}}),
        json!({"memory": "1Gi", "compute": 25}),
        json!({"memory": "19Gi", "compute": 5}),
    ] {
        let cluster = &mut cluster([node(&[79; 2]), node(&[79; 2])]);
        let pod = Pod {
            owner: Some("web".into()),
            ..pod(&[one_gpu(config.clone())])
        };
        assert_eq!(
            [(); 4].map(|()| spot(cluster, &pod)),
            ["0:0"; 4],
            "{config}"
        );
    }
}

#[test]
fn replicas_part_among_equally_good_gpus() {
    for other in [(0, 1), (1, 0)] {
        let cluster = &mut cluster([node(&[80; 2]), node(&[80; 2])]);
        book_on(cluster, (0, 0), share("25%"), Some("web"));
        book_on(cluster, other, share("25%"), Some("db"));
        let pod = Pod {
            owner: Some("web".into()),
            ..pod(&[share("25%")])
        };
        assert_eq!(spot(cluster, &pod), format!("{}:{}", other.0, other.1));
    }
}

#[test]
fn a_hole_is_kept_for_the_shares_that_have_been_arriving_lately() {
    let cluster = &mut cluster([node(&[100; 2])]);
    book_on(cluster, (0, 0), share("60%"), None);
    book_on(cluster, (0, 1), share("50%"), None);
    for (common, expected) in [("40%", "1"), ("50%", "0")] {
        teach(cluster, &pod(&[share(common)]), 2200);
        assert_eq!(
            gpus(&cluster.place(&pod(&[share("10%")]), |_| true).unwrap()),
            expected
        );
    }
}

#[test]
fn compute_makes_holes_too() {
    let computing = |percent: u8| one_gpu(json!({"memory": "1Gi", "compute": percent}));
    let cluster = &mut cluster([node(&[80; 2])]);
    book_on(cluster, (0, 0), computing(60), None);
    book_on(cluster, (0, 1), computing(50), None);
    teach(cluster, &pod(&[computing(40)]), 100);
    assert_eq!(spot(cluster, &pod(&[computing(10)])), "0:1");
}

#[test]
fn a_pod_that_needs_much_cpu_goes_where_it_strands_no_gpu() {
    let cores = |cores: u64| Resources {
        cpu_millis: cores * 1000,
        memory_bytes: 0,
        pods: 9,
    };
    let cluster = &mut Cluster::default();
    for total in [cores(32), cores(96)] {
        let id = cluster.add_node();
        cluster.set_gpus(id, node(&[80; 4]));
        cluster.set_resources(id, total, total);
    }
    let needing = |count| Pod {
        resources: cores(count),
        ..pod(&[whole(1)])
    };
    teach(cluster, &needing(8), 100);
    assert_eq!(spot(cluster, &needing(30)), "1:0");
}

#[test]
fn idle_gpus_are_left_in_numbers_that_the_mix_can_use() {
    let cluster = &mut cluster([node(&[80; 4]), node(&[80; 5])]);
    teach(cluster, &pod(&[whole(4)]), 100);
    assert_eq!(spot(cluster, &pod(&[whole(1)])), "1:0");
}

#[test]
fn a_card_that_some_requests_depend_on_is_left_to_them() {
    for choosy in [
        share("60Gi"),
        selecting("productName == 'Card 80GB'", whole(1)),
    ] {
        let cluster = &mut cluster([node(&[80]), node(&[40])]);
        teach(cluster, &pod(&[choosy]), 10);
        assert_eq!(spot(cluster, &pod(&[whole(1)])), "1:0");
    }
}

#[test]
fn several_gpus_prefer_nvlink_then_a_pcie_root_then_a_numa_node() {
    let mut linked = server(8);
    linked.gpus[1].nvlink_peers = vec![6];
    linked.gpus[6].nvlink_peers = vec![1];
    let cluster = &mut cluster([Node::new(&linked, [])]);
    book_on(cluster, (0, 3), whole(1), None);
    let pair = pod(&[whole(2)]);
    assert_eq!(
        [(); 3].map(|()| spot(cluster, &pair)),
        ["0:1,6", "0:4,5", "0:0,2"]
    );
}

#[test]
fn several_gpus_prefer_a_node_with_nvlink() {
    let mut linked = server(4);
    linked.gpus[2].nvlink_peers = vec![3];
    linked.gpus[3].nvlink_peers = vec![2];
    let cluster = &mut cluster([Node::new(&server(2), []), Node::new(&linked, [])]);
    assert_eq!(spot(cluster, &pod(&[whole(2)])), "1:2,3");
}

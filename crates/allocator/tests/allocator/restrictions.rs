//! GPUs that are out of service, and what admins forbid.

use aliquot_allocator::{Cluster, Node, Subrequest};
use aliquot_api::{CORDONED_ANNOTATION, Inventory, Restrictions, STRATEGIES_ANNOTATION};
use serde_json::json;

use crate::cluster::*;

fn annotated(inventory: &Inventory, annotation: &str, value: &str) -> Node {
    let annotations = [(annotation.into(), value.into())].into();
    Node::new(inventory, []).restricted(&Restrictions::of(&annotations))
}

/// The first three of its GPUs are out of service, each in its own way.
fn ailing(gpus: usize) -> Node {
    let mut inventory = inventory(&vec![80; gpus]);
    inventory.gpus[0].unhealthy = Some("XID 79".into());
    inventory.gpus[1].used_from_outside = true;
    annotated(&inventory, CORDONED_ANNOTATION, "2")
}

fn refusal(nodes: &mut Cluster, subrequest: Subrequest) -> String {
    run(nodes, &[subrequest]).expect_err("it fits").to_string()
}

#[test]
fn a_gpu_that_is_out_of_service_takes_no_claim_and_says_why() {
    let share = || one_gpu(json!({"memory": "1Gi"}));
    assert_eq!(
        gpus(&run(&mut cluster([ailing(4)]), &[share()]).unwrap()),
        "3"
    );

    let nodes = &mut cluster([ailing(3)]);
    let refusal = refusal(nodes, share());
    assert!(
        refusal.ends_with(
            "1 cordoned, 1 unhealthy, 1 used by a process that no claim accounts for. \
             Uncordoning GPUs would make room for the pod"
        ),
        "{refusal}"
    );
    assert_eq!(nodes.nearest(&pod(&[share()]), |_| true), None);
}

#[test]
fn a_gpu_that_takes_no_mps_claims_is_still_time_sliced() {
    let mut inventory = inventory(&[80]);
    inventory.gpus[0].no_mps = Some("it has no exclusive-process mode".into());
    let nodes = &mut cluster([Node::new(&inventory, [])]);
    let mps = one_gpu(json!({"memory": "1Gi", "sharing": {"strategy": "MPS"}}));
    assert!(refusal(nodes, mps).contains("without MPS"));
    run(nodes, &[one_gpu(json!({"memory": "1Gi"}))]).unwrap();
}

#[test]
fn a_gpu_whose_time_slice_cannot_be_set_takes_only_claims_that_leave_it_alone() {
    let mut inventory = inventory(&[80]);
    inventory.gpus[0].no_interval = Some("it is not supported".into());
    let nodes = &mut cluster([Node::new(&inventory, [])]);
    let long = one_gpu(json!({"sharing": {"timeSlicingConfig": {"interval": "Long"}}}));
    assert!(refusal(nodes, long).contains("time slice cannot be set"));
    run(nodes, &[one_gpu(json!({"memory": "1Gi"}))]).unwrap();
}

#[test]
fn it_is_still_open_to_admin_access_and_to_a_grant_that_was_made_before() {
    let three = n_gpus(3, json!({}));
    let earlier = run(&mut cluster([node(&[80; 3])]), std::slice::from_ref(&three)).unwrap();
    assert_eq!(ailing(3).book(&earlier.claims[0]), Ok(()));
    let admin = Subrequest {
        admin: true,
        ..three
    };
    run(&mut cluster([ailing(3)]), &[admin]).unwrap();
}

#[test]
fn a_node_serves_only_the_strategies_that_it_allows() {
    let mps = json!({"strategy": "MPS"});
    let configs = [
        json!({}),
        json!({"memory": "1Gi"}),
        json!({"memory": "1Gi", "sharing": mps}),
        json!({"mig": {}}),
        json!({"sharing": mps}),
        json!({"mig": {}, "sharing": mps}),
    ];
    for (allowed, expected) in [
        ("Whole", vec![0]),
        ("TimeSlicing", vec![1]),
        ("MPS", vec![2]),
        ("MIG", vec![3]),
        ("MPS,Whole", vec![0, 2, 4]),
        ("MPS,MIG", vec![2, 3, 5]),
    ] {
        let node = annotated(&with_mig(inventory(&[80])), STRATEGIES_ANNOTATION, allowed);
        let is_served = |at: &usize| {
            run(
                &mut cluster([node.clone()]),
                &[one_gpu(configs[*at].clone())],
            )
            .is_ok()
        };
        let served: Vec<_> = (0..configs.len()).filter(is_served).collect();
        assert_eq!(served, expected, "{allowed}");
    }
}

#[test]
fn an_annotation_that_is_not_understood_closes_the_node() {
    let nodes = &mut Cluster::default();
    let id = nodes.add_node();
    for word in ["first", "0-3"] {
        nodes.set_gpus(id, annotated(&inventory(&[80]), CORDONED_ANNOTATION, word));
        let refusal = refusal(nodes, one_gpu(json!({})));
        assert!(
            refusal.contains(&format!("{CORDONED_ANNOTATION}: {word:?}")),
            "{refusal}"
        );
    }
}

#[test]
fn the_most_claims_on_a_gpu_can_be_changed_but_not_past_48_under_mps() {
    for (strategy, most, expected) in [
        ("TimeSlicing", 3, 3),
        ("TimeSlicing", 60, 60),
        ("MPS", 60, 48),
    ] {
        let small = [Subrequest {
            most_claims: Some(most),
            ..one_gpu(json!({"memory": "1Gi", "sharing": {"strategy": strategy}}))
        }];
        let nodes = &mut cluster([node(&[80])]);
        assert_eq!(
            (0..70).filter(|_| run(nodes, &small).is_ok()).count(),
            expected
        );
    }
}

#[test]
fn a_daemon_that_cannot_serve_closes_its_gpu_unless_it_is_in_a_mig_instance() {
    let beside_a_failed_daemon = |mut inventory: Inventory, config: serde_json::Value| {
        let first = one_gpu(config);
        let nodes = &mut cluster([Node::new(&inventory, [])]);
        let held = run(nodes, std::slice::from_ref(&first)).unwrap();
        inventory.gpus[0].mps_failure = Some("it exited".into());
        let node = Node::new(&inventory, held.claims.iter().flatten());
        run(&mut cluster([node]), &[first]).map_err(|refusal| refusal.to_string())
    };
    let mps = json!({"strategy": "MPS"});
    let refusal =
        beside_a_failed_daemon(inventory(&[80]), json!({"memory": "1Gi", "sharing": mps}));
    assert!(
        refusal
            .unwrap_err()
            .contains("1 under an MPS daemon that cannot serve")
    );
    beside_a_failed_daemon(
        with_mig(inventory(&[79])),
        json!({"mig": {}, "sharing": mps}),
    )
    .unwrap();
}

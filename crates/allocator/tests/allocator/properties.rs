//! Invariants, under seeded random nodes, pods and sequences of allocations and releases.

use std::collections::HashSet;
use std::sync::LazyLock;

use aliquot_allocator::{Claim, Cluster, Constraint, Count, NoFit, Node, Pod, Relation, Want};
use aliquot_api::{Attribute, Bytes, GrantedRequest, Inventory, Percent, Policy};
use aliquot_selector::Selector;
use proptest::collection::vec;
use proptest::option::{of, weighted};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::json;

use crate::cluster::*;
use crate::exhaustive::{Use, has_solution, is_valid};

type Change = Box<dyn Fn(&mut Cluster)>;

static SELECTORS: LazyLock<Vec<Vec<Selector>>> = LazyLock::new(|| {
    let tests = [
        "index < 2",
        "index % 2 == 1",
        "productName == 'Card 80GB'",
        "uuid != 'GPU-0'",
    ];
    tests
        .map(|test| selecting(test, want(json!({}))).selectors)
        .into()
});

fn any_policy() -> impl Strategy<Value = Policy> {
    select(vec![
        Policy::LeastFragmented,
        Policy::Binpack,
        Policy::Spread,
    ])
}

prop_compose! {
    fn any_want()(
        count in select(vec![1, 1, 1, 1, 1, 2, 2, 3]),
        memory in weighted(0.7, select(vec!["10%", "25%", "60%", "8Gi", "30Gi"])),
        compute in weighted(0.3, select(vec![10, 50, 100])),
        sharing in select(vec![
            json!({}),
            json!({}),
            json!({"timeSlicingConfig": {"interval": "Long"}}),
            json!({"strategy": "MPS"}),
        ]),
        (all, admin) in (prop::bool::weighted(0.08), prop::bool::weighted(0.08)),
        selectors in weighted(0.3, select(&SELECTORS[..])),
        container in weighted(0.4, select(vec!["a", "b"])),
        (user, policy) in (0..2_u32, any_policy()),
    ) -> Want {
        Want {
            count: if all { Count::All } else { Count::Exactly(count) },
            admin,
            selectors: selectors.unwrap_or_default(),
            containers: container.into_iter().map(Into::into).collect(),
            user,
            policy,
            ..wants(count, json!({"memory": memory, "compute": compute, "sharing": sharing}))
        }
    }
}

fn any_constraint() -> impl Strategy<Value = Constraint> {
    use Attribute::{NumaNode, PcieRoot, ProductName, Uuid};
    let relation = select(vec![Relation::Match, Relation::Distinct]);
    let attribute = select(vec![NumaNode, PcieRoot, ProductName, Uuid]);
    let requests = vec(select(vec!["r0", "r1", "r2", "r0/0", "r1/1"]), 0..3);
    (relation, attribute, requests)
        .prop_map(|(relation, attribute, requests)| constraint(relation, attribute, &requests))
}

prop_compose! {
    fn any_claim()(
        mut requests in vec(vec(any_want(), 1..=2), 1..=3),
        constraints in vec(any_constraint(), 0..=2),
    ) -> Claim {
        for (request, alternatives) in requests.iter_mut().enumerate() {
            for (alternative, want) in alternatives.iter_mut().enumerate() {
                want.name = format!("r{request}/{alternative}");
            }
        }
        Claim { requests, constraints, ..pod(&[]).claims.remove(0) }
    }
}

prop_compose! {
    fn any_pod()(
        claims in prop_oneof![3 => vec(any_claim(), 1), 1 => vec(any_claim(), 2)],
        policy in any_policy(),
        owner in of(Just("owner".to_owned())),
    ) -> Pod {
        Pod { claims, policy, owner, ..Pod::default() }
    }
}

prop_compose! {
    fn any_inventory()(
        gpus in vec((select(vec![80, 80, 80, 16]), weighted(0.9, 0..2_u32), 0..2_u32), 2..=4),
    ) -> Inventory {
        let mut inventory = inventory(&gpus.iter().map(|(gib, ..)| *gib).collect::<Vec<_>>());
        for (gpu, (_, numa_node, root)) in inventory.gpus.iter_mut().zip(gpus) {
            gpu.numa_node = numa_node;
            gpu.pcie_root = Some(root.to_string());
            gpu.nvlink_peers = vec![gpu.index ^ 2];
        }
        inventory
    }
}

/// Adds the bookings up afresh, without the allocator's own accounting.
fn assert_within_bounds(inventory: &Inventory, held: &[GrantedRequest]) {
    for gpu in &inventory.gpus {
        let here: Vec<_> = held
            .iter()
            .filter(|r| !r.admin && r.gpus.contains_key(&gpu.uuid))
            .collect();
        let bookings = || here.iter().map(|request| &request.gpus[&gpu.uuid]);
        assert!(bookings().map(|b| b.memory).sum::<Bytes>() <= gpu.bookable_memory);
        assert!(
            bookings()
                .filter_map(|b| b.compute)
                .map(Percent::get)
                .sum::<u32>()
                <= 100
        );
        assert!(
            here.iter()
                .map(|request| request.mode())
                .collect::<HashSet<_>>()
                .len()
                <= 1
        );
        assert!(here.len() <= 1 || here.iter().all(|request| !request.whole));
    }
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn no_sequence_overbooks_a_gpu_or_mixes_its_modes_and_a_miss_changes_nothing(
        inventory in any_inventory(),
        steps in vec((any_pod(), any::<Option<Index>>()), 1..20),
    ) {
        let cluster = &mut Cluster::default();
        let id = cluster.add_node();
        let mut held: Vec<GrantedRequest> = Vec::new();
        for (pod, release) in steps {
            if let Some(which) = release.filter(|_| !held.is_empty()) {
                held.swap_remove(which.index(held.len()));
            }
            cluster.set_gpus(id, Node::new(&inventory, &held));
            if let Ok(placement) = run_pod(cluster, &pod) {
                held.extend(placement.claims.concat());
            }
            assert_within_bounds(&inventory, &held);
            prop_assert_eq!(cluster.gpus(id), &Node::new(&inventory, &held));
        }
    }

    #[test]
    fn earlier_questions_change_no_answer(
        inventories in vec(any_inventory(), 3),
        pods in vec(any_pod(), 3),
        steps in vec((any::<Index>(), any::<Index>(), weighted(0.3, any_inventory())), 1..12),
    ) {
        let build = || cluster(inventories.iter().map(|inventory| Node::new(inventory, [])));
        let mut asked = build();
        let mut changes: Vec<Change> = Vec::new();
        for (pod, other, new_hardware) in steps {
            let (pod, other) = (pod.get(&pods), other.get(&pods));
            let mut fresh = build();
            changes.iter().for_each(|change| change(&mut fresh));
            let placement = asked.place(pod, |_| true);
            prop_assert_eq!(&placement, &fresh.place(pod, |_| true));
            prop_assert_eq!(asked.explain(pod, |_| true), fresh.explain(pod, |_| true));
            asked.explain(other, |_| true);

            let pod = pod.clone();
            let change = move |cluster: &mut Cluster| {
                cluster.learn(&pod);
                match (&placement, &new_hardware) {
                    (Some(placement), Some(new)) => cluster.set_gpus(placement.node, Node::new(new, [])),
                    (Some(placement), None) => book(cluster, placement),
                    (None, _) => {}
                }
            };
            change(&mut asked);
            changes.push(Box::new(change));
        }
    }
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn a_valid_placement_is_found_whenever_there_is_one(
        nodes in vec((any_inventory(), vec(any_want(), 0..3)), 1..=2),
        pod in any_pod(),
    ) {
        let cluster = &mut Cluster::default();
        let mut held: Vec<Vec<Use<'_>>> = Vec::new();
        for (inventory, tenants) in &nodes {
            let id = cluster.add_node();
            cluster.set_gpus(id, Node::new(inventory, []));
            let uses = tenants.iter().filter_map(|want| {
                let tenant = crate::cluster::pod(std::slice::from_ref(want));
                let placement = cluster.place_among(&tenant, &[id], |_| true)?;
                book(cluster, &placement);
                Some(Use::new(None, want, &placement.claims[0][0], inventory))
            });
            held.push(uses.collect());
        }

        match run_pod(cluster, &pod) {
            Ok(placement) => {
                let (inventory, _) = &nodes[placement.node.index()];
                let mut uses = held.swap_remove(placement.node.index());
                for (at, (claim, granted)) in pod.claims.iter().zip(&placement.claims).enumerate() {
                    prop_assert_eq!(claim.requests.len(), granted.len());
                    for (wants, granted) in claim.requests.iter().zip(granted) {
                        let want = wants.iter().find(|want| want.name == granted.name).unwrap();
                        uses.push(Use::new(Some(at), want, granted, inventory));
                    }
                }
                prop_assert!(is_valid(inventory, &pod, &uses));
            }
            Err(no_fit) => {
                prop_assert!(!matches!(no_fit, NoFit::GaveUp | NoFit::Fits));
                for ((inventory, _), uses) in nodes.iter().zip(&held) {
                    prop_assert!(!has_solution(inventory, &pod, uses));
                }
            }
        }
    }
}

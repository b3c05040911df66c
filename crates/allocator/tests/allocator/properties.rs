//! Invariants, under seeded random nodes, pods and sequences of allocations and releases.

use std::collections::HashSet;

use aliquot_allocator::{Cluster, NoFit, Node};
use aliquot_api::{Bytes, GrantedRequest, Inventory, Percent};
use proptest::collection::vec;
use proptest::option::weighted;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use crate::arbitrary::{any_inventory, any_pod, any_subrequest, with_some_mig};
use crate::cluster::*;
use crate::exhaustive::{Use, has_solution, is_valid};

type Change = Box<dyn Fn(&mut Cluster)>;

/// Adds the bookings up afresh, without the allocator's own accounting.
fn assert_within_bounds(inventory: &Inventory, booked: &[GrantedRequest]) {
    for gpu in &inventory.gpus {
        let here: Vec<_> = booked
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
        let instances: Vec<_> = bookings().filter_map(|b| b.mig.as_ref()).collect();
        for (at, instance) in instances.iter().enumerate() {
            assert!(!instances[..at].iter().any(|other| other.overlaps(instance)));
        }
        assert!(here.len() <= 1 || here.iter().all(|request| !request.whole));
    }
}

pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn no_sequence_overbooks_a_gpu_or_mixes_its_modes_and_a_miss_changes_nothing(
        (inventory, steps) in with_some_mig(|mig| {
            (any_inventory(mig), vec((any_pod(mig), any::<Option<Index>>()), 1..20))
        }),
    ) {
        let cluster = &mut Cluster::default();
        let id = cluster.add_node();
        let mut booked: Vec<GrantedRequest> = Vec::new();
        for (pod, release) in steps {
            if let Some(which) = release.filter(|_| !booked.is_empty()) {
                booked.swap_remove(which.index(booked.len()));
            }
            cluster.set_gpus(id, Node::new(&inventory, &booked));
            if let Ok(placement) = run_pod(cluster, &pod) {
                booked.extend(placement.claims.concat());
            }
            assert_within_bounds(&inventory, &booked);
            prop_assert_eq!(cluster.gpus(id), &Node::new(&inventory, &booked));
        }
    }

    #[test]
    fn earlier_questions_change_no_answer(
        inventories in vec(any_inventory(0.5), 3),
        pods in vec(any_pod(0.2), 3),
        steps in vec((any::<Index>(), any::<Index>(), weighted(0.3, any_inventory(0.5))), 1..12),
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
    #![proptest_config(seeded(4000))]

    #[test]
    fn a_valid_placement_is_found_whenever_there_is_one(
        (nodes, pod) in with_some_mig(|mig| {
            (vec((any_inventory(mig), vec(any_subrequest(mig), 0..4)), 1..=2), any_pod(mig))
        }),
    ) {
        let cluster = &mut Cluster::default();
        let mut booked: Vec<Vec<Use<'_>>> = Vec::new();
        for (inventory, tenants) in &nodes {
            let id = cluster.add_node();
            cluster.set_gpus(id, Node::new(inventory, []));
            let uses = tenants.iter().filter_map(|subrequest| {
                let tenant = crate::cluster::pod(std::slice::from_ref(subrequest));
                let placement = cluster.place_among(&tenant, &[id], |_| true)?;
                book(cluster, &placement);
                Some(Use::new(None, subrequest, &placement.claims[0][0], inventory))
            });
            booked.push(uses.collect());
        }

        match run_pod(cluster, &pod) {
            Ok(placement) => {
                let (inventory, _) = &nodes[placement.node.index()];
                let mut uses = booked.swap_remove(placement.node.index());
                for (at, (claim, granted)) in pod.claims.iter().zip(&placement.claims).enumerate() {
                    prop_assert_eq!(claim.requests.len(), granted.len());
                    for (subrequests, granted) in claim.requests.iter().zip(granted) {
                        let subrequest = subrequests.iter().find(|subrequest| subrequest.name == granted.name).unwrap();
                        uses.push(Use::new(Some(at), subrequest, granted, inventory));
                    }
                }
                prop_assert!(is_valid(inventory, &pod, &uses));
            }
            Err(no_fit) => {
                prop_assert!(!matches!(no_fit, NoFit::GaveUp | NoFit::Fits));
                for ((inventory, _), uses) in nodes.iter().zip(&booked) {
                    prop_assert!(!has_solution(inventory, &pod, uses));
                }
            }
        }
    }
}

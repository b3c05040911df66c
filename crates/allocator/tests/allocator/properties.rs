//! Invariants, under seeded random sequences of allocations and releases.

use std::collections::HashSet;

use aliquot_allocator::{Count, Node, Want};
use aliquot_api::{Bytes, GrantedRequest, Inventory, Percent};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::json;

use crate::cluster::{cluster, inventory, run, wants};

fn any_want() -> impl Strategy<Value = Want> {
    let memory = proptest::option::of(select(vec!["10%", "25%", "60%", "8Gi", "30Gi"]));
    let compute = proptest::option::of(select(vec![10, 50, 100]));
    let sharing = select(vec![
        json!({}),
        json!({"timeSlicingConfig": {"interval": "Long"}}),
        json!({"strategy": "MPS"}),
    ]);
    (1..=2_usize, memory, compute, sharing, 0..2_u32).prop_map(
        |(count, memory, compute, sharing, user)| Want {
            user,
            ..wants(
                count,
                json!({"memory": memory, "compute": compute, "sharing": sharing}),
            )
        },
    )
}

/// Adds the bookings up afresh, without the allocator's own accounting.
fn assert_within_bounds(inventory: &Inventory, held: &[GrantedRequest]) {
    for gpu in &inventory.gpus {
        let here: Vec<_> = held
            .iter()
            .filter(|r| r.gpus.contains_key(&gpu.uuid))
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

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn no_sequence_overbooks_a_gpu_or_mixes_its_modes(
        steps in prop::collection::vec(
            (prop::collection::vec(any_want(), 1..3), any::<Option<Index>>()),
            1..30,
        ),
    ) {
        let inventory = inventory(&[80, 80, 40, 16]);
        let mut held: Vec<GrantedRequest> = Vec::new();
        for (pod, release) in steps {
            if let Some(which) = release.filter(|_| !held.is_empty()) {
                held.swap_remove(which.index(held.len()));
            }
            if let Ok(placement) = run(&mut cluster([Node::new(&inventory, &held)]), &pod) {
                for (want, request) in pod.iter().zip(&placement.claims[0]) {
                    prop_assert_eq!(Count::Exactly(request.gpus.len()), want.count);
                }
                held.extend(placement.claims.concat());
            }
            assert_within_bounds(&inventory, &held);
        }
    }
}

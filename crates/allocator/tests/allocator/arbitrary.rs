//! Random nodes and pods. `mig` is the chance that a GPU has MIG, or that a request asks for it.

use std::sync::LazyLock;

use aliquot_allocator::{Claim, Constraint, Count, Pod, Relation, Subrequest};
use aliquot_api::{Attribute, Bytes, Inventory, Measure, MigMode, Policy};
use aliquot_selector::Selector;
use proptest::collection::vec;
use proptest::option::{of, weighted};
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use crate::cluster::*;

static SELECTORS: LazyLock<Vec<Vec<Selector>>> = LazyLock::new(|| {
    let tests = [
        "index < 2",
        "index % 2 == 1",
        "productName == 'Card 80GB'",
        "uuid != 'GPU-0'",
    ];
    tests
        .map(|test| selecting(test, one_gpu(json!({}))).selectors)
        .into()
});

/// Hardly any MIG, a mixture, or hardly anything else.
pub fn with_some_mig<S: Strategy>(make: impl Fn(f64) -> S) -> impl Strategy<Value = S::Value> {
    prop_oneof![2 => make(0.01), 1 => make(0.5), 2 => make(0.99)]
}

fn any_mig() -> impl Strategy<Value = Value> {
    let named = profiles()
        .into_iter()
        .map(|p| json!({"mig": {"profile": p.name}}));
    let sized = [1, 1, 1, 20, 40].map(|compute| json!({"mig": {}, "compute": compute}));
    select(named.chain(sized).collect::<Vec<_>>())
}

fn any_mode() -> impl Strategy<Value = (MigMode, Vec<(&'static str, u8)>)> {
    let made = select(vec![
        vec![],
        vec![("1g.10gb+me", 1)],
        vec![("2g.20gb", 4), ("1g.10gb", 0)],
        vec![("3g.40gb", 4), ("2g.20gb", 0), ("2g.20gb", 2)],
    ]);
    prop_oneof![
        4 => Just((MigMode::OnDemand, Vec::new())),
        3 => (Just(MigMode::On), made),
        1 => Just((MigMode::Off, Vec::new())),
    ]
}

fn any_policy() -> impl Strategy<Value = Policy> {
    select(vec![
        Policy::LeastFragmented,
        Policy::Binpack,
        Policy::Spread,
    ])
}

prop_compose! {
    pub fn any_subrequest(mig: f64)(
        mig in weighted(mig, any_mig()),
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
    ) -> Subrequest {
        let config = json!({"memory": memory, "compute": compute, "sharing": sharing});
        Subrequest {
            count: if all { Count::All } else { Count::Exactly(count) },
            admin,
            selectors: selectors.unwrap_or_default(),
            containers: container.into_iter().map(Into::into).collect(),
            user: Some(user),
            policy,
            ..n_gpus(count, mig.unwrap_or(config))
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
    fn any_claim(mig: f64)(
        mut requests in vec(vec(any_subrequest(mig), 1..=2), 1..=3),
        constraints in vec(any_constraint(), 0..=2),
    ) -> Claim {
        for (request, alternatives) in requests.iter_mut().enumerate() {
            for (alternative, subrequest) in alternatives.iter_mut().enumerate() {
                subrequest.name = format!("r{request}/{alternative}");
            }
        }
        Claim { requests, constraints, ..pod(&[]).claims.remove(0) }
    }
}

prop_compose! {
    pub fn any_pod(mig: f64)(
        claims in prop_oneof![3 => vec(any_claim(mig), 1), 1 => vec(any_claim(mig), 2)],
        policy in any_policy(),
        owner in of(Just("owner".to_owned())),
        gib in weighted(0.3, 10..160_u64),
    ) -> Pod {
        let allowance = gib.iter().map(|gib| (Measure::Memory, gib << 10)).collect();
        Pod { claims, policy, owner, allowance, ..Pod::default() }
    }
}

prop_compose! {
    pub fn any_inventory(mig: f64)(
        gpus in vec((select(vec![80, 80, 80, 16]), weighted(0.9, 0..2_u32), 0..2_u32), 2..=4),
        states in vec((weighted(mig, any_mode()), weighted(0.05, Just("XID 79"))), 4),
    ) -> Inventory {
        let mut inventory = inventory(&gpus.iter().map(|(gib, ..)| *gib).collect::<Vec<_>>());
        for (gpu, (_, numa_node, root)) in inventory.gpus.iter_mut().zip(gpus) {
            gpu.numa_node = numa_node;
            gpu.pcie_root = Some(root.to_string());
            gpu.nvlink_peers = vec![gpu.index ^ 2];
        }
        let mut inventory = with_mig(inventory);
        for (gpu, (mode, trouble)) in inventory.gpus.iter_mut().zip(states) {
            gpu.unhealthy = trouble.map(Into::into);
            gpu.mig = None;
            if let Some((mode, made)) = mode.filter(|_| gpu.bookable_memory == Bytes::gib(80)) {
                set_mig(gpu, mode, made.iter().map(|(name, at)| placement(name, *at)).collect());
            }
        }
        inventory
    }
}

//! Allowances, and how many units would fit.

use aliquot_allocator::{NoFit, Node, Pod, Subrequest};
use aliquot_api::Measure;
use serde_json::json;

use crate::cluster::*;

fn allowed(measure: Measure, most: u64, subrequests: &[Subrequest]) -> Pod {
    Pod {
        allowance: [(measure, most)].into_iter().collect(),
        ..pod(subrequests)
    }
}

fn over_memory(gib: u64) -> NoFit {
    NoFit::OverAllowance {
        measure: Measure::Memory,
        needed: gib << 10,
    }
}

#[test]
fn smaller_cards_are_found_to_stay_within_the_allowance() {
    let two = [one_gpu(json!({})), one_gpu(json!({}))];
    let nodes = &mut cluster([node(&[40, 40]), node(&[80, 40, 16, 80, 16])]);
    let within = |gib: u64| allowed(Measure::Memory, gib << 10, &two);
    assert_eq!(run_pod(nodes, &within(31)), Err(over_memory(32)));
    assert_eq!(gpus(&run_pod(nodes, &within(50)).unwrap()), "2 4");
}

#[test]
fn an_alternative_whose_class_is_spent_gives_way_to_the_next() {
    let of_class = |class: &str| Subrequest {
        class: class.into(),
        ..named(&format!("gpu/{class}"), one_gpu(json!({})))
    };
    let mut pod = allowed(Measure::Class("gold".into()), 1, &[]);
    pod.claims[0].requests = vec![vec![of_class("gold"), of_class("tin")]; 2];
    let placement = run_pod(&mut cluster([node(&[80; 2])]), &pod).unwrap();
    let classes: Vec<_> = placement.claims[0].iter().map(|r| &r.class).collect();
    assert_eq!(classes, ["gold", "tin"]);
}

#[test]
fn a_full_cluster_is_blamed_only_if_the_allowance_would_do() {
    let (whole, nodes) = ([one_gpu(json!({}))], &mut cluster([node(&[80])]));
    run(nodes, &whole).unwrap();
    let [short, enough] = [79, 80].map(|gib| allowed(Measure::Memory, gib << 10, &whole));
    assert_eq!(run_pod(nodes, &short), Err(over_memory(80)));
    assert_eq!(nodes.nearest(&short, |_| true), None);
    assert!(matches!(
        run_pod(nodes, &enough),
        Err(NoFit::Request { .. })
    ));
    assert!(nodes.nearest(&enough, |_| true).is_some());
}

#[test]
fn the_free_units_are_those_that_can_then_be_placed() {
    let mps = json!({"strategy": "MPS"});
    for subrequest in [
        one_gpu(json!({})),
        n_gpus(2, json!({})),
        one_gpu(json!({"memory": "30Gi"})),
        one_gpu(json!({"memory": "1Mi"})),
        n_gpus(3, json!({"memory": "25%"})),
        n_gpus(2, json!({"memory": "25%", "sharing": mps})),
        one_gpu(json!({"sharing": mps})),
        one_gpu(json!({"mig": {}, "sharing": mps})),
        mig("3g.40gb"),
        mig("1g.10gb+me"),
    ] {
        let nodes = &mut cluster([Node::new(&with_mig(inventory(&[80; 5])), []), node(&[40])]);
        for tenant in [
            subrequest.clone(),
            mig("2g.20gb"),
            n_gpus(1, json!({"memory": "50Gi"})),
        ] {
            run(nodes, &[tenant]).unwrap();
        }
        let units = nodes.free_units("a", &subrequest, |_| true);
        let mut placed = [0, 0];
        while let Ok(placement) = run(nodes, std::slice::from_ref(&subrequest)) {
            placed[placement.node.index()] += 1;
        }
        let expected = (placed[0] + placed[1], placed[0].max(placed[1]));
        assert_eq!(
            (units.total, units.most_on_a_node),
            expected,
            "{subrequest:?}"
        );
    }
}

#[test]
fn the_kinds_of_a_unit_include_the_models_that_are_full() {
    let nodes = &mut cluster([node(&[80, 40, 80]), node(&[16])]);
    run(nodes, &[n_gpus(3, json!({}))]).unwrap();
    let kinds = nodes.free_units("a", &one_gpu(json!({"memory": "50%"})), |id| {
        id.index() == 0
    });
    let kinds = kinds.kinds.iter();
    let kinds: Vec<_> = kinds
        .map(|kind| format!("{}: {}", kind.model, kind.booking.memory))
        .collect();
    assert_eq!(kinds, ["Card 40GB: 20Gi", "Card 80GB: 40Gi"]);
}

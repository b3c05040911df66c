//! The rest of Kubernetes' claim API: selectors, constraints, alternatives, `All` and admin access.

use aliquot_allocator::{Constraint, Count, NoFit, Node, Pod, Relation, Subrequest};
use aliquot_api::{Attribute, GpuUuid};
use serde_json::json;

use crate::cluster::*;

fn whole(name: &str, count: usize) -> Subrequest {
    named(name, n_gpus(count, json!({})))
}

fn constrained(subrequests: &[Subrequest], constraint: Constraint) -> Pod {
    let mut pod = pod(subrequests);
    pod.claims[0].constraints.push(constraint);
    pod
}

fn first_available(alternatives: Vec<Subrequest>) -> Pod {
    let mut pod = pod(&[]);
    pod.claims[0].requests.push(alternatives);
    pod
}

fn all(subrequest: Subrequest) -> Subrequest {
    Subrequest {
        count: Count::All,
        ..subrequest
    }
}

fn admin(subrequest: Subrequest) -> Subrequest {
    Subrequest {
        admin: true,
        ..subrequest
    }
}

#[test]
fn a_gpu_must_match_every_selector() {
    let subrequest = selecting(
        "index > 0",
        selecting("productName == 'Card 40GB'", whole("gpu", 1)),
    );
    let placement = run(&mut cluster([node(&[40, 80, 40])]), &[subrequest]).unwrap();
    assert_eq!(gpus(&placement), "2");
}

#[test]
fn nodes_of_one_make_are_still_told_apart_by_uuid() {
    let mut other = inventory(&[80]);
    other.gpus[0].uuid = GpuUuid::new("GPU-x");
    for test in ["uuid == 'GPU-x'", "uuid.endsWith('x')"] {
        let nodes = &mut cluster([node(&[80]), Node::new(&other, [])]);
        assert_eq!(
            gpus(&run(nodes, &[selecting(test, whole("gpu", 1))]).unwrap()),
            "x"
        );
    }
}

#[test]
fn a_selector_that_fails_is_quoted() {
    let subrequest = selecting("colour == 'green'", whole("gpu", 1));
    let error = run(&mut cluster([node(&[80])]), &[subrequest])
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("1 on which a selector fails") && error.contains("colour"),
        "{error}"
    );
}

#[test]
fn a_selector_that_fails_is_not_hidden_by_a_later_alternative() {
    let broken = selecting("colour == 'green'", whole("gpu/green", 1));
    let pod = first_available(vec![broken, whole("gpu/any", 1)]);
    let error = run_pod(&mut cluster([node(&[80])]), &pod).unwrap_err();
    assert!(error.to_string().contains("colour"), "{error}");
}

#[test]
fn a_request_that_no_gpu_suits_is_not_told_to_wait() {
    let subrequest = selecting("index > 5", whole("gpu", 1));
    let error = run(&mut cluster([node(&[80])]), &[subrequest])
        .unwrap_err()
        .to_string();
    assert!(error.ends_with("1 not matched by its selectors. No GPU would suit it even if idle"));
}

#[test]
fn constraints_span_the_requests_that_they_name() {
    let subrequests = [whole("a", 1), whole("b", 1), whole("c", 1)];
    let place = |relation| {
        let pod = constrained(
            &subrequests,
            constraint(relation, Attribute::PcieRoot, &["a", "c"]),
        );
        gpus(&run_pod(&mut cluster([Node::new(&server(4), [])]), &pod).unwrap())
    };
    assert_eq!(place(Relation::Match), "0 2 1");
    assert_eq!(place(Relation::Distinct), "0 1 2");
}

#[test]
fn an_unmet_constraint_is_named() {
    let pod = constrained(
        &[whole("a", 3)],
        constraint(Relation::Match, Attribute::PcieRoot, &[]),
    );
    assert_eq!(
        run_pod(&mut cluster([Node::new(&server(4), [])]), &pod)
            .unwrap_err()
            .to_string(),
        "claim claim would fit, but no node has free GPUs that also meet matchAttribute pcieRoot"
    );
}

#[test]
fn a_constraint_needs_its_attribute_even_on_one_gpu() {
    let nodes = &mut cluster([node(&[80])]);
    let mut pod = constrained(
        &[whole("a", 1)],
        constraint(Relation::Distinct, Attribute::NumaNode, &[]),
    );
    let error = run_pod(nodes, &pod).unwrap_err().to_string();
    assert!(error.contains("1 without an attribute"), "{error}");
    pod.claims[0].constraints[0].attribute = None;
    assert!(matches!(
        run_pod(nodes, &pod),
        Err(NoFit::NoSuchAttribute { .. })
    ));
}

#[test]
fn an_earlier_alternative_wins_on_any_node() {
    let nodes = &mut cluster([node(&[80]), node(&[80, 80])]);
    let pod = first_available(vec![whole("gpu/two", 2), whole("gpu/one", 1)]);
    assert_eq!(run_pod(nodes, &pod).unwrap().claims[0][0].name, "gpu/two");
    assert_eq!(run_pod(nodes, &pod).unwrap().claims[0][0].name, "gpu/one");
    assert!(matches!(
        run_pod(nodes, &pod),
        Err(NoFit::Alternatives { .. })
    ));
}

#[test]
fn an_alternative_that_only_seems_to_fit_does_not_hide_a_node_where_it_does() {
    let mut pod = first_available(vec![whole("gpu/two", 2), whole("gpu/one", 1)]);
    pod.claims[0].constraints = vec![constraint(
        Relation::Match,
        Attribute::ProductName,
        &["gpu"],
    )];
    let mixed = (0..100).map(|_| node(&[80, 40]));
    let placement = run_pod(&mut cluster(mixed.chain([node(&[80; 8])])), &pod).unwrap();
    assert_eq!(placement.claims[0][0].name, "gpu/two");
}

#[test]
fn all_is_every_matching_gpu_and_at_least_one() {
    let nodes = &mut cluster([node(&[80, 40, 80])]);
    let of = |size: u32| {
        [all(selecting(
            &format!("productName == 'Card {size}GB'"),
            whole("gpu", 1),
        ))]
    };
    assert!(run(nodes, &of(16)).is_err());
    assert_eq!(gpus(&run(nodes, &of(80)).unwrap()), "0,2");
    assert!(run(nodes, &[all(whole("gpu", 1))]).is_err());
}

#[test]
fn admin_access_sees_gpus_in_use_and_books_nothing() {
    let nodes = &mut cluster([node(&[80, 80])]);
    run(nodes, &[whole("gpu", 1)]).unwrap();
    let placement = run(nodes, &[admin(all(whole("gpu", 1)))]).unwrap();
    assert_eq!(gpus(&placement), "0,1");
    assert!(placement.claims[0][0].admin);
    run(nodes, &[whole("gpu", 1)]).unwrap();
}

#[test]
fn admin_requests_of_one_claim_get_different_gpus() {
    let subrequests = [admin(whole("a", 1)), admin(whole("b", 1))];
    assert_eq!(
        gpus(&run(&mut cluster([node(&[80, 80])]), &subrequests).unwrap()),
        "0 1"
    );
}

#[test]
fn a_claim_holds_at_most_32_devices() {
    let place = |subrequests: &[Subrequest]| run(&mut cluster([node(&[80; 40])]), subrequests);
    assert!(place(&[whole("a", 16), whole("b", 16)]).is_ok());
    assert!(matches!(
        place(&[whole("a", 16), whole("b", 17)]),
        Err(NoFit::TooManyDevices(_))
    ));
    assert!(matches!(
        place(&[all(whole("a", 1))]),
        Err(NoFit::TooManyDevices(_))
    ));
}

#[test]
fn a_hopeless_search_stops_and_says_so() {
    let share = |at| {
        named(
            &format!("r{at}"),
            one_gpu(json!({"memory": format!("{}Mi", 100 + at)})),
        )
    };
    let last = constraint(
        Relation::Distinct,
        Attribute::PcieRoot,
        &["r27", "r28", "r29", "r30", "r31"],
    );
    let pod = constrained(&(0..32).map(share).collect::<Vec<_>>(), last);
    let nodes = &mut cluster((0..50).map(|_| Node::new(&server(8), [])));
    assert_eq!(run_pod(nodes, &pod), Err(NoFit::GaveUp));
}

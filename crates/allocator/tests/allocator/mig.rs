//! MIG: which profile a request gets, where it lies, and why it cannot have one.

use aliquot_allocator::{
    Cluster, Conflict, NoFit, Node, Placement, Pod, Relation, Resources, Subrequest,
};
use aliquot_api::{Attribute, Bytes, GpuUuid, Inventory, MigMode, MigPlacement, Sharing};
use serde_json::{Value, json};

use crate::cluster::*;

fn one_node(inventory: &Inventory) -> Cluster {
    cluster([Node::new(inventory, [])])
}

fn on_demand(gpus: usize) -> Cluster {
    one_node(&with_mig(inventory(&vec![79; gpus])))
}

/// One GPU, on which an admin has made `instances`.
fn prepared(instances: &[(&str, u8)]) -> Inventory {
    let mut inventory = with_mig(inventory(&[79]));
    let instances = instances
        .iter()
        .map(|(name, start)| placement(name, *start));
    set_mig(&mut inventory.gpus[0], MigMode::On, instances.collect());
    inventory
}

fn instances(placement: &Placement) -> Vec<MigPlacement> {
    let bookings = placement
        .claims
        .iter()
        .flatten()
        .flat_map(|r| r.gpus.values());
    bookings.filter_map(|booking| booking.mig.clone()).collect()
}

/// The instance that `subrequest` gets, or why it gets none.
fn outcome(cluster: &mut Cluster, subrequest: Subrequest) -> String {
    let placed = run(cluster, &[subrequest]);
    placed.map_or_else(|why| why.to_string(), |p| instances(&p)[0].to_string())
}

#[track_caller]
fn assert_outcome(cluster: &mut Cluster, subrequest: Subrequest, part: &str) {
    let outcome = outcome(cluster, subrequest);
    assert!(outcome.contains(part), "{outcome}");
}

fn orders<'a>(names: &[&'a str]) -> Vec<Vec<&'a str>> {
    (0..names.len()).fold(vec![names.to_vec()], |orders, at| {
        let swapped = orders.iter().flat_map(|order| {
            (at..names.len()).map(move |other| {
                let mut order = order.clone();
                order.swap(at, other);
                order
            })
        });
        swapped.collect()
    })
}

fn together(names: &[&str]) -> Pod {
    let subrequests = names.iter().enumerate();
    let subrequests = subrequests.map(|(at, name)| named(&format!("r{at}"), mig(name)));
    pod(&subrequests.collect::<Vec<_>>())
}

#[test]
fn the_smallest_profile_that_covers_the_size_is_taken() {
    for (mut config, profile) in [
        (json!({}), "1g.10gb "),
        (json!({"compute": 14}), "1g.10gb "),
        (json!({"compute": 15}), "2g.20gb "),
        (json!({"compute": 50}), "4g.40gb "),
        (json!({"compute": 100}), "7g.80gb "),
        (json!({"memory": "9Gi"}), "1g.10gb "),
        (json!({"memory": "10Gi"}), "1g.20gb "),
        (json!({"memory": "12.5%"}), "1g.10gb "),
        (json!({"memory": "25%"}), "1g.20gb "),
        (json!({"memory": "50%"}), "3g.40gb "),
        (json!({"memory": "100%"}), "7g.80gb "),
        (json!({"memory": "25%", "compute": 25}), "2g.20gb "),
        (json!({"memory": "80Gi"}), "1 too small"),
    ] {
        config["mig"] = json!({});
        assert_outcome(&mut on_demand(1), one_gpu(config), profile);
    }
}

#[test]
fn a_grant_has_its_profiles_size_and_is_not_whole() {
    let granted = &run(&mut on_demand(1), &[mig("7g.80gb")]).unwrap().claims[0][0];
    let booking = &granted.gpus[&GpuUuid::new("GPU-0")];
    assert!(!granted.whole && booking.managed.is_none());
    assert_eq!(booking.memory, Bytes::mib(81152));
    assert_eq!(booking.compute.unwrap().get(), 100);
}

#[test]
fn a_unit_names_its_profile() {
    let units = on_demand(1).free_units("a", &mig("3g.40gb"), |_| true);
    assert_eq!(units.kinds[0].mig_profile.as_deref(), Some("3g.40gb"));
}

#[test]
fn claims_that_arrive_one_by_one_fill_a_gpu_in_any_order() {
    for names in [
        ["1g.10gb", "1g.10gb", "2g.20gb", "3g.40gb"],
        ["1g.20gb", "1g.20gb", "1g.20gb", "2g.20gb"],
    ] {
        for order in orders(&names) {
            let nodes = &mut on_demand(2);
            let mut used = order
                .iter()
                .map(|name| gpus(&run(nodes, &[mig(name)]).unwrap()));
            assert!(used.all(|gpu| gpu == "0"), "{order:?}");
        }
    }
}

#[test]
fn a_pods_instances_are_arranged_together_in_any_order() {
    let with_3g = orders(&["1g.10gb", "1g.10gb", "2g.20gb", "3g.40gb"]);
    for order in [with_3g, orders(&["1g.10gb", "2g.20gb", "4g.40gb"])].concat() {
        let placement = run_pod(&mut on_demand(2), &together(&order)).unwrap();
        assert!(!gpus(&placement).contains('1'), "{order:?}");
    }
}

#[test]
fn matching_uuids_keeps_instances_off_a_gpu_that_has_room_for_only_some() {
    let nodes = &mut on_demand(2);
    run(nodes, &[mig("3g.40gb")]).unwrap();
    let mut pod = together(&["1g.10gb", "1g.10gb", "2g.20gb", "3g.40gb"]);
    pod.claims[0].constraints = vec![constraint(Relation::Match, Attribute::Uuid, &[])];
    assert_eq!(gpus(&run_pod(nodes, &pod).unwrap()), "1 1 1 1");
    assert!(matches!(run_pod(nodes, &pod), Err(NoFit::Together(4))));
}

#[test]
fn a_claim_can_fill_a_node_with_instances() {
    let placement = run_pod(&mut on_demand(4), &together(&["1g.10gb"; 28])).unwrap();
    assert_eq!(instances(&placement).len(), 28);
}

#[test]
fn a_partitioned_gpu_is_filled_before_another_nodes_is_cut() {
    let idle = || Node::new(&with_mig(inventory(&[79, 79])), []);
    let nodes = &mut cluster([idle(), idle(), idle()]);
    let places = (0..8).map(|_| run(nodes, &[mig("1g.10gb")]).unwrap());
    let places: Vec<_> = places.map(|p| (p.node, gpus(&p))).collect();
    assert!(places[..7].iter().all(|place| *place == places[0]));
    assert_ne!(places[7], places[0]);
}

#[test]
fn a_gpu_is_either_partitioned_or_not() {
    let nodes = &mut on_demand(1);
    run(nodes, &[mig("1g.10gb")]).unwrap();
    assert_outcome(nodes, one_gpu(json!({"memory": "1Gi"})), "another mode");
    assert_outcome(nodes, one_gpu(json!({})), "1 in use");

    let nodes = &mut on_demand(1);
    run(nodes, &[one_gpu(json!({"memory": "1Gi"}))]).unwrap();
    assert_outcome(nodes, mig("1g.10gb"), "another mode");
}

#[test]
fn a_mode_that_is_fixed_is_respected_and_used_first() {
    let mut inventory = with_mig(inventory(&[79, 79, 79, 16]));
    set_mig(&mut inventory.gpus[0], MigMode::Off, Vec::new());
    set_mig(&mut inventory.gpus[2], MigMode::On, Vec::new());
    inventory.gpus[3].mig = None;
    let nodes = &mut one_node(&inventory);
    assert_outcome(nodes, n_gpus(4, json!({})), "1 fixed in MIG mode");
    let three = n_gpus(3, json!({"mig": {}}));
    assert_outcome(nodes, three, "1 without MIG, 1 fixed out of MIG mode");
    assert_eq!(gpus(&run(nodes, &[mig("1g.10gb")]).unwrap()), "2");
}

#[test]
fn a_gpu_has_one_instance_with_media_engines() {
    let nodes = &mut on_demand(1);
    run(nodes, &[mig("1g.10gb+me")]).unwrap();
    assert_outcome(nodes, mig("1g.10gb+me"), "without a free place");
    let nodes = &mut one_node(&prepared(&[("1g.10gb+me", 3)]));
    assert_outcome(nodes, mig("1g.10gb+me"), "at slice 3");
    assert_outcome(nodes, mig("1g.10gb+me"), "without a free place");
}

#[test]
fn an_admins_instances_are_taken_first_and_others_are_cut_around_them() {
    let mut inventory = prepared(&[("2g.20gb", 2)]);
    let mig_state = inventory.gpus[0].mig.as_mut().unwrap();
    mig_state.unusable_instances = vec![placement("1g.10gb", 0)];
    let nodes = &mut one_node(&inventory);
    assert_outcome(nodes, mig("4g.40gb"), "an admin's MIG instances leave no");
    assert_outcome(nodes, mig("2g.20gb"), "2g.20gb at slice 2");
    assert_outcome(nodes, mig("1g.10gb"), "1g.10gb at slice 1");
    assert_outcome(nodes, mig("3g.40gb"), "3g.40gb at slice 4");
}

#[test]
fn a_gpu_that_refuses_changes_offers_only_an_admins_instances() {
    let mut inventory = prepared(&[("2g.20gb", 2)]);
    inventory.gpus[0].mig.as_mut().unwrap().refusal = Some("it is a vGPU".into());
    let nodes = &mut one_node(&inventory);
    assert_outcome(nodes, mig("1g.10gb"), "no MIG instance can be made");
    assert_outcome(nodes, mig("2g.20gb"), "2g.20gb at slice 2");
}

#[test]
fn an_admins_larger_instance_is_the_last_resort_of_a_claim_that_names_no_profile() {
    let halves = prepared(&[("3g.40gb", 0), ("3g.40gb", 4)]);
    let any = || one_gpu(json!({"mig": {}}));
    assert_outcome(&mut one_node(&halves), any(), "3g.40gb at");
    assert_outcome(&mut one_node(&halves), mig("1g.10gb"), "leave no place");
    let both = [halves, with_mig(inventory(&[79]))];
    let nodes = &mut cluster(both.iter().map(|inventory| Node::new(inventory, [])));
    assert_outcome(nodes, any(), "1g.10gb at");
}

#[test]
fn the_reason_names_the_profiles_that_exist_and_the_largest_that_is_free() {
    let nodes = &mut on_demand(1);
    run(nodes, &[mig("4g.40gb")]).unwrap();
    assert_eq!(
        outcome(nodes, mig("1g.5gb")),
        "request gpu of claim claim asks for a MIG instance with profile 1g.5gb, which no node has \
         free. GPUs ruled out: 1 without that MIG profile. The profiles that they have are \
         1g.10gb, 1g.10gb+me, 1g.20gb, 2g.20gb, 3g.40gb, 4g.40gb, 7g.80gb. \
         The largest profile that would fit now is 3g.40gb"
    );
    let too_much = one_gpu(json!({"memory": "12Gi", "mig": {"profile": "1g.10gb"}}));
    assert_outcome(nodes, too_much, "has less than its memory or compute");
}

#[test]
fn each_instance_under_mps_has_a_daemon_of_its_own() {
    let mps = |config: Value| {
        one_gpu(
            json!({"compute": 14, "mig": {}, "sharing": {"strategy": "MPS", "mpsConfig": config}}),
        )
    };
    let nodes = &mut on_demand(1);
    let placement = run(nodes, &[mps(json!({}))]).unwrap();
    let Sharing::Mps(client) = &placement.claims[0][0].sharing else {
        panic!("not MPS");
    };
    assert_eq!(client.audience.scope, "claim/uid");
    assert_eq!(client.thread_percentage, None);

    let greedy = mps(json!({"defaultPinnedDeviceMemoryLimit": "10Gi"}));
    assert_outcome(nodes, greedy, "less than its MPS memory limit");
    let one_slot = Resources {
        pods: 1,
        ..Resources::default()
    };
    nodes.set_resources(placement.node, one_slot, one_slot);
    assert_outcome(nodes, mps(json!({})), "no pod slot left for an MPS daemon");
}

#[test]
fn a_waiting_instance_holds_the_gpu_with_the_least_to_vacate() {
    let nodes = &mut on_demand(2);
    run(nodes, &[mig("7g.80gb")]).unwrap();
    let id = run(nodes, &[mig("1g.10gb")]).unwrap().node;
    let nearest = nodes.nearest(&together(&["7g.80gb"]), |_| true);
    assert_eq!(nearest, Some((id, vec![GpuUuid::new("GPU-1")])));
    nodes.set_holds(id, vec![(GpuUuid::new("GPU-1"), 1)]);
    assert_outcome(nodes, mig("1g.10gb"), "1 kept for a waiting pod");
}

#[test]
fn booking_refuses_an_instance_that_cannot_be_made() {
    let granted = |at: MigPlacement| {
        let mut requests = run(&mut on_demand(1), &[mig("1g.10gb")])
            .unwrap()
            .claims
            .concat();
        requests[0].gpus.values_mut().next().unwrap().mig = Some(at);
        requests
    };
    let mut node = Node::new(&prepared(&[("2g.20gb", 0)]), []);
    node.book(&granted(placement("3g.40gb", 4))).unwrap();
    let mut book = |name, start| node.book(&granted(placement(name, start)));
    assert!(matches!(
        book("1g.10gb", 5),
        Err(Conflict::InstanceInTheWay(..))
    ));
    for (name, start) in [("1g.10gb", 1), ("2g.20gb", 3)] {
        assert!(matches!(
            book(name, start),
            Err(Conflict::ImpossibleInstance(..))
        ));
    }
    book("2g.20gb", 0).unwrap();

    let whole = run(&mut on_demand(1), &[one_gpu(json!({}))])
        .unwrap()
        .claims
        .concat();
    assert!(Node::new(&prepared(&[]), []).book(&whole).is_err());
    let mut node = Node::new(&with_mig(inventory(&[79])), &whole);
    let refused = node.book(&granted(placement("1g.10gb", 0)));
    assert!(matches!(refused, Err(Conflict::Mode(_))));
}

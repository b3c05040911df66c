//! Each test here shows one rule.

use aliquot_allocator::{ConfigSources, Conflict, NoFit, Node, Pod, Subrequest};
use aliquot_api::{Bytes, Sharing, Version};
use serde_json::{Value, json};

use crate::cluster::{
    cluster, gpus, inventory, n_gpus, node, one_gpu, parse, pod, resolved, run, run_pod,
};

fn mps(memory: &str, config: Value) -> Value {
    json!({"memory": memory, "sharing": {"strategy": "MPS", "mpsConfig": config}})
}

/// Whether `second` joins `first` on a lone GPU.
fn share_a_gpu(first: Subrequest, second: Subrequest) -> bool {
    joins(first, pod(&[second]))
}

fn joins(first: Subrequest, second: Pod) -> bool {
    let nodes = &mut cluster([node(&[80])]);
    run(nodes, &[first]).expect("the GPU is idle");
    run_pod(nodes, &second).is_ok()
}

fn in_namespace_b(subrequest: Subrequest) -> Pod {
    let mut pod = pod(&[subrequest]);
    pod.claims[0].claim.namespace = "b".into();
    pod
}

#[test]
fn four_quarters_fill_a_gpu_and_a_fifth_is_told_why_it_waits() {
    let nodes = &mut cluster([node(&[79])]);
    let quarter = [one_gpu(json!({"memory": "25%"}))];
    for _ in 0..4 {
        run(nodes, &quarter).unwrap();
    }
    assert_eq!(
        run(nodes, &quarter).unwrap_err().to_string(),
        "request gpu of claim claim asks for memory 25%, which no node has free. \
         GPUs ruled out: 1 short of memory. Nothing would fit until another claim lets go"
    );
}

#[test]
fn the_share_that_is_said_to_fit_does() {
    let nodes = &mut cluster([node(&[80, 16])]);
    run(nodes, &[one_gpu(json!({"memory": "50Gi", "compute": 40}))]).unwrap();
    let error = run(nodes, &[one_gpu(json!({"memory": "40Gi"}))]).unwrap_err();
    assert!(
        error.to_string().ends_with(
            "GPUs ruled out: 1 too small, 1 short of memory. \
             The largest share that would fit now is memory 30Gi, compute 60"
        ),
        "{error}"
    );
    run(nodes, &[one_gpu(json!({"memory": "30Gi", "compute": 60}))]).unwrap();
}

#[test]
fn only_a_size_that_no_gpu_has_is_called_too_large() {
    let why = |count, memory| {
        let request = n_gpus(count, json!({"memory": memory}));
        let error = run(&mut cluster([node(&[80, 16])]), &[request]).unwrap_err();
        error.to_string()
    };
    assert!(why(1, "400Gi").contains("which no GPU is large enough for"));
    assert!(why(2, "40Gi").contains("which no node has free"));
}

#[test]
fn too_high_a_count_is_told_the_count_that_fits() {
    let error = run(
        &mut cluster([node(&[80; 2]), node(&[80; 3])]),
        &[n_gpus(4, json!({}))],
    )
    .unwrap_err();
    assert!(
        error.to_string().ends_with("A count of 3 would fit now"),
        "{error}"
    );
}

#[test]
fn a_percentage_is_of_the_gpu_that_is_picked() {
    let placement = run(
        &mut cluster([node(&[80, 16])]),
        &[n_gpus(2, json!({"memory": "25%"}))],
    )
    .unwrap();
    let sizes: Vec<_> = placement.claims[0][0]
        .gpus
        .values()
        .map(|b| b.memory)
        .collect();
    assert_eq!(sizes, [Bytes::gib(20), Bytes::gib(4)]);
}

#[test]
fn a_share_joins_a_used_gpu_before_it_takes_an_idle_one() {
    let nodes = &mut cluster([node(&[80, 80]), node(&[80, 80])]);
    let quarter = [one_gpu(json!({"memory": "25%"}))];
    let first = run(nodes, &quarter).unwrap();
    let second = run(nodes, &quarter).unwrap();
    assert_eq!((first.node, gpus(&first)), (second.node, gpus(&second)));
}

#[test]
fn compute_rules_decide_who_joins() {
    let memory = || one_gpu(json!({"memory": "1Gi"}));
    let compute = |percent: u8| one_gpu(json!({"memory": "1Gi", "compute": percent}));
    assert!(share_a_gpu(compute(60), compute(40)));
    assert!(!share_a_gpu(compute(60), compute(41)));
    assert!(share_a_gpu(compute(99), memory()));
    assert!(!share_a_gpu(compute(100), memory()));
    assert!(!share_a_gpu(memory(), compute(100)));
}

#[test]
fn modes_do_not_mix() {
    let sliced = |interval: &str| {
        one_gpu(json!({"memory": "1Gi", "sharing": {"timeSlicingConfig": {"interval": interval}}}))
    };
    assert!(joins(sliced("Long"), in_namespace_b(sliced("Long"))));
    assert!(!share_a_gpu(sliced("Long"), sliced("Short")));
    assert!(!share_a_gpu(
        sliced("Default"),
        one_gpu(mps("1Gi", json!({})))
    ));
    assert!(!share_a_gpu(sliced("Default"), one_gpu(json!({}))));
    assert!(!share_a_gpu(one_gpu(json!({})), sliced("Default")));
}

#[test]
fn an_mps_daemon_serves_one_scope() {
    let scoped = |scope: &str| {
        let sources = ConfigSources {
            class: parse(mps("1Gi", json!({"scope": scope}))),
            ..ConfigSources::default()
        };
        resolved(1, sources).unwrap()
    };
    let mut other_claim = pod(&[scoped("Claim")]);
    other_claim.claims[0].claim.uid = aliquot_api::ClaimUid::new("other");
    assert!(share_a_gpu(scoped("Namespace"), scoped("Namespace")));
    assert!(!joins(
        scoped("Namespace"),
        in_namespace_b(scoped("Namespace"))
    ));
    assert!(joins(scoped("Cluster"), in_namespace_b(scoped("Cluster"))));
    assert!(!joins(scoped("Claim"), other_claim));
}

#[test]
fn an_mps_daemon_serves_one_user_unless_it_is_multi_user() {
    let as_user = |user, multi_user: bool| Subrequest {
        user: Some(user),
        ..one_gpu(mps("1Gi", json!({"multiUser": multi_user})))
    };
    assert!(!share_a_gpu(as_user(1, false), as_user(2, false)));
    assert!(share_a_gpu(as_user(1, true), as_user(2, true)));
    assert!(!share_a_gpu(as_user(1, true), as_user(1, false)));
}

#[test]
fn a_pod_that_states_no_user_shares_roots_daemon_unless_multi_user_is_ruled_out() {
    let stating = |user, config| Subrequest {
        user,
        ..one_gpu(mps("1Gi", config))
    };
    let silent = || stating(None, json!({}));
    assert!(share_a_gpu(silent(), stating(Some(0), json!({}))));
    assert!(!share_a_gpu(silent(), stating(Some(1), json!({}))));
    let single = |user| stating(user, json!({"multiUser": false}));
    assert!(!share_a_gpu(silent(), single(None)));
    assert!(share_a_gpu(single(Some(1)), stating(Some(1), json!({}))));
}

#[test]
fn an_mps_daemon_serves_one_set_of_gpus() {
    let nodes = &mut cluster([node(&[80; 4])]);
    let mut place =
        |count, memory| gpus(&run(nodes, &[n_gpus(count, mps(memory, json!({})))]).unwrap());
    assert_eq!(place(2, "50Gi"), "0,1");
    assert_eq!(place(1, "1Gi"), "2");
    assert_eq!(place(2, "30Gi"), "0,1");
}

#[test]
fn mps_goes_only_where_the_driver_has_it() {
    let mut old = inventory(&[80]);
    old.driver.as_mut().unwrap().version = Version::new("550.163.01");
    let mut pascal = inventory(&[80]);
    pascal.gpus[0].cuda_compute_capability = Version::new("6.0");
    let nodes = &mut cluster([Node::new(&old, []), Node::new(&pascal, [])]);
    let error = run(nodes, &[one_gpu(mps("1Gi", json!({"multiUser": true})))]).unwrap_err();
    let error = error.to_string();
    assert!(
        error.contains("1 without MPS") && error.contains("1 without multi-user"),
        "{error}"
    );
}

#[test]
fn a_gpu_takes_48_claims() {
    let nodes = &mut cluster([node(&[80])]);
    let small = [one_gpu(mps("1Gi", json!({})))];
    assert_eq!((0..60).filter(|_| run(nodes, &small).is_ok()).count(), 48);
}

#[test]
fn a_share_limits_each_of_its_mps_processes() {
    let config = json!({"compute": 25, "sharing": {"strategy": "MPS"}});
    let request = run(&mut cluster([node(&[80])]), &[one_gpu(config)])
        .unwrap()
        .claims
        .remove(0)
        .remove(0);
    let Sharing::Mps(client) = &request.sharing else {
        panic!("not MPS")
    };
    assert_eq!(client.thread_percentage.unwrap().get(), 25);
    let booking = request.gpus.values().next().unwrap();
    assert_eq!(booking.process_memory_limit, Some(Bytes::gib(20)));
}

#[test]
fn a_limit_by_uuid_brings_that_gpu() {
    let config = mps(
        "8Gi",
        json!({"defaultPerDevicePinnedMemoryLimit": {"GPU-2": "1Gi"}}),
    );
    assert_eq!(
        gpus(&run(&mut cluster([node(&[80; 4])]), &[one_gpu(config)]).unwrap()),
        "2"
    );
}

#[test]
fn a_limit_above_a_percentage_share_needs_a_larger_gpu() {
    let config = mps("25%", json!({"defaultPinnedDeviceMemoryLimit": "10Gi"}));
    assert_eq!(
        gpus(&run(&mut cluster([node(&[16, 80])]), &[one_gpu(config)]).unwrap()),
        "1"
    );
}

#[test]
fn a_limit_above_a_whole_gpu_needs_a_larger_one() {
    let sharing =
        json!({"strategy": "MPS", "mpsConfig": {"defaultPinnedDeviceMemoryLimit": "20Gi"}});
    let pod = [one_gpu(json!({"sharing": sharing}))];
    let cluster = &mut cluster([node(&[16, 80])]);
    assert_eq!(gpus(&run(cluster, &pod).unwrap()), "1");
    let error = run(cluster, &pod).unwrap_err().to_string();
    assert!(error.contains("less than its MPS memory limit"), "{error}");
}

#[test]
fn one_container_never_holds_two_shares_of_a_gpu() {
    let of = |container: &str| Subrequest {
        containers: [container.to_owned()].into(),
        ..one_gpu(json!({"memory": "1Gi"}))
    };
    assert_eq!(
        gpus(&run(&mut cluster([node(&[80; 2])]), &[of("a"), of("b")]).unwrap()),
        "0 0"
    );
    assert_eq!(
        gpus(&run(&mut cluster([node(&[80; 2])]), &[of("a"), of("a")]).unwrap()),
        "0 1"
    );
    assert_eq!(
        run(&mut cluster([node(&[80])]), &[of("a"), of("a")]),
        Err(NoFit::Together(2))
    );
}

#[test]
fn an_early_request_gives_way_to_a_later_one() {
    let pod = ["10Gi", "16Gi", "70Gi"].map(|memory| one_gpu(json!({"memory": memory})));
    assert_eq!(
        gpus(&run(&mut cluster([node(&[16, 80])]), &pod).unwrap()),
        "1 0 1"
    );
}

#[test]
fn a_booking_that_fails_halfway_changes_nothing() {
    let half = one_gpu(json!({"memory": "50%"}));
    let placement = run(&mut cluster([node(&[80])]), &[half.clone(), half.clone()]).unwrap();
    let mut node = node(&[80]);
    node.book(&placement.claims[0][..1]).unwrap();
    let before = node.clone();
    assert!(matches!(
        node.book(&placement.claims[0]),
        Err(Conflict::Memory { .. })
    ));
    assert_eq!(node, before);
}

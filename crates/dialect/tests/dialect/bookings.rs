//! What a pod of several containers books, and what each is held to.

use aliquot_api::Bytes;
use aliquot_dialect::{Dialects, Translation};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::{assert_refused, container, items, requests, translate, yaml};

/// Each container is a role and its limits.
fn pod_of(containers: &[(&str, impl AsRef<str>)]) -> Value {
    let (mut init, mut main) = (Vec::new(), Vec::new());
    for (role, limits) in containers {
        let mut container = container(role, limits.as_ref());
        if *role == "sidecar" {
            container["restartPolicy"] = "Always".into();
        }
        match *role {
            "main" => main.push(container),
            _ => init.push(container),
        }
    }
    json!({"spec": {"containers": main, "initContainers": init}})
}

fn containers(pod: &Value) -> impl Iterator<Item = &Value> {
    items(&pod["spec"]["initContainers"]).chain(items(&pod["spec"]["containers"]))
}

fn held(container: &Value) -> Vec<usize> {
    let claims = items(&container["resources"]["claims"]);
    let names = claims.filter_map(|claim| claim["request"].as_str()?.strip_prefix("gpu-"));
    names
        .map(|index| index.parse().expect("a number"))
        .collect()
}

fn own_limits(container: &Value) -> Option<&str> {
    let mut env = items(&container["env"]);
    env.find(|entry| entry["name"] == "ALIQUOT_CONTAINER_LIMITS")?["value"].as_str()
}

/// `holders` has each container's requests, and then its own limits, as `01 memory-mib=5`.
#[track_caller]
fn assert_plan(dialect: &str, pod: &Value, booked: &str, holders: &[&str]) {
    let Translation { pod, claim, .. } = translate(dialect, pod);
    let described = containers(&pod).map(|container| {
        let held = String::from_iter(held(container).iter().map(usize::to_string));
        let own = own_limits(container).and_then(|text| text.split_once(','));
        own.map_or(held.clone(), |(_, limits)| format!("{held} {limits}"))
    });
    assert_eq!(requests(&claim), yaml(booked));
    assert_eq!(Vec::from_iter(described), holders);
}

fn mib(mib: u64) -> String {
    format!("nvidia.com/gpumem: {mib}")
}

#[test]
fn init_containers_that_grow_use_one_booking_and_keep_their_own_limits() {
    let pod = pod_of(&[45_000, 50_000, 55_000].map(|size| ("init", mib(size))));
    let holders = ["0 memory-mib=45000", "0 memory-mib=50000", "0"];
    assert_plan("hami", &pod, "[{memory: 55000Mi}]", &holders);
}

#[test]
fn containers_that_run_together_divide_what_an_init_container_leaves() {
    let roles = [("init", 10), ("sidecar", 1), ("main", 4), ("main", 4)];
    let pod = pod_of(&roles.map(|(role, size)| (role, mib(size))));
    let holders = ["0", "0 memory-mib=1", "0 memory-mib=4", "0 memory-mib=4"];
    assert_plan("hami", &pod, "[{memory: 10Mi}]", &holders);
}

#[test]
fn a_booking_has_the_most_of_memory_and_of_compute() {
    let pod = pod_of(&[
        ("init", "nvidia.com/gpumem: 8, nvidia.com/gpucores: 10"),
        ("main", "nvidia.com/gpumem: 2, nvidia.com/gpucores: 50"),
    ]);
    let holders = ["0 memory-mib=8,compute=10", "0 memory-mib=2,compute=50"];
    assert_plan("hami", &pod, "[{memory: 8Mi, compute: 50}]", &holders);
}

#[test]
fn an_init_containers_compute_does_not_throttle_a_container_that_sets_none() {
    let capped = "nvidia.com/gpumem: 1, nvidia.com/gpucores: 10";
    let holders = ["0 memory-mib=1,compute=10", "0"];
    for role in ["init", "sidecar", "main"] {
        let pod = pod_of(&[("init", capped), (role, &*mib(8))]);
        assert_plan("hami", &pod, "[{memory: 8Mi}]", &holders);
    }
    let pod = pod_of(&[("init", &*mib(8)), ("main", capped)]);
    let booked = requests(&translate("hami", &pod).claim);
    assert_eq!(booked, yaml("[{memory: 8Mi, compute: 10}]"));
}

#[test]
fn an_init_containers_whole_gpu_becomes_a_share_for_the_others() {
    let pod = pod_of(&[
        ("init", "nvidia.com/gpu: 2"),
        ("main", "nvidia.com/gpumem-percentage: 25"),
    ]);
    let booked = "[{managedMemory: false, memory: 100%, compute: 100}, {}]";
    assert_plan("hami", &pod, booked, &["01", "0 memory-basis-points=2500"]);
}

#[test]
fn a_size_and_a_percentage_book_whichever_is_larger_on_the_card() {
    let mut pod = pod_of(&[
        ("init", "nvidia.com/gpumem: 38912"),
        ("main", "nvidia.com/gpumem-percentage: 50"),
    ]);
    let ways = |pod: &Value| {
        let devices = &translate("hami", pod).claim["devices"];
        assert_eq!(items(&devices["requests"]).count(), 1);
        let ways = items(&devices["requests"][0]["firstAvailable"]).zip(items(&devices["config"]));
        Vec::from_iter(ways.map(|(way, config)| {
            let test = way["selectors"][0]["cel"]["expression"].as_str().unwrap();
            aliquot_selector::Selector::compile(test).unwrap();
            let (_, test) = test.split_once("].").unwrap();
            format!("{test}: {}", config["opaque"]["parameters"]["memory"])
        }))
    };
    let expected = [
        r#"bookableMemory.compareTo(quantity("76Gi")) >= 0: "50%""#,
        r#"bookableMemory.compareTo(quantity("76Gi")) < 0: "38Gi""#,
    ];
    assert_eq!(ways(&pod), expected);

    pod["metadata"] = yaml("annotations: {nvidia.com/vgpu-mode: mig}");
    assert!(ways(&pod)[0].starts_with(r#"memory.compareTo(quantity("82688Mi")) >= 0"#));
}

#[test]
fn under_mps_only_containers_of_one_user_have_a_booking_in_common() {
    let mut pod = pod_of(&[("init", mib(8)), ("main", mib(2))]);
    pod["metadata"] = yaml("annotations: {nvidia.com/vgpu-mode: mps}");
    let count = |pod: &Value| items(&requests(&translate("hami", pod).claim)).count();
    assert_eq!(count(&pod), 1);
    pod["spec"]["containers"][0]["securityContext"] = yaml("runAsUser: 1000");
    assert_eq!(count(&pod), 2);
}

#[test]
fn a_container_with_a_claim_of_its_own_is_given_no_limit_that_would_lower_that() {
    let mut pod = pod_of(&[("init", mib(8)), ("main", mib(2))]);
    pod["spec"]["containers"][0]["resources"]["claims"] = yaml("[{name: own}]");
    assert_plan("hami", &pod, "[{memory: 2Mi}, {memory: 8Mi}]", &["1", "0"]);
}

#[test]
fn a_pod_of_very_many_containers_is_refused() {
    assert_refused("hami", &pod_of(&vec![("init", mib(1)); 65]), "at most 64");
}

/// The names and the claims are those that 0.1.0 gave these pods.
#[test]
fn a_pod_that_0_1_0_admitted_gets_the_requests_that_it_names() {
    let owed = |dialect: &str, containers: &[(&str, &str, &str)]| {
        let mut pod = pod_of(&Vec::from_iter(containers.iter().map(|c| (c.0, c.1))));
        let mut names = containers.iter().map(|(.., names)| names);
        for list in ["initContainers", "containers"] {
            for container in pod["spec"][list].as_array_mut().unwrap() {
                let record =
                    json!({"dialect": dialect, "limits": container["resources"]["limits"]});
                let claims = (names.next().unwrap().chars())
                    .map(|at| json!({"name": "aliquot-limits", "request": format!("gpu-{at}")}));
                container["resources"] = json!({"claims": Value::from_iter(claims)});
                container["env"] = json!([{"name": "ALIQUOT_LIMITS", "value": record.to_string()}]);
            }
        }
        pod["spec"]["resourceClaims"] = yaml("[{name: aliquot-limits, resourceClaimName: a}]");
        requests(&Dialects::built_in().owed(&pod).unwrap().unwrap().spec)
    };
    let shares = [
        ("sidecar", "nvidia.com/gpumem: 8", "0"),
        ("init", "nvidia.com/gpumem: 1", "1"),
        ("init", "nvidia.com/gpumem: 4", "3"),
        ("main", "nvidia.com/gpumem: 2", "1"),
        ("main", "nvidia.com/gpumem: 2", "2"),
    ];
    let sizes = "[{memory: 8Mi}, {memory: 2Mi}, {memory: 2Mi}, {memory: 4Mi}]";
    assert_eq!(owed("hami", &shares), yaml(sizes));
    let whole = [
        ("init", "nvidia.com/gpu: 1", "2"),
        ("init", "nvidia.com/gpu: 7", "234"),
        ("sidecar", "nvidia.com/gpu: 1", "1"),
        (
            "main",
            "nvidia.com/gpu: 4, nvidia.com/mig-1g.10gb: 2",
            "023",
        ),
    ];
    let counts = "[{mig: {profile: 1g.10gb}, count: 2}, {}, {}, {count: 3}, {count: 3}]";
    assert_eq!(owed("nvidia", &whole), yaml(counts));
}

/// A role, a count of GPUs, and the MiB on each.
type Asking = (&'static str, u64, u64);

fn any_pod(most_gpus: u64) -> impl Strategy<Value = Vec<Asking>> {
    let asking = move |roles| (prop::sample::select(roles), 1..=most_gpus, 1..12_u64);
    let init = prop::collection::vec(asking(vec!["init", "init", "sidecar"]), 0..5);
    let main = prop::collection::vec(asking(vec!["main"]), 1..4);
    (init, main).prop_map(|(init, main)| [init, main].concat())
}

/// For each moment in the pod's life, the containers that run then.
fn moments(pod: &[Asking]) -> Vec<Vec<usize>> {
    let running = |now: usize| (0..=now).filter(move |at| *at == now || pod[*at].0 != "init");
    (0..pod.len()).map(|now| running(now).collect()).collect()
}

fn most_at_once(pod: &[Asking], amount: impl Fn(usize) -> u64) -> u64 {
    let sums = moments(pod).into_iter();
    let sums = sums.map(|running| running.into_iter().map(&amount).sum());
    sums.max().unwrap_or(0)
}

/// Each request's count and MiB.
fn booked(claim: &Value) -> Vec<(u64, u64)> {
    let size = |request: &Value| request["memory"].as_str()?.parse::<Bytes>().ok();
    let read = |request: &Value| {
        let count = request["count"].as_u64().unwrap_or(1);
        (count, size(request).map_or(0, Bytes::as_mib))
    };
    items(&requests(claim)).map(read).collect()
}

fn shares(pod: &[Asking]) -> Value {
    let limits = |count, size| format!("nvidia.com/gpu: {count}, {}", mib(size));
    let containers = pod.iter().map(|(role, n, size)| (*role, limits(n, *size)));
    pod_of(&Vec::from_iter(containers))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_pod_books_as_many_whole_gpus_as_run_at_once(pod in any_pod(4)) {
        let limits = pod.iter().map(|(role, count, _)| (*role, format!("nvidia.com/gpu: {count}")));
        let claim = translate("nvidia", &pod_of(&Vec::from_iter(limits))).claim;
        let gpus: u64 = booked(&claim).iter().map(|(count, _)| count).sum();
        prop_assert_eq!(gpus, most_at_once(&pod, |at| pod[at].1));
    }

    #[test]
    fn each_container_has_its_own_limit_and_room_for_it_at_every_moment(pod in any_pod(3)) {
        let dialects = Dialects::built_in();
        let admitted = dialects.admit(&shares(&pod), Some("hami"), "a").unwrap().unwrap();
        let (requests, all) = (booked(&admitted.claim), Vec::from_iter(containers(&admitted.pod)));
        for (container, (_, count, size)) in all.iter().zip(&pod) {
            let own = Vec::from_iter(held(container).into_iter().map(|at| requests[at]));
            prop_assert_eq!(own.iter().map(|(count, _)| count).sum::<u64>(), *count);
            match own_limits(container) {
                Some(limits) => prop_assert_eq!(limits.rsplit('=').next(), Some(&*size.to_string())),
                None => prop_assert!(own.iter().all(|(_, booked)| booked == size)),
            }
        }
        for (index, (_, size)) in requests.iter().enumerate() {
            let uses = |at: usize| if held(all[at]).contains(&index) { pod[at].2 } else { 0 };
            prop_assert_eq!(most_at_once(&pod, uses), *size);
            prop_assert!((0..pod.len()).any(|at| uses(at) == *size));
        }
        let again = dialects.admit(&admitted.pod, None, "a").unwrap().unwrap();
        prop_assert_eq!(&again.pod, &admitted.pod);
        prop_assert_eq!(dialects.owed(&admitted.pod).unwrap().unwrap().spec, admitted.claim);
    }

    /// Shares on several GPUs cannot always be cut as finely as CPU, but these can.
    #[test]
    fn a_pod_books_the_most_memory_that_runs_at_once(pod in any_pod(1)) {
        let claim = translate("hami", &shares(&pod)).claim;
        let total: u64 = booked(&claim).iter().map(|(_, size)| size).sum();
        let at_once = most_at_once(&pod, |at| pod[at].2);
        let sizes = |init: bool| pod.iter().filter(move |c| (c.0 == "init") == init).map(|c| c.2);
        let largest_init = sizes(true).max().unwrap_or(0);
        let last_init = pod.iter().rposition(|c| c.0 == "init").unwrap_or(0);
        let is_alone = pod[..last_init].iter().all(|c| c.0 == "init");
        let is_covered = sizes(false).any(|size| size >= largest_init);
        if at_once == largest_init || (is_alone && is_covered) {
            prop_assert_eq!(total, at_once);
        }
        prop_assert!(at_once <= total && total <= largest_init + sizes(false).sum::<u64>());
    }
}

//! LimitRanges and ResourceQuotas on the names that become claims.

use std::thread;

use aliquot_e2e::{Node, Pod, eventually, kubectl_line, until, yaml};
use k8s_openapi::api::core::v1::{self as core, LimitRange, ResourceQuota};

use super::{limited, sizes};
use crate::assert_mentions;
use crate::budgets::{child, limit};

#[test]
#[ignore = "needs a cluster"]
fn a_limit_range_gives_its_default_and_holds_its_bounds() {
    let node = Node::lease();
    let namespace = node.namespace().speaking("hami");
    namespace.create::<LimitRange>(yaml(
        "{metadata: {name: default}, spec: {limits: [{type: Container, default: {nvidia.com/gpumem: 2k}}]}}",
    ));
    let pod = |name, mib: u64| limited(&namespace, name, &format!("nvidia.com/gpumem: '{mib}'"));
    let (asks, silent) = (pod("asks", 8000).create(), namespace.pod("silent").create());
    assert_eq!([&asks, &silent].map(sizes), [[8000], [2000]]);
    let none = namespace.dry_run::<core::Pod>(pod("none", 0).manifest());
    assert_eq!(none.unwrap().spec.unwrap().resource_claims, None);

    kubectl_line(&format!(
        "-n {} delete limitrange default",
        namespace.name()
    ));
    namespace.create::<LimitRange>(yaml(
        "metadata: {name: bounds}
spec:
  limits:
  - {type: Container, min: {nvidia.com/gpumem: 1k}, max: {nvidia.com/gpumem: 9k},
     maxLimitRequestRatio: {nvidia.com/gpumem: '1'}}
  - {type: Pod, min: {nvidia.com/gpumem: 3k}, max: {nvidia.com/gpumem: 10k}}",
    ));
    let two = |main: u64, second: u64| {
        let mut manifest = pod("two", main).container("second", &[]).manifest();
        let limits = format!("limits: {{nvidia.com/gpumem: '{second}'}}");
        manifest["spec"]["containers"][1]["resources"] = yaml(&limits);
        manifest
    };
    let admit = |main, second| namespace.dry_run::<core::Pod>(two(main, second));
    eventually("the bounds to be known", || {
        admit(1000, 1000)
            .err()
            .filter(|why| why.contains("asks for"))
    });
    for (main, second, reason) in [
        (9001, 999, "is 9k, but container main asks for 9001"),
        (5000, 999, "is 1k, but container second asks for 999"),
        (5000, 5001, "is 10k, but the pod asks for 10001"),
        (1000, 1000, "is 3k, but the pod asks for 2000"),
    ] {
        assert_mentions(&admit(main, second).unwrap_err(), &["bounds", reason]);
    }
    until("a pod within them to pass", || admit(6000, 4000).is_ok());
    let within = Pod::new(&namespace.create(two(6000, 4000)));
    assert_eq!(sizes(&within), [6000]);
    assert_eq!(sizes(&within.container("second")), [4000]);

    // The original is older than this LimitRange, whose default is its max.
    let image = aliquot_e2e::IMAGE;
    let copy = format!("debug asks --copy-to=copy --profile=baseline --set-image main={image}");
    kubectl_line(&format!("-n {} {copy}", namespace.name()));
    assert_eq!(sizes(&Pod::new(&namespace.get("copy"))), [8000]);
}

#[test]
#[ignore = "needs a cluster"]
fn a_quota_holds_under_a_budget_for_pods_that_come_at_once() {
    let node = Node::lease();
    let parent = node.namespace();
    let namespace = child(&node, &parent).speaking("hami");
    limit(&parent, "{memory: 40Gi}");
    namespace.create::<ResourceQuota>(yaml(
        "{metadata: {name: gpus}, spec: {hard: {requests.nvidia.com/gpumem: 2k}, scopes: [NotTerminating]}}",
    ));
    let pod =
        |name: &str, mib: u64| limited(&namespace, name, &format!("nvidia.com/gpumem: '{mib}'"));
    let large = limited(&namespace, "large", "aliquot.dev/gpu-memory: 3Gi").create();
    let manifests = ["a", "b", "c"].map(|name| pod(name, 1000).manifest());
    let pods = thread::scope(|scope| {
        let create = |manifest| scope.spawn(|| Pod::new(&namespace.create(manifest)));
        manifests.map(create).map(|made| made.join().unwrap())
    });
    large.wait_for_verdict("OverQuota");
    until("two grants", || node.grants().len() == 2);

    let timed = pod("timed", 5000).spec("activeDeadlineSeconds: 600");
    assert_eq!(sizes(&timed.create()), [5000]);
    let is_running = |pod: &&Pod| pod.is_running();
    until("two of the three", || {
        pods.iter().filter(is_running).count() == 2
    });
    let waiting = pods.iter().find(|pod| !is_running(pod)).unwrap();
    let why = waiting.wait_for_verdict("OverQuota");
    assert_mentions(&why, &["ResourceQuota gpus", "nvidia.com/gpumem to 2000Mi"]);
    pods.iter().find(is_running).unwrap().clone().delete();
    assert_eq!(sizes(waiting), [1000]);
}

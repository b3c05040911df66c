//! GPUs that fail, come back, or are used from outside Kubernetes.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use aliquot_api::{Bytes, Inventory, RESERVED_ANNOTATION};
use aliquot_e2e::{Node, Undo, aliquot, gpu, kubectl, until};

use crate::assert_mentions;

/// How many devices the kubelet has heard to be unhealthy.
fn unhealthy_for_kubelet(node: &Node) -> usize {
    let state = node.sh("cat /proc/1/root/var/lib/kubelet/dra_health_state");
    state.matches(r#""Unhealthy""#).count()
}

#[test]
#[ignore = "needs a cluster"]
fn xid_79_moves_claims_elsewhere_until_the_gpu_is_back_and_xid_31_changes_nothing() {
    let node = Node::lease().with_gpus(2);
    let namespace = node.namespace();
    let share = "{memory: 1Gi, placement: {gpu: Binpack}}";
    let gpu_of = |name| {
        namespace
            .pod(name)
            .gpu(share)
            .start()
            .probe()
            .remove(0)
            .uuid
    };
    let first = namespace.pod("first").gpu(share).start();
    let uuid = first.probe().remove(0).uuid;

    // An earlier test may have raised one too.
    let counts = || {
        let metrics = node.plugin_get("/metrics");
        let lines = metrics.lines().filter(|line| line.contains(r#"xid="31""#));
        BTreeSet::from_iter(lines.map(String::from))
    };
    let before = counts();
    node.control(&uuid, "xid 31");
    until("the XID to be counted", || counts() != before);
    assert_eq!(gpu_of("after-31"), uuid);
    assert_eq!(first.events("GPUUnhealthy"), [""; 0]);

    let lost = node.harm(&uuid, "xid 79");
    assert_mentions(&first.wait_for_event("GPUUnhealthy"), &[&uuid, "XID 79"]);
    assert_ne!(gpu_of("after-79"), uuid);
    assert_mentions(
        &kubectl(&["describe", "node", node.name()]),
        &["GPUUnhealthy", &uuid],
    );
    until("the kubelet to hear", || unhealthy_for_kubelet(&node) == 1);
    let pinned = namespace.pod("pinned").gpu(gpu(share).on(&uuid)).create();
    assert_mentions(&pinned.wait_for_verdict("NoRoom"), &["unhealthy"]);

    drop(lost);
    pinned.wait_until_running();
    assert_mentions(&first.wait_for_event("GPUHealthy"), &[&uuid]);
}

#[test]
#[ignore = "needs a cluster"]
fn ecc_errors_lost_gpus_and_the_drivers_advice_each_count() {
    let node = Node::lease().with_gpus(4);
    let causes = ["ecc-error", "ecc-error --double", "lose", "recovery reset"];
    let harms = node
        .gpus()
        .iter()
        .zip(causes)
        .map(|(gpu, cause)| node.harm(gpu.uuid.as_str(), cause));
    let _harms: Vec<_> = harms.collect();
    let reasons = || Vec::from_iter(node.inventory().gpus.into_iter().map(|gpu| gpu.unhealthy));
    until("three unhealthy GPUs", || {
        reasons().iter().flatten().count() == 3
    });

    let reasons = reasons();
    assert_eq!(reasons[0], None);
    for (reason, word) in reasons[2..].iter().zip(["does not answer", "reset"]) {
        assert_mentions(reason.as_deref().unwrap(), &[word]);
    }
    // By now the driver's advice may have taken the place of this reason.
    until("the event", || {
        kubectl(&["describe", "node", node.name()]).contains("ECC error")
    });
}

#[test]
#[ignore = "needs a cluster"]
fn a_gpu_that_is_used_from_outside_is_not_handed_out_until_it_is_let_go() {
    let node = Node::lease();
    let uuid = node.gpus()[0].uuid.to_string();
    let namespace = node.namespace();
    let outsider = node.outside_process(&uuid, 100);
    until("the plugin to notice", || {
        node.inventory().gpus[0].used_from_outside
    });
    let pod = namespace
        .pod("a")
        .gpu(gpu("{}").on(&uuid))
        .holding()
        .create();
    assert_mentions(&pod.wait_for_verdict("NoRoom"), &["no claim accounts for"]);

    let list = "nvidia-sim nvml nvmlDeviceGetComputeRunningProcesses_v3";
    let no_list = node.change(&format!("{list} unknown"), list);
    // Long enough for two samples.
    std::thread::sleep(std::time::Duration::from_secs(5));
    assert!(node.inventory().gpus[0].used_from_outside);
    drop(outsider);
    assert_eq!(pod.report()[0].uuid, uuid);
    drop(no_list);
    until("its own process to be measured", || {
        node.usage()
            .shares
            .iter()
            .any(|share| share.pods == ["a"] && share.used.is_some_and(|it| it.memory_bytes > 0))
    });
    assert!(!node.inventory().gpus[0].used_from_outside);
}

#[test]
#[ignore = "needs a cluster"]
fn a_desktop_within_its_reserved_memory_leaves_a_gb10_open_to_shares() {
    let node = Node::lease().with_cards("GB10:1");
    let (uuid, all) = (
        node.gpus()[0].uuid.to_string(),
        node.gpus()[0].bookable_memory,
    );
    let namespace = node.namespace();
    let _desktop = node.outside_process(&uuid, 500);
    let annotate = |change: &str| {
        let change = format!("{RESERVED_ANNOTATION}{change}");
        kubectl(&["annotate", "--overwrite", "node", node.name(), &change]);
    };
    until("the advice", || {
        kubectl(&["describe", "node", node.name()]).contains(RESERVED_ANNOTATION)
    });
    let _unreserve = Undo::new(|| annotate("-"));
    annotate("=0=512Mi");
    until("a reserve that is too small", || {
        let gpu = node.inventory().gpus.remove(0);
        gpu.reserved_memory.is_some() && gpu.used_from_outside
    });
    let pod = namespace.pod("a").gpu("{memory: 1Gi}").holding().create();
    pod.wait_for_verdict("NoRoom");

    annotate("=1Gi");
    assert_eq!(pod.report()[0].uuid, uuid);
    assert_eq!(
        node.inventory().gpus[0].bookable_memory + Bytes::gib(1),
        all
    );
    until("the share to be measured", || {
        (node.usage().shares.iter()).any(|share| share.used.is_some_and(|it| it.memory_bytes > 0))
    });

    pod.delete();
    let whole = namespace.pod("whole").gpu("{}").holding().create();
    assert_eq!(Bytes::mib(whole.report()[0].total_mib) + Bytes::gib(1), all);
}

#[test]
#[ignore = "needs a cluster"]
fn a_plugin_that_starts_while_the_driver_hangs_says_so_lets_pods_end_and_stops() {
    let node = Node::lease();
    let namespace = node.namespace();
    let earlier = namespace.pod("earlier").gpu("{memory: 1Gi}").start();
    let hang = node.change(
        "nvidia-sim nvml nvmlInit_v2 hang",
        "nvidia-sim nvml nvmlInit_v2",
    );
    node.restart_plugin();
    assert_eq!(node.plugin_get("/readyz"), node.plugin_get("/livez"));
    earlier.delete();
    until("the reason", || {
        node.inventory().problem.as_deref() == Some(Inventory::HANGS)
    });
    assert_mentions(
        &aliquot(&format!("doctor {}", node.name())).stdout,
        &["hangs", "dmesg"],
    );
    until("the grant to go", || node.grants().is_empty());

    // The kubelet would kill it after 30 s.
    let start = Instant::now();
    node.plugin().delete();
    assert!(start.elapsed() < Duration::from_secs(25));
    drop(hang);
    namespace.pod("later").gpu("{}").start();
}

//! Idle pods, which give way to pods that wait.

use std::collections::BTreeMap;

use aliquot_e2e::{Node, Pod, aliquot, eventually, gpu, until};
use k8s_openapi::api::apps::v1::Deployment;
use kube::ResourceExt;

use crate::assert_mentions;
use crate::queue::high_priority;

const BUSY: &str = "command: [cuda-probe, --until-error]";

/// It works for a moment as it starts.
const RESTING: &str = "command: [cuda-probe, --kernels=100, --hold]";

/// The name of each pod whose grant the node reports as idle, with when it last worked.
fn idle_pods(node: &Node) -> BTreeMap<String, i64> {
    let ledger = node.ledger();
    let idle = ledger
        .status
        .expect("the node has reported")
        .idle
        .into_iter();
    let claims = idle.filter_map(|(id, at)| Some((&ledger.spec.grants.get(&id)?.claim.name, at)));
    let pod = |claim: &str| claim.chars().take_while(|it| *it != '-').collect();
    claims.map(|(claim, at)| (pod(claim), at)).collect()
}

fn assert_stays(pod: &Pod) {
    assert!(pod.is_running() && pod.get().metadata.deletion_timestamp.is_none());
}

#[test]
#[ignore = "needs a cluster"]
fn an_idle_pod_gives_way_and_a_busy_one_does_not() {
    let node = Node::lease();
    let (namespace, uuid) = (node.namespace(), node.gpus()[0].uuid.to_string());
    let half = namespace.template(&[gpu("{memory: 50%, idleTimeout: 10s}").on(&uuid)]);
    let pod = |name| namespace.pod(name).claim(&half);
    let [busy, idle] =
        [("busy", BUSY), ("idle", RESTING)].map(|(name, it)| pod(name).main(it).create());
    until("both grants", || node.grants().len() == 2);
    let [first, second] = ["first", "second"].map(|name| pod(name).create());

    let cause = idle.wait_for_event("IdleReclaimed");
    assert_mentions(&cause, &["idleTimeout", &first.get().uid().unwrap()]);
    first.wait_until_running();
    second.wait_for_verdict("NoRoom");
    assert_stays(&busy);
}

#[test]
#[ignore = "needs a cluster"]
fn idle_time_outlasts_the_plugin_under_mps_and_mig_and_on_a_whole_gpu() {
    let node = Node::lease().with_cards("H100:4");
    let namespace = node.namespace();
    let (_class, high) = high_priority(&namespace, "PreemptLowerPriority");
    let on = |at: usize, config: &str| {
        gpu(&format!("{{idleTimeout: 10s, {config}}}")).on(node.gpus()[at].uuid.as_str())
    };
    let mps = || on(0, "memory: 50%, sharing: {strategy: MPS}");
    let mig = || on(1, "mig: {profile: 3g.40gb}");
    let pod = |name, request, command| namespace.pod(name).gpu(request).main(command);
    let bursts = "command: [sh, -c, 'while cuda-probe --kernels=5; do sleep 5; done']";
    let busy = [
        pod("busymps", mps(), BUSY).start(),
        pod("busymig", mig(), bursts).start(),
        pod("busywhole", on(2, ""), bursts).start(),
    ];
    let deaf = r#"command: [sh, -c, "trap '' TERM; cuda-probe --kernels=100 --hold; true"]"#;
    let web = pod("web", on(3, ""), deaf).spec(&high);
    namespace.create::<Deployment>(web.spec("terminationGracePeriodSeconds: 5").workload(1));
    let idle = [("mps", mps()), ("mig", mig())].map(|(name, it)| pod(name, it, RESTING).start());

    let mig_share = || (node.usage().shares.into_iter()).find(|share| share.pods == ["mig"]);
    idle[1].sh("cuda-probe --allocate=1024 --hold & sleep 5; kill $!");
    let before = eventually("three pods to be idle", || {
        Some(idle_pods(&node)).filter(|idle| idle.len() >= 3)
    });
    assert_eq!(Vec::from_iter(before.keys()), ["mig", "mps", "web"]);
    let share = mig_share().unwrap();
    assert!(share.peak_memory_bytes > Some(1 << 30), "{share:?}");

    node.restart_plugin();
    let after = eventually("a measurement", || {
        mig_share().filter(|it| it.idle_seconds.is_some())
    });
    assert!(after.idle_seconds >= share.idle_seconds, "{after:?}");
    assert_eq!(after.peak_memory_bytes, share.peak_memory_bytes);
    until("the same pods to be idle", || idle_pods(&node) == before);
    let inspected = aliquot(&format!("inspect {}", node.name())).text();
    assert_mentions(&inspected, &["3 past their idleTimeout"]);

    let requests = [
        ("nextweb", on(3, "")),
        ("nextmps", mps()),
        ("nextmig", mig()),
    ];
    let next = requests.map(|(name, it)| pod(name, it, BUSY).create());
    until("explain to name the idle victim", || {
        let text = aliquot(&format!("explain -n {} nextweb", namespace.name())).text();
        Vec::from_iter(text.split_whitespace())
            .join(" ")
            .contains("evicted for being idle")
    });
    next.iter().for_each(Pod::wait_until_running);
    idle.iter()
        .for_each(|pod| drop(pod.wait_for_event("IdleReclaimed")));
    let replacement = namespace
        .pods()
        .into_iter()
        .find(|it| it.name().starts_with("web-"));
    assert_mentions(
        &replacement.unwrap().wait_for_verdict("NoRoom"),
        &["replaces-idle-pod"],
    );
    busy.iter().chain(&next).for_each(assert_stays);
}

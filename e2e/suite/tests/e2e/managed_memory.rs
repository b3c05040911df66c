//! Claims that oversubscribe a GPU, and the cluster's switch for them.

use aliquot_api::AliquotConfig;
use aliquot_e2e::{Node, aliquot, create_global, gpu, kubectl, until, yaml};
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, StatefulSet};
use serde_json::Value;

use crate::assert_mentions;

fn config(fields: &str) -> Value {
    yaml(&format!("{{metadata: {{name: default}}, spec: {fields}}}"))
}

#[test]
#[ignore = "needs a cluster"]
fn two_claims_of_60gi_take_turns_on_one_h100_and_both_finish() {
    let nodes = Node::lease_all();
    let node = &nodes[0];
    let _config = create_global::<AliquotConfig>(config("{managedMemory: {quantumSeconds: 1}}"));
    let namespace = node.namespace();
    let uuid = node.leave_one_gpu(&namespace);
    let thrashed_before = node.driver_gpu(&uuid).thrashed_ms;

    let large = namespace.template(&[gpu("{memory: 60Gi, managedMemory: true}")]);
    let pods = ["a", "b"].map(|name| namespace.pod(name).claim(&large).start());
    // Each has allocated well before the other launches, as a program that loads a model has.
    for pod in &pods {
        pod.sh("mkfifo /tmp/go; (cuda-probe --allocate 61000 --pause /tmp/go --kernels 3000 && echo finished) >/tmp/log 2>&1 &");
        until("it to allocate", || {
            pod.sh("cat /tmp/log").contains("\"totalMiB\":61440")
        });
    }
    let processes = node.driver_gpu(&uuid).processes;
    assert_eq!(
        Vec::from_iter(processes.iter().map(|p| p.managed_mib)),
        [61_000; 2]
    );

    let third = namespace.pod("third").claim(&large).create();
    assert_mentions(&third.wait_for_verdict("NoRoom"), &["1 short of memory"]);
    let real = namespace.pod("real").gpu("{memory: 1Gi}").create();
    assert_mentions(&real.wait_for_verdict("NoRoom"), &["managedMemory"]);

    pods.iter().for_each(|pod| drop(pod.sh(": >/tmp/go")));
    for pod in &pods {
        until("it to finish", || {
            pod.sh("cat /tmp/log").contains("finished")
        });
    }
    // Side by side, they would have paged for 48 s.
    let thrashed = node.driver_gpu(&uuid).thrashed_ms - thrashed_before;
    println!("paged for {thrashed} ms");
    assert!(thrashed < 8000, "paged for {thrashed} ms");
}

/// What it prints, with its progress.
fn managed_memory(arguments: &str) -> (bool, String) {
    let ran = aliquot(&format!("managed-memory {arguments}"));
    (ran.succeeded, ran.stderr + &ran.stdout)
}

#[test]
#[ignore = "needs a cluster"]
fn the_switch_rolls_only_the_workloads_that_differ_and_can_be_run_again() {
    let nodes = Node::lease_all();
    let node = &nodes[0];
    let _config = create_global::<AliquotConfig>(config(
        "{placement: {gpu: Binpack}, managedMemory: {ratio: 1.5}}",
    ));
    let namespace = node.namespace();
    let get = |what: &str, path: &str| {
        let output = format!("-o=jsonpath={path}");
        kubectl(&["get", what, "-n", namespace.name(), &output])
    };
    let share = namespace.template(&[gpu("{memory: 1Gi}")]);
    let fixed = namespace.template(&[gpu("{memory: 1Gi, managedMemory: false}")]);
    let workload = |name, claim| namespace.pod(name).claim(claim).holding().workload(1);
    namespace.create::<Deployment>(workload("web", &share));
    namespace.create::<StatefulSet>(workload("db", &share));
    namespace.create::<DaemonSet>(workload("agent", &share));
    namespace.create::<Deployment>(workload("fixed", &fixed));
    namespace.pod("bare").claim(&share).create();
    until("five pods", || namespace.pods().len() == 5);
    namespace
        .pods()
        .iter()
        .for_each(|pod| pod.wait_until_running());
    assert_mentions(
        &managed_memory("status").1,
        &["is off", "ratio 1.5", "No running claim"],
    );

    let (_, text) = managed_memory("on");
    let differing = [
        "restart Deployment",
        "/web",
        "restart StatefulSet",
        "restart DaemonSet",
        "recreate pod bare",
    ];
    assert_mentions(&text, &differing);
    assert!(!text.contains("fixed"), "{text}");
    assert_eq!(
        get(
            "aliquotconfig/default",
            "{.spec.placement.gpu} {.spec.managedMemory.ratio}"
        ),
        "Binpack 1.5"
    );

    // It gives up at once, as if it had been interrupted.
    let (has_succeeded, text) = managed_memory("on --restart --timeout 0");
    assert!(!has_succeeded && text.contains("still rolling"), "{text}");
    let (has_succeeded, text) = managed_memory("on --restart --timeout 50");
    assert!(has_succeeded, "{text}");
    until("only the bare pod to differ", || {
        !managed_memory("status").1.contains("restart")
    });
    assert_mentions(&managed_memory("on --restart").1, &["recreate pod bare"]);

    let generations = get(
        "deployments,statefulsets,daemonsets",
        "{range .items[*]}{.metadata.name}={.metadata.generation} {end}",
    );
    assert_eq!(generations.trim(), "fixed=1 web=2 db=2 agent=2");
    until("three claims to have managed memory", || {
        let requests = node.grants().into_iter().flat_map(|grant| grant.requests);
        requests.filter(|request| request.is_managed()).count() == 3
    });
}

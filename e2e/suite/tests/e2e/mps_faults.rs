//! MPS daemons that fail, and clients that are deleted while they work.

use std::time::Duration;

use aliquot_e2e::{IMAGE, Node, SYSTEM_NAMESPACE, aliquot, gpu, kubectl, until, within};

use crate::assert_mentions;

#[test]
#[ignore = "needs a cluster"]
fn a_daemon_comes_back_with_its_limits_however_it_fails() {
    let node = Node::lease();
    let namespace = node.namespace();
    let config = "{sharing: {strategy: MPS, mpsConfig: {defaultPinnedDeviceMemoryLimit: 2Gi}}}";
    let pod = namespace.pod("a").gpu(config).holding().start();
    let uuid = pod.report().remove(0).uuid;
    let deployment = format!("deployment/{}", node.daemons()[0].name);

    let failures: [(&str, &dyn Fn()); 4] = [
        ("fatal GPU fault", &|| {
            node.control(&uuid, "xid 31 --fault-mps")
        }),
        ("daemon exited", &|| {
            node.kill(node.mps_server(&uuid).daemon)
        }),
        ("server exited", &|| node.kill(node.mps_server(&uuid).pid)),
        ("stopped", &|| {
            drop(kubectl(&["delete", "-n", SYSTEM_NAMESPACE, &deployment]))
        }),
    ];
    for (earlier, (cause, fail)) in failures.into_iter().enumerate() {
        let old = node.mps_server(&uuid).pid;
        fail();
        until("the daemon to be back", || {
            pod.events("MPSRestarted").len() > earlier
        });
        assert_mentions(&pod.events("MPSFailed").join("\n"), &[cause]);
        let server = node.mps_server(&uuid);
        assert_ne!(server.pid, old);
        assert_eq!(server.defaults.pinned_memory_limits_mib[&uuid], 2048);
        assert_eq!(pod.fill()[0].limit_mib(), 2048);
    }
}

#[test]
#[ignore = "needs a cluster"]
fn a_deleted_pods_clients_are_terminated_before_they_are_killed() {
    let node = Node::lease();
    let uuid = node.gpus()[0].uuid.to_string();
    let namespace = node.namespace();
    let share = namespace.template(&[gpu("{memory: 1Gi, sharing: {strategy: MPS}}").on(&uuid)]);
    let start = |name, command: &str| {
        let pod = namespace
            .pod(name)
            .claim(&share)
            .main(&format!("{{command: {command}}}"));
        let pod = pod.spec("terminationGracePeriodSeconds: 9").start();
        pod.report();
        pod
    };
    let neighbour = start("neighbour", "[cuda-probe, --until-error]");
    // It is not PID 1, so SIGTERM would end it.
    let unprepared = start(
        "unprepared",
        r#"[sh, -c, 'trap "kill 0" TERM; cuda-probe --until-error & wait'],
        lifecycle: {preStop: {sleep: {seconds: 2}}}"#,
    );
    let draining = start(
        "draining",
        "[cuda-probe, --until-error, --catch-sigterm, --hold]",
    );
    let before = node.driver();

    kubectl(&[
        "delete",
        "pod",
        "--wait=false",
        "-n",
        namespace.name(),
        unprepared.name(),
        draining.name(),
    ]);
    let terminated = || node.driver().terminated_clients.len() - before.terminated_clients.len();
    until("the signal", || draining.log().contains("caught SIGTERM"));
    until("the first termination", || terminated() > 0);
    assert!(
        !draining.log().contains("stopped"),
        "it was not left to drain"
    );
    until("the second", || {
        draining.log().contains("stopped by error 810")
    });

    draining.delete();
    assert_eq!(terminated(), 2);
    assert_eq!(
        node.driver().clients_killed_at_work,
        before.clients_killed_at_work
    );
    assert!(neighbour.is_running());
}

#[test]
#[ignore = "needs a cluster"]
fn a_daemon_that_cannot_serve_takes_no_pod_and_doctor_says_why() {
    let node = Node::lease();
    let uuid = node.gpus()[0].uuid.to_string();
    let namespace = node.namespace();
    let share = namespace.template(&[gpu("{memory: 1Gi, sharing: {strategy: MPS}}").on(&uuid)]);
    let earlier = namespace.pod("earlier").claim(&share).start();

    let fault = node.fault(&uuid, "mps-server");
    node.kill(node.mps_server(&uuid).pid);
    earlier.wait_for_event("MPSFailed");
    let doctor = || aliquot(&format!("doctor {}", node.name()));
    until("doctor to find it", || {
        doctor().stdout.contains("FAIL  MPS daemons")
    });
    let later = namespace.pod("later").claim(&share).holding().create();
    assert_mentions(&later.wait_for_verdict("NoRoom"), &["cannot serve"]);

    drop(fault);
    assert!(later.report()[0].mps);
    assert!(!doctor().stdout.contains("MPS daemons"));
}

#[test]
#[ignore = "needs a cluster"]
fn a_sidecar_is_a_client_until_the_containers_that_it_serves_have_exited() {
    let node = Node::lease();
    let namespace = node.namespace();
    let share = namespace.template(&[gpu("{memory: 1Gi, sharing: {strategy: MPS}}")]);
    // Its client is not PID 1, so SIGTERM would end it.
    let sidecar = serde_json::json!({
        "name": "sidecar",
        "image": IMAGE,
        "restartPolicy": "Always",
        "command": ["sh", "-c", "cuda-probe --until-error; sleep 2"],
        "resources": {"claims": [share.all()]},
    });
    let pod = (namespace.pod("pod").declare(&share))
        .main("command: [sh, -c, 'trap \"echo draining\" TERM; until test -e /done; do sleep 0.1; done']")
        .spec(&format!("{{initContainers: [{sidecar}], terminationGracePeriodSeconds: 40}}"))
        .start();
    let sidecar = pod.container("sidecar");
    assert!(sidecar.report()[0].mps);
    let before = node.driver();

    pod.ask_to_end();
    until("the signal", || pod.log().contains("draining"));
    pod.sh("sleep 2");
    assert_eq!(node.driver().terminated_clients, before.terminated_clients);

    pod.sh("(sleep 0.2; touch /done) >/dev/null 2>&1 &");
    within(Duration::from_secs(15), || {
        let is_seen_off = node.driver().terminated_clients != before.terminated_clients;
        is_seen_off
            .then_some(())
            .ok_or("the sidecar is still a client".into())
    });
    pod.delete();
    let after = node.driver();
    assert_eq!(
        after.terminated_clients.len(),
        before.terminated_clients.len() + 1
    );
    assert_eq!(after.clients_killed_at_work, before.clients_killed_at_work);
}

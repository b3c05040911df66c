//! A share is a limit: what the shim does in real pods.

use aliquot_e2e::{Node, Pod, gpu, until};

use crate::assert_mentions;

const SHIM_DIR: &str = "/proc/1/root/run/aliquot/shim";
const HAS_SHIM: &str = "grep -q aliquot_shim /proc/self/maps && echo yes || echo no";

fn has_shim(pod: &Pod) -> bool {
    pod.sh(HAS_SHIM).trim() == "yes"
}

#[test]
#[ignore = "needs a cluster"]
fn three_processes_in_two_pods_get_one_claim_between_them_and_a_neighbour_keeps_its_own() {
    let node = Node::lease();
    let namespace = node.namespace();
    let uuid = node.leave_one_gpu(&namespace);
    for strategy in ["TimeSlicing", "MPS"] {
        let config = format!("{{memory: 4Gi, sharing: {{strategy: {strategy}}}}}");
        let claim = namespace.claim(&[gpu(&config)]);
        let one = (namespace
            .pod("one")
            .claim(&claim)
            .container("second", &[claim.all()]))
        .main("command: [cuda-probe, --allocate, '1024', --hold]")
        .create();
        let other = namespace.pod("other").claim(&claim).create();
        let neighbour = namespace.pod("neighbour").gpu(&*config).start();
        one.report();
        other.wait_until_running();
        // The limit does not depend on the environment.
        let hold = "env -i /usr/local/bin/cuda-probe --hold >/tmp/report 2>&1";
        let wait = "until [ -s /tmp/report ]; do sleep 0.1; done";
        (one.container("second")).sh(&format!("{hold} --allocate 1024 & {wait}"));
        other.sh(&format!("{hold} --fill & {wait}"));

        let processes = node.driver_gpu(&uuid).processes;
        let held = Vec::from_iter(processes.iter().map(|process| process.memory_mib));
        assert_eq!(held, [1280, 1280, 1536], "{strategy}");
        assert_mentions(&other.sh("nvidia-smi"), &["4096MiB /  4096MiB"]);
        let seen = neighbour.fill().remove(0);
        assert_eq!(
            (seen.total_mib, seen.free_mib, seen.limit_mib()),
            (4096, 3840, 4096)
        );

        other.sh("kill -9 $(pidof cuda-probe)");
        until("its memory to come back", || {
            other.sh("nvidia-smi").contains("2560MiB /  4096MiB")
        });
        assert_eq!(other.fill()[0].limit_mib(), 1536);
        [one, other, neighbour].into_iter().for_each(Pod::delete);
    }
}

#[test]
#[ignore = "needs a cluster"]
fn thirty_against_seventy_get_their_shares_of_the_time() {
    let node = Node::lease();
    let namespace = node.namespace();
    let uuid = node.leave_one_gpu(&namespace);
    // Their users tell the processes apart.
    let pods = [30, 70].map(|percent| {
        let pod = namespace.pod(&format!("pod-{percent}")).user(percent);
        let pod = pod.gpu(&*format!("{{compute: {percent}}}"));
        pod.main("command: [cuda-probe, --kernels, '1000000000']")
            .create()
    });
    pods.iter().for_each(|pod| drop(pod.report()));
    let busy_ms = || {
        let processes = node.driver_gpu(&uuid).processes;
        [30, 70].map(|uid| processes.iter().find(|p| p.uid == uid).unwrap().busy_ms)
    };

    // The first to start has to make up for the work that it queued while it was alone.
    until("3 s of work to be split within 5 points", || {
        let (before, mut work) = (busy_ms(), [0; 2]);
        until("3 s of work", || {
            let now = busy_ms();
            work = [now[0] - before[0], now[1] - before[1]];
            work[0] + work[1] > 3000
        });
        println!("{work:?} ms");
        (work[0] * 100 / (work[0] + work[1])).abs_diff(30) <= 5
    });
}

#[test]
#[ignore = "needs a cluster"]
fn only_limited_containers_get_the_shim_and_each_of_their_gpus_has_its_own_limit() {
    let node = Node::lease().with_gpus(2);
    let namespace = node.namespace();
    let [whole, small, large] =
        ["{}", "{memory: 1Gi}", "{memory: 2Gi}"].map(|config| namespace.template(&[gpu(config)]));
    let totals = |pod: &Pod| {
        let mut totals = Vec::from_iter(pod.probe().iter().map(|gpu| gpu.total_mib));
        totals.sort_unstable();
        totals
    };

    let pod = (namespace.pod("mixed").claim(&whole).claim(&small))
        .container("whole", &[whole.all()])
        .container("none", &[])
        .start();
    assert!(has_shim(&pod));
    assert!(!has_shim(&pod.container("whole")) && !has_shim(&pod.container("none")));
    assert_eq!(totals(&pod), [1024, totals(&pod.container("whole"))[0]]);
    let flood = "dd if=/dev/zero bs=1M count=64 2>&1 >>$(echo /run/aliquot/gpus/*/ledger) || true";
    assert_mentions(&pod.sh(flood), &["No space left on device"]);
    for file in ["/run/aliquot/gpus/*/limits", "/etc/ld.so.preload"] {
        let error = pod.sh(&format!("echo | tee $(ls {file}) 2>&1 || true"));
        assert_mentions(&error, &["Read-only file system"]);
    }
    pod.delete();

    let pod = namespace.pod("two").claim(&small).claim(&large).start();
    assert_eq!(totals(&pod), [1024, 2048]);
}

#[test]
#[ignore = "needs a cluster"]
fn a_claim_keeps_its_limit_and_its_use_while_the_plugin_replaces_the_library() {
    let node = Node::lease();
    let namespace = node.namespace();
    let pod = namespace.pod("pod").gpu("{memory: 2Gi}").holding().start();
    pod.report();
    node.sh(&format!("rm {SHIM_DIR}/libaliquot_shim.so"));
    node.restart_plugin();
    assert_eq!(pod.fill()[0].limit_mib(), 2048 - 256);
    assert!(has_shim(
        &namespace.pod("later").gpu("{memory: 1Gi}").start()
    ));
}

#[test]
#[ignore = "needs a cluster"]
fn a_container_starts_only_if_the_shim_can_load_and_then_a_preloaded_driver_is_held() {
    let node = Node::lease();
    let namespace = node.namespace();
    let pod = |name: &str| {
        let pod = namespace.pod(name).gpu("{memory: 2Gi}").user(1000);
        (pod.spec("restartPolicy: Never"))
            .main("env: [{name: LD_PRELOAD, value: libcuda.so.1}]")
            .main(
                "securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, \
                 capabilities: {drop: [ALL]}, seccompProfile: {type: RuntimeDefault}}",
            )
    };
    for (name, mode, words) in [
        (
            "libaliquot_shim.so",
            444,
            "libaliquot_shim.so is forbidden to it",
        ),
        (
            "check-gpu-limits",
            555,
            "check-gpu-limits: permission denied",
        ),
    ] {
        let chmod = |mode| format!("chmod {mode} {SHIM_DIR}/{name}");
        let _undo = node.change(&chmod(400), &chmod(mode));
        let refused = pod("refused").main("command: [echo, started]").create();
        until("it to fail", || {
            refused.get().status.unwrap().phase.as_deref() == Some("Failed")
        });
        assert_mentions(&refused.log(), &[words]);
        assert!(!refused.log().contains("started"));
        refused.delete();
    }
    assert_eq!(pod("held").start().fill()[0].limit_mib(), 2048);
}

#[test]
#[ignore = "needs a cluster"]
fn a_user_that_the_mps_server_would_keep_waiting_is_told_the_fix() {
    let node = Node::lease();
    let namespace = node.namespace();
    let pod = namespace
        .pod("pod")
        .gpu("{memory: 1Gi, sharing: {strategy: MPS}}")
        .user(0)
        .holding()
        .start();
    pod.report();
    let error = pod.sh("su -s /bin/sh nobody -c /usr/local/bin/cuda-probe 2>&1 || true");
    assert_mentions(&error, &["runAsUser to 65534", "CUDA_ERROR_NOT_PERMITTED"]);
}

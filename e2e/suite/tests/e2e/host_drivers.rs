//! Nodes whose driver is not the GPU Operator's, beside one whose driver is, with no setting.

use aliquot_e2e::{Local, Node, SYSTEM_NAMESPACE, Undo, eventually, run, skip};

use crate::assert_mentions;

/// Where Debian's packages put NVIDIA's files.
const CURRENT: &str = "usr/lib/x86_64-linux-gnu/nvidia/current";

/// Sets `$debian` to the directory in which the real packages are unpacked, on a node.
const PACKAGES: &str = r#"debian=$(dirname "$(command -v ctr)")/../debian"#;

#[test]
#[ignore = "needs a cluster"]
fn a_fresh_aks_node_and_a_gke_node_run_shares() {
    let Some(local) = Local::cluster() else {
        return;
    };
    let node = Node::lease();
    let _unloaded = node.without_driver();
    for options in [
        "--root / --layout aks --fresh",
        "--root /home/kubernetes/bin/nvidia --layout gke --dev /dev",
    ] {
        let _driver = local.install_driver(&node, &format!("--gpus H100:2 {options}"));
        assert_eq!(node.inventory().problem, None);
        let namespace = node.namespace();
        let pods = [("sliced", "TimeSlicing"), ("mps", "MPS")].map(|(name, strategy)| {
            let config = format!("{{memory: 2Gi, sharing: {{strategy: {strategy}}}}}");
            namespace
                .pod(name)
                .gpu(config.as_str())
                .user(1000)
                .filling()
                .create()
        });
        let seen = pods.map(|pod| pod.report().remove(0));
        assert_eq!(
            seen.map(|gpu| (gpu.mps, gpu.limit_mib())),
            [(false, 2048), (true, 2048)]
        );
    }
}

#[test]
#[ignore = "needs a cluster"]
fn a_host_that_runs_no_program_from_the_kubelets_directory_runs_shares() {
    let Some(local) = Local::cluster() else {
        return;
    };
    let node = Node::lease();
    let remount = |option| {
        local.sh(
            &node,
            &format!("mount -o remount,bind,{option} /var/lib/kubelet"),
        );
        node.restart_plugin();
    };
    remount("noexec");
    let _allowed = Undo::new(|| remount("exec"));
    let namespace = node.namespace();
    let pod = namespace.pod("pod").gpu("{memory: 2Gi}").filling().create();
    assert_eq!(pod.report()[0].limit_mib(), 2048);
}

/// Without a GPU, NVIDIA's own NVML can say only that the kernel has no driver.
#[test]
#[ignore = "needs a cluster"]
fn the_shipped_image_runs_nvidias_real_nvml_and_nvidia_smi() {
    let Some(local) = Local::cluster().filter(|_| lacks_gpus()) else {
        return;
    };
    let node = Node::lease();
    let _unloaded = node.without_driver();
    let copy = "for package in libcuda1 libnvidia-ml1 nvidia-smi; do cp -a $debian/$package/usr/lib /usr; done";
    local.sh(&node, &format!("{PACKAGES}; {copy}"));
    let _installed = Undo::new(|| drop(local.sh(&node, "rm -r /usr/lib/nvidia /usr/lib/*/nvidia")));

    let problem = eventually("NVML's answer", || {
        let problem = node.inventory().problem;
        problem.filter(|problem| problem.contains("NVML"))
    });
    assert_mentions(&problem, &["NVML cannot start", "driver is not loaded"]);

    let (plugin, libraries) = (node.plugin(), format!("/host/{CURRENT}"));
    let exec = ["exec", "-n", SYSTEM_NAMESPACE, plugin.name(), "--"];
    let loader = ["/lib64/ld-linux-x86-64.so.2", "--library-path", &libraries];
    let smi = "/host/usr/lib/nvidia/current/nvidia-smi";
    let said = run("kubectl", &[&exec[..], &loader, &[smi]].concat()).unwrap_err();
    assert_mentions(&said, &["couldn't communicate with the NVIDIA driver"]);
}

/// A simulated NVML shows the plugin a GPU, and pods and daemons get NVIDIA's own files.
#[test]
#[ignore = "needs a cluster"]
fn pods_and_daemons_run_nvidias_real_libcuda_and_mps() {
    let Some(local) = Local::cluster().filter(|_| lacks_gpus()) else {
        return;
    };
    let node = Node::lease();
    let _unloaded = node.without_driver();
    let options = "--gpus H100:2 --root / --layout debian --driver-version 550.163.01";
    let _driver = local.install_driver(&node, options);
    local.sh(
        &node,
        &format!(
            "{PACKAGES}
            rm /{CURRENT}/libcuda.so.550* /usr/*bin/nvidia-cuda-mps-*
            cp $debian/libcuda1/{CURRENT}/libcuda.so.550* /{CURRENT}/libcuda.so.550.163.01
            cp $debian/nvidia-cuda-mps/usr/bin/* /usr/bin
            cp $debian/nvidia-cuda-mps/usr/sbin/* /usr/sbin"
        ),
    );

    let namespace = node.namespace();
    let share = namespace.pod("share").gpu("{memory: 2Gi}").start();
    let mps = namespace
        .pod("mps")
        .gpu("{sharing: {strategy: MPS}}")
        .create();
    let said = share.sh("cuda-probe 2>&1 || true; ldconfig -p");
    assert_mentions(
        &said,
        &["cuInit: CUDA_ERROR_NO_DEVICE", "libcuda.so.1 (libc6"],
    );
    // The daemon has started and taken its commands. Its server finds no GPU.
    assert_mentions(
        &mps.wait_for_failed_prepare(),
        &["the MPS server did not start"],
    );
}

fn lacks_gpus() -> bool {
    let lacks = !std::path::Path::new("/proc/driver/nvidia").exists();
    if !lacks {
        skip("NVIDIA's libraries would reach this host's own driver");
    }
    lacks
}

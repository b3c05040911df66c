//! The node's NVIDIA driver: what is found, what containers get of it, and doing without it.

use aliquot_e2e::{Node, eventually, until};

use crate::assert_mentions;

#[test]
#[ignore = "needs a cluster"]
fn the_ledger_lists_what_the_driver_has() {
    let node = Node::lease();
    let (inventory, driver) = (node.inventory(), node.driver());
    assert_eq!(inventory.problem, None);
    let version = inventory.driver.unwrap().version;
    assert_eq!(version.to_string(), driver.driver_version.to_string());

    assert_eq!(inventory.gpus.len(), driver.gpus.len());
    for real in driver.gpus {
        let (listed, spec) = (node.gpu(&real.uuid), real.model.spec());
        assert_eq!(listed.device_name(), format!("gpu-{}", real.index));
        assert_eq!(listed.product_name, spec.name);
        assert_eq!(listed.memory.as_mib(), spec.total_mib);
        assert!(listed.bookable_memory.as_mib() < spec.usable_mib());
    }
}

#[test]
#[ignore = "needs a cluster"]
fn a_container_gets_the_files_that_cuda_and_triton_need() {
    let node = Node::lease();
    let namespace = node.namespace();
    let pod = namespace.pod("pod").gpu("{}").start();
    pod.sh(r#"
        ls /dev/nvidiactl /dev/nvidia-uvm /dev/nvidia-uvm-tools /lib/firmware/nvidia/*/gsp_*.bin
        cd "${TRITON_LIBCUDA_PATH:?}"
        ls libcuda.so libcuda.so.1 libnvidia-ml.so.1 libnvidia-gpucomp.so.*
        ls libnvidia-nvvm.so.4 libnvidia-ptxjitcompiler.so.1
    "#);
    let gpu = pod.fill().remove(0);
    assert!(gpu.limit_mib() >= node.gpu(&gpu.uuid).bookable_memory.as_mib());
}

#[test]
#[ignore = "needs a cluster"]
fn a_node_that_lacks_a_piece_of_the_driver_names_it_and_takes_no_claims() {
    let node = Node::lease();
    let namespace = node.namespace();
    let dir = "/run/nvidia/driver/usr/lib/*-linux-gnu";
    let moved = node.change(
        &format!("mv {dir}/libcuda.so.*.* /run/nvidia/driver"),
        &format!("mv /run/nvidia/driver/libcuda.so.* {dir}"),
    );
    let problem = eventually("a problem in the ledger", || node.inventory().problem);
    assert_mentions(&problem, &["/run/nvidia/driver lacks libcuda.so.1"]);
    let pod = namespace.pod("pod").gpu("{}").create();
    pod.wait_for_verdict("NoRoom");

    drop(moved);
    pod.wait_until_running();
}

#[test]
#[ignore = "needs a cluster"]
fn the_plugin_starts_and_lets_pods_go_while_the_driver_is_absent() {
    let node = Node::lease();
    let namespace = node.namespace();
    let config = "{memory: 1Gi, sharing: {timeSlicingConfig: {interval: Long}}}";
    let earlier = namespace.pod("earlier").gpu(config).start();

    let unloaded = node.change("nvidia-sim unload --force", "nvidia-sim load");
    node.restart_plugin();
    let problem = eventually("a problem in the ledger", || node.inventory().problem);
    assert_mentions(&problem, &["no NVIDIA driver", "/run/nvidia/driver"]);
    earlier.delete();
    until("the grant to go", || node.grants().is_empty());
    let later = namespace.pod("later").gpu("{}").holding().create();
    later.wait_for_verdict("NoRoom");

    drop(unloaded);
    assert_eq!(later.report().len(), 1);
    assert_eq!(node.inventory().problem, None);
}

#[test]
#[ignore = "needs a cluster"]
fn a_running_plugin_follows_the_driver_out_and_back_in() {
    let node = Node::lease();
    let namespace = node.namespace();
    drop(node.without_driver());
    let pod = namespace.pod("pod").gpu("{}").holding().create();
    assert_eq!(pod.report().len(), 1);
}

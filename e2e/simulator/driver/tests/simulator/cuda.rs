//! What a CUDA program needs, and what it gets without MPS.

use std::fs;

use serde_json::json;

use crate::fixture::Node;

#[test]
fn a_container_can_fill_its_own_gpu_and_sees_no_other() {
    let node = Node::with_gpus("H100:1,T4:1");
    let gpus = node
        .container(1000)
        .devices("nvidiactl nvidia-uvm nvidia0")
        .probe();
    let expected = json!([{
        "uuid": node.uuid(1), "name": "Tesla T4", "mps": false, "multiprocessors": 40,
        "totalMiB": 14_912, "freeMiB": 14_656, "allocatedMiB": 14_656,
    }]);
    assert_eq!(gpus, expected);
}

#[test]
fn cuda_needs_every_device_node() {
    let node = Node::with_gpus("T4:1");
    let error = |devices| node.container(1000).devices(devices).probe_error();
    assert_eq!(error("nvidia-uvm nvidia1"), "CUDA_ERROR_NO_DEVICE");
    assert_eq!(error("nvidiactl nvidia-uvm"), "CUDA_ERROR_NO_DEVICE");
    assert_eq!(error("nvidiactl nvidia1"), "CUDA_ERROR_UNKNOWN");
}

#[test]
fn a_node_with_the_right_name_and_the_wrong_number_is_no_gpu() {
    let node = Node::with_gpus("T4:2");
    fs::rename(node.path("root/dev/nvidia0"), node.path("root/dev/nvidia1")).unwrap();
    assert_eq!(node.container(1000).probe_error(), "CUDA_ERROR_NO_DEVICE");
}

#[test]
fn cuda_needs_its_compilers() {
    let node = Node::with_gpus("T4:1");
    // Emptied rather than removed, or the loader would go on to a real one on this machine.
    fs::write(node.libraries().join("libnvidia-nvvm.so.4"), "").unwrap();
    assert_eq!(
        node.container(1000).probe_error(),
        "CUDA_ERROR_JIT_COMPILER_NOT_FOUND"
    );
}

#[test]
fn ordinals_put_the_fastest_gpu_first() {
    let node = Node::with_gpus("T4:1,H100:1");
    let first = |list: &str| {
        node.container(1000)
            .env("CUDA_VISIBLE_DEVICES", list)
            .probe()[0]["uuid"]
            .take()
    };
    assert_eq!(first("0"), node.uuid(1));
    assert_eq!(first(&format!("{},0", node.uuid(0))), node.uuid(0));
}

#[test]
fn an_exclusive_gpu_takes_one_process_at_a_time() {
    let node = Node::with_gpus("T4:1");
    node.sim("set 0 --compute-mode ExclusiveProcess");
    let container = node.container(1000);
    let mut first = container.hold();
    assert_eq!(container.probe_error(), "CUDA_ERROR_DEVICE_UNAVAILABLE");
    assert_eq!(first.terminate(), Some(0));
    container.hold();
}

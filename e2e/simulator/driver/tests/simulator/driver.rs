//! The driver root, NVML and `nvidia-smi`.

use std::env::consts::ARCH;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nvidia_sim_protocol::{ComputeMode, MIB, Timeslice};
use nvml_wrapper::enum_wrappers::device::ComputeMode::ExclusiveProcess;
use nvml_wrapper::enums::device::DeviceArchitecture;
use nvml_wrapper::error::NvmlError;

use crate::fixture::Node;

#[test]
fn nvml_describes_a_mixed_node() {
    let node = Node::with_gpus("H100:1,T4:1");
    let nvml = node.nvml().unwrap();
    assert_eq!(nvml.sys_driver_version().unwrap(), "580.95.05");
    assert_eq!(nvml.device_count().unwrap(), 2);

    let h100 = nvml.device_by_index(0).unwrap();
    let memory = h100.memory_info().unwrap();
    assert_eq!((memory.total, memory.reserved), (81_559 * MIB, 480 * MIB));
    assert_eq!(h100.architecture().unwrap(), DeviceArchitecture::Hopper);
    assert_eq!(h100.cuda_compute_capability().unwrap().major, 9);
    assert_eq!(h100.pci_info().unwrap().bus_id, "00000000:18:00.0");
    assert_eq!(h100.mig_mode().unwrap().current, 0);
    assert!(h100.brand().is_ok() && h100.gsp_firmware_mode().unwrap().enabled);

    let t4 = nvml.device_by_uuid(node.uuid(1)).unwrap();
    assert_eq!(t4.name().unwrap(), "Tesla T4");
    assert_eq!(t4.uuid().unwrap(), node.uuid(1));
    assert_eq!((t4.index().unwrap(), t4.minor_number().unwrap()), (1, 0));
    assert!(matches!(t4.mig_mode(), Err(NvmlError::NotSupported)));
    assert!(nvml.device_by_index(2).is_err());
}

#[test]
fn nvml_lists_a_process_until_it_exits() {
    let node = Node::with_gpus("T4:1");
    let nvml = node.nvml().unwrap();
    let gpu = nvml.device_by_index(0).unwrap();
    let probe = node.container(1000).hold();
    assert_eq!(
        gpu.running_compute_processes().unwrap()[0].pid,
        probe.0.id()
    );
    drop(probe);
    assert!(gpu.running_compute_processes().unwrap().is_empty());
    assert_eq!(gpu.memory_info().unwrap().used, 0);
}

#[test]
fn a_fault_fails_the_compute_mode_until_it_is_cleared() {
    let node = Node::with_gpus("T4:1");
    let nvml = node.nvml().unwrap();
    let mut gpu = nvml.device_by_index(0).unwrap();
    node.sim("fault 0 set-compute-mode");
    assert!(gpu.set_compute_mode(ExclusiveProcess).is_err());
    node.sim("fault 0");
    gpu.set_compute_mode(ExclusiveProcess).unwrap();
    assert_eq!(gpu.compute_mode().unwrap(), ExclusiveProcess);
    assert_eq!(node.state().gpus[0].setting_changes, 1);
}

#[test]
fn unloading_removes_the_files_fails_handles_and_forgets_settings() {
    let node = Node::with_gpus("T4:1");
    node.sim("set 0 --compute-mode ExclusiveProcess");
    let before = node.nvml().unwrap();
    node.sim("unload --force");
    assert!(!node.path("root/usr").exists() && !node.path("root/dev").exists());
    node.sim("load");
    assert!(matches!(
        before.device_count(),
        Err(NvmlError::DriverNotLoaded)
    ));
    drop(before);
    assert_eq!(node.nvml().unwrap().device_count().unwrap(), 1);
    assert_eq!(node.state().gpus[0].compute_mode, ComputeMode::Default);
}

#[test]
fn sigterm_leaves_nothing_behind() {
    let mut node = Node::start(&["--gpus=T4:1", "--layout=debian"]);
    assert_eq!(node.simulator.terminate(), Some(0));
    assert!(!node.path("root").exists());
}

#[test]
fn debian_links_through_alternatives_with_absolute_paths() {
    let node = Node::start(&["--gpus=T4:1", "--layout=debian"]);
    let mut path = node.libraries().join("libcuda.so.1");
    for _ in 0..2 {
        let target = fs::read_link(path).unwrap();
        path = node.path("root").join(target.strip_prefix("/").unwrap());
    }
    assert!(path.ends_with(format!("{ARCH}-linux-gnu/nvidia/current/libcuda.so.1")));
    assert_eq!(
        fs::read_link(path).unwrap(),
        Path::new("libcuda.so.580.95.05")
    );
    assert!(node.path("root/usr/sbin/nvidia-cuda-mps-server").exists());
}

#[test]
fn gke_keeps_its_device_nodes_outside_the_root() {
    let node = Node::start(&["--gpus=T4:1", "--layout=gke", "--dev=dev"]);
    assert!(node.path("root/lib64/libcuda.so.1").exists() && !node.path("root/dev").exists());
    let number = fs::metadata(node.path("dev/nvidiactl")).unwrap().rdev();
    assert_eq!(number, nix::libc::makedev(195, 255));
}

#[test]
fn smi_lists_only_a_containers_own_gpus() {
    let node = Node::with_gpus("H100:1,T4:1");
    let listed = node
        .container(1000)
        .devices("nvidiactl nvidia0")
        .run("nvidia-smi -L");
    assert_eq!(
        listed,
        (0, format!("GPU 0: Tesla T4 (UUID: {})", node.uuid(1)))
    );
    assert_eq!(
        node.container(1000)
            .devices("nvidiactl")
            .run("nvidia-smi")
            .0,
        6
    );
    assert_eq!(
        node.container(1000).devices("nvidia0").run("nvidia-smi").0,
        9
    );
}

#[test]
fn smi_needs_nvml_on_the_loaders_path() {
    let node = Node::with_gpus("T4:1");
    let (status, _) = node
        .container(0)
        .env("LD_LIBRARY_PATH", "")
        .run("nvidia-smi");
    // A machine with a real NVML finds that instead, and it cannot open the simulated nodes.
    assert!(status == 12 || status == 9, "exit status {status}");
}

#[test]
fn only_an_admin_sets_the_time_slice() {
    let node = Node::with_gpus("T4:2");
    let set = format!(
        "nvidia-smi compute-policy -i {} --set-timeslice 3",
        node.uuid(1)
    );
    assert_eq!(node.container(1000).run(&set).0, 4);
    assert_eq!(node.container(0).run(&set).0, 0);
    let timeslices: Vec<_> = node.state().gpus.iter().map(|gpu| gpu.timeslice).collect();
    assert_eq!(timeslices, [Timeslice::Default, Timeslice::Long]);

    let (_, table) = node.container(0).run("nvidia-smi compute-policy -i 0 -l");
    assert!(
        table.contains("|   0   Timeslice       Default       |"),
        "{table}"
    );
}

#[test]
fn a_fault_fails_the_time_slice() {
    let node = Node::with_gpus("T4:1");
    node.sim("fault 0 set-timeslice");
    assert_eq!(
        node.container(0)
            .run("nvidia-smi compute-policy -i 0 --set-timeslice 0")
            .0,
        3
    );
}

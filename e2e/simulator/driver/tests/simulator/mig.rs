//! MIG, through NVML's C interface and from inside containers.

use std::fs;
use std::mem::MaybeUninit;
use std::process::Command;
use std::ptr::null_mut;

use nvml_wrapper::Nvml;
use nvml_wrapper_sys::bindings::{self as sys, NvmlLib};
use serde_json::json;

use crate::fixture::{Container, Node, eventually, run};

const NOT_SUPPORTED: u32 = 3;
const RESET_REQUIRED: u32 = 16;
const IN_USE: u32 = 19;
const INSUFFICIENT_RESOURCES: u32 = 23;

/// Yields what a call writes through its last argument, or its status.
macro_rules! ask {
    ($gpu:expr, $name:ident($($argument:expr),*)) => {{
        let mut out = MaybeUninit::uninit();
        // SAFETY: each use passes handles from this library, and reads `out` only on success.
        unsafe {
            match $gpu.lib.$name($($argument,)* out.as_mut_ptr()) {
                0 => Ok(out.assume_init()),
                status => Err(status),
            }
        }
    }};
}

struct Gpu<'a> {
    lib: &'a NvmlLib,
    handle: sys::nvmlDevice_t,
}

impl<'a> Gpu<'a> {
    fn of(nvml: &'a Nvml, index: u32) -> Self {
        // SAFETY: the handle is used only while `nvml` is borrowed.
        let handle = unsafe { nvml.device_by_index(index).unwrap().handle() };
        Self {
            lib: nvml.lib(),
            handle,
        }
    }

    /// The activation status.
    fn set_mode(&self, mode: u32) -> Result<u32, u32> {
        ask!(self, nvmlDeviceSetMigMode(self.handle, mode))
    }

    fn create(&self, profile: u32, start: u32, size: u32) -> Result<sys::nvmlGpuInstance_t, u32> {
        let placement = sys::nvmlGpuInstancePlacement_t { start, size };
        ask!(
            self,
            nvmlDeviceCreateGpuInstanceWithPlacement(self.handle, profile, &placement)
        )
    }
}

fn modes(node: &Node, index: usize) -> (bool, bool) {
    let mig = node.state().gpus.remove(index).mig;
    (mig.enabled, mig.pending)
}

/// A container with GPU 0, whose minor is 1, and the capabilities such as `gi1/ci0` that are named.
fn with_capabilities<'a>(node: &'a Node, names: &[&str]) -> Container<'a> {
    let read = |name| fs::read_to_string(node.path("root/proc").join(name)).unwrap();
    let (devices, minors) = (read("devices"), read("driver/nvidia-caps/mig-minors"));
    let major = devices
        .lines()
        .find_map(|line| line.strip_suffix(" nvidia-caps"));
    let directory = node.path("root/dev/nvidia-caps");
    let _ = fs::remove_dir_all(&directory);
    fs::create_dir(&directory).unwrap();
    for name in names {
        let key = format!("gpu1/{name}/access ");
        let minor = minors
            .lines()
            .find_map(|line| line.strip_prefix(&key))
            .unwrap();
        let path = directory.join(format!("nvidia-cap{minor}"));
        let arguments = ["c", major.unwrap(), minor, "--mode=444"];
        assert_eq!(run(Command::new("mknod").arg(path).args(arguments)).0, 0);
    }
    (node.container(1000)).devices("nvidiactl nvidia-uvm nvidia1 nvidia-caps")
}

#[test]
fn an_h100_switches_at_once_unless_it_is_in_use() {
    let node = Node::with_gpus("H100:1");
    let nvml = node.nvml().unwrap();
    let gpu = Gpu::of(&nvml, 0);
    let user = node.container(1000).hold();
    assert_eq!(
        (gpu.set_mode(1), modes(&node, 0)),
        (Ok(IN_USE), (false, true))
    );
    assert_eq!(gpu.create(19, 0, 1), Err(NOT_SUPPORTED));
    drop(user);
    assert_eq!((gpu.set_mode(1), modes(&node, 0)), (Ok(0), (true, true)));
    gpu.create(19, 0, 1).unwrap();
    assert_eq!(gpu.set_mode(0), Err(IN_USE));
    let (status, _) = node
        .container(0)
        .run("nvidia-smi compute-policy --set-timeslice 1");
    assert_eq!(status, 3);
}

#[test]
fn an_a100_switches_at_a_reset_and_alone_keeps_its_mode_over_a_reboot() {
    let node = Node::with_gpus("A100-40:1,H100:1,T4:1");
    let nvml = node.nvml().unwrap();
    let statuses = [0, 1, 2].map(|index| Gpu::of(&nvml, index).set_mode(1));
    assert_eq!(statuses, [Ok(RESET_REQUIRED), Ok(0), Err(NOT_SUPPORTED)]);
    assert_eq!(modes(&node, 0), (false, true));
    node.sim("gpu 0 reset");
    node.sim("gpu 0 create-instance 1g.5gb 0");
    node.sim("unload --force");
    node.sim("load");
    assert_eq!([0, 1].map(|index| modes(&node, index).0), [true, false]);
    assert_eq!(node.state().gpus[0].mig.instances, []);
}

#[test]
fn instances_keep_to_their_placements_and_share_one_set_of_media_engines() {
    let node = Node::with_gpus("H100:1");
    let nvml = node.nvml().unwrap();
    let gpu = Gpu::of(&nvml, 0);
    gpu.set_mode(1).unwrap();
    assert_eq!([gpu.create(9, 2, 4), gpu.create(9, 0, 3)], [Err(2); 2]);
    gpu.create(9, 4, 4).unwrap();
    assert_eq!(gpu.create(19, 6, 1), Err(INSUFFICIENT_RESOURCES));
    gpu.create(20, 3, 1).unwrap();
    assert_eq!(gpu.create(20, 0, 1), Err(INSUFFICIENT_RESOURCES));
}

#[test]
fn an_instance_is_found_again_and_outlasts_its_users() {
    let node = Node::with_gpus("H100:1");
    let nvml = node.nvml().unwrap();
    let gpu = Gpu::of(&nvml, 0);
    gpu.set_mode(1).unwrap();
    let gi = gpu.create(9, 4, 4).unwrap();
    let profile = |index| {
        ask!(
            gpu,
            nvmlGpuInstanceGetComputeInstanceProfileInfo(gi, index, 0)
        )
    };
    assert_eq!(profile(3).err(), Some(NOT_SUPPORTED));
    let whole = profile(2).unwrap().id;
    let ci = ask!(gpu, nvmlGpuInstanceCreateComputeInstance(gi, whole)).unwrap();

    let (mut gis, mut cis) = ([null_mut(); 2], [null_mut(); 1]);
    let gi_count = ask!(
        gpu,
        nvmlDeviceGetGpuInstances(gpu.handle, 9, gis.as_mut_ptr())
    );
    let ci_count = ask!(
        gpu,
        nvmlGpuInstanceGetComputeInstances(gi, whole, cis.as_mut_ptr())
    );
    assert_eq!((gi_count, gis[0], ci_count, cis[0]), (Ok(1), gi, Ok(1), ci));
    let info = ask!(gpu, nvmlGpuInstanceGetInfo(gi)).unwrap();
    let device = ask!(gpu, nvmlComputeInstanceGetInfo_v2(ci)).unwrap().device;
    assert_eq!(ask!(gpu, nvmlDeviceGetGpuInstanceId(device)), Ok(info.id));
    assert_eq!(
        ask!(gpu, nvmlDeviceGetMigDeviceHandleByIndex(gpu.handle, 0)),
        Ok(device)
    );

    let user = node.container(0).hold();
    let listed = nvml.device_by_index(0).unwrap().running_compute_processes();
    assert_eq!(listed.unwrap()[0].gpu_instance_id, Some(info.id));
    // SAFETY: the handles are this library's.
    let destroy = || unsafe {
        [
            gpu.lib.nvmlComputeInstanceDestroy(ci),
            gpu.lib.nvmlGpuInstanceDestroy(gi),
        ]
    };
    assert_eq!(destroy(), [IN_USE; 2]);
    drop(user);
    assert_eq!(destroy(), [0; 2]);
    assert_eq!(node.state().gpus[0].mig.instances, []);
}

#[test]
fn a_container_sees_an_instance_only_with_both_of_its_capabilities() {
    let node = Node::with_gpus("H100:1");
    for command in [
        "enable-mig",
        "create-instance 3g.40gb 4",
        "create-instance 1g.10gb 0",
    ] {
        node.sim(&format!("gpu 0 {command}"));
    }
    let instance = node.state().gpus[0].mig.instances[1].clone();
    let (gi, ci) = (
        format!("gi{}", instance.id),
        format!("gi{}/ci0", instance.id),
    );
    for half in [&gi, &ci] {
        assert_eq!(
            with_capabilities(&node, &[half]).probe_error(),
            "CUDA_ERROR_NO_DEVICE"
        );
    }

    let container = with_capabilities(&node, &[&gi, &ci]);
    let uuid = &instance.compute_instances[0].uuid;
    let expected = json!([{
        "uuid": uuid, "name": "NVIDIA H100 80GB HBM3 MIG 1g.10gb", "mps": false,
        "multiprocessors": 16, "totalMiB": 9984, "freeMiB": 9728, "allocatedMiB": 9728,
    }]);
    assert_eq!(container.probe(), expected);
    let (_, listing) = container.run("nvidia-smi -L");
    let line = format!("  MIG 1g.10gb     Device  0: (UUID: {uuid})");
    assert_eq!(Vec::from_iter(listing.lines().skip(1)), [line]);
}

#[test]
fn a_slow_change_holds_up_no_other_gpu() {
    let node = Node::with_gpus("H100:2");
    let nvml = node.nvml().unwrap();
    node.sim("gpu 0 delay-mig 600000");
    std::thread::scope(|scope| {
        let slow = scope.spawn(|| Gpu::of(&nvml, 0).set_mode(1));
        eventually("the change starts", || node.state().gpus[0].mig.changing);
        let other = Gpu::of(&nvml, 1).set_mode(1);
        let first = modes(&node, 0);
        node.sim("gpu 0 delay-mig 0");
        assert_eq!((other, first), (Ok(0), (false, false)));
        assert_eq!(slow.join().unwrap(), Ok(0));
    });
}

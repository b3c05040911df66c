//! Which GPUs the calling process may use, judged by what its container really was given.

use std::cmp::Reverse;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::{env, fs};

use nix::libc::{ENODEV, ENXIO, dev_t, makedev};

use crate::Gpu;

const NVIDIA_MAJOR: u32 = 195;
/// The real one is assigned when the module loads, so nothing outside the simulator may assume it.
const UVM_MAJOR: u32 = 510;
const CAP_SYS_ADMIN: u32 = 21;

/// A character device in `/dev`.
pub struct DeviceNode {
    pub name: String,
    pub number: dev_t,
}

impl DeviceNode {
    /// Every node of a driver with these GPUs.
    pub fn all(gpus: &[Gpu]) -> Vec<Self> {
        let common = [
            Self::control(),
            Self::uvm(),
            Self::new("nvidia-uvm-tools", UVM_MAJOR, 1),
            Self::new("nvidia-modeset", NVIDIA_MAJOR, 254),
        ];
        common
            .into_iter()
            .chain(gpus.iter().map(Self::gpu))
            .collect()
    }

    fn new(name: &str, major: u32, minor: u32) -> Self {
        let (name, number) = (name.to_owned(), makedev(major, minor));
        Self { name, number }
    }

    fn control() -> Self {
        Self::new("nvidiactl", NVIDIA_MAJOR, 255)
    }

    fn uvm() -> Self {
        Self::new("nvidia-uvm", UVM_MAJOR, 0)
    }

    fn gpu(gpu: &Gpu) -> Self {
        Self::new(&format!("nvidia{}", gpu.minor), NVIDIA_MAJOR, gpu.minor)
    }

    fn can_open(&self) -> bool {
        // NVIDIA's libraries create missing nodes when they are privileged enough.
        if is_admin() {
            return true;
        }
        let path = format!("/dev/{}", self.name);
        let is_this_device = fs::metadata(&path)
            .is_ok_and(|node| node.file_type().is_char_device() && node.rdev() == self.number);
        // The kernel checks permissions and the device cgroup before it finds that no module is there.
        is_this_device
            && match fs::File::options().read(true).write(true).open(&path) {
                Ok(_) => true,
                Err(error) => matches!(error.raw_os_error(), Some(ENXIO | ENODEV)),
            }
    }
}

pub(crate) fn is_admin() -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    effective
        .and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .is_some_and(|mask| mask & (1 << CAP_SYS_ADMIN) != 0)
}

pub(crate) fn can_open_control_device() -> bool {
    DeviceNode::control().can_open()
}

pub(crate) fn can_open(gpu: &Gpu) -> bool {
    DeviceNode::gpu(gpu).can_open()
}

pub fn can_open_uvm() -> bool {
    DeviceNode::uvm().can_open()
}

/// Whether the loader finds the compilers that `libcuda` opens to build kernels from PTX.
pub fn can_load_compilers() -> bool {
    let compilers = ["libnvidia-ptxjitcompiler.so.1", "libnvidia-nvvm.so.4"];
    // SAFETY: the simulator's stand-ins for these libraries hold no code.
    let loads = |name| unsafe { libloading::Library::new(name) }.is_ok();
    compilers.into_iter().all(loads)
}

/// Sorts GPUs as CUDA numbers them: fastest first, which on a mixed node is not NVML's order.
pub fn in_cuda_order(mut gpus: Vec<Gpu>) -> Vec<Gpu> {
    if !env::var("CUDA_DEVICE_ORDER").is_ok_and(|order| order == "PCI_BUS_ID") {
        gpus.sort_by_key(|gpu| Reverse(gpu.model.spec().multiprocessors));
    }
    gpus
}

/// Applies `CUDA_VISIBLE_DEVICES`, whose list ends at the first entry that names no GPU.
pub fn narrowed_by_environment(gpus: Vec<Gpu>) -> Vec<Gpu> {
    let Ok(list) = env::var("CUDA_VISIBLE_DEVICES") else {
        return gpus;
    };
    let named = list.split(',').map_while(|name| find(&gpus, name));
    named.cloned().collect()
}

/// Looks a GPU up by its position in `gpus`, its UUID or the start of its UUID.
pub fn find<'a>(gpus: &'a [Gpu], name: &str) -> Option<&'a Gpu> {
    match name.parse::<usize>() {
        Ok(position) => gpus.get(position),
        Err(_) if name.starts_with("GPU-") => gpus.iter().find(|gpu| gpu.uuid.starts_with(name)),
        Err(_) => None,
    }
}

//! Which GPUs the calling process may use, judged by what its container really was given.

use std::cmp::Reverse;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::{env, fs, iter, mem};

use nix::errno::Errno;
use nix::libc::{ENODEV, ENXIO, dev_t, major, makedev};
use nix::unistd::{AccessFlags, access};

use crate::{Device, Gpu};

const NVIDIA_MAJOR: u32 = 195;
/// The real ones are assigned when the module loads, so nothing outside the simulator may assume them.
const UVM_MAJOR: u32 = 510;
const CAPS_MAJOR: u32 = 509;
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

    fn capability(gpu: &Gpu, gi: u32, ci: Option<u32>) -> Self {
        let minor = capability_minor(gpu.minor, gi, ci);
        Self::new(&format!("nvidia-caps/nvidia-cap{minor}"), CAPS_MAJOR, minor)
    }

    fn can_open(&self) -> bool {
        let path = format!("/dev/{}", self.name);
        let is_this_device = fs::metadata(&path)
            .is_ok_and(|node| node.file_type().is_char_device() && node.rdev() == self.number);
        // NVIDIA's libraries create a node that is missing or wrong, if they may.
        if !is_this_device && is_admin() {
            let dir = Path::new(&path).parent().unwrap_or(Path::new("/"));
            return access(dir, AccessFlags::W_OK) != Err(Errno::EROFS);
        }
        let writes = major(self.number) != CAPS_MAJOR;
        // The kernel checks permissions and the device cgroup before it finds that no module is there.
        is_this_device
            && match fs::File::options().read(true).write(writes).open(&path) {
                Ok(_) => true,
                Err(error) => matches!(error.raw_os_error(), Some(ENXIO | ENODEV)),
            }
    }
}

fn capability_minor(gpu_minor: u32, gi: u32, ci: Option<u32>) -> u32 {
    3 + 135 * gpu_minor + 9 * gi + ci.map_or(0, |ci| ci + 1)
}

/// The text of `/proc/driver/nvidia-caps/mig-minors`, which lists every instance there could be.
pub fn mig_minors() -> String {
    let mut text = "config 1\nmonitor 2\n".to_owned();
    for (gpu, gi) in (0..32).flat_map(|gpu| (0..15).map(move |gi| (gpu, gi))) {
        for ci in iter::once(None).chain((0..8).map(Some)) {
            let level = ci.map(|ci| format!("/ci{ci}")).unwrap_or_default();
            let minor = capability_minor(gpu, gi, ci);
            text += &format!("gpu{gpu}/gi{gi}{level}/access {minor}\n");
        }
    }
    text
}

/// The text of `/proc/devices`.
pub fn majors() -> String {
    let imex = CAPS_MAJOR - 1;
    format!(
        "Character devices:\n  1 mem\n{NVIDIA_MAJOR} nvidia\n{NVIDIA_MAJOR} nvidiactl\n\
         {imex} nvidia-caps-imex-channels\n{CAPS_MAJOR} nvidia-caps\n{UVM_MAJOR} nvidia-uvm\n\n\
         Block devices:\n  7 loop\n"
    )
}

pub fn is_admin() -> bool {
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

/// Drops the instances whose capability nodes the process lacks.
pub fn hide_closed_instances(gpu: &mut Gpu) {
    let mut instances = mem::take(&mut gpu.mig.instances);
    let can_open = |gi, ci| DeviceNode::capability(gpu, gi, ci).can_open();
    instances.retain_mut(|gi| {
        gi.compute_instances
            .retain(|ci| can_open(gi.id, Some(ci.id)));
        can_open(gi.id, None)
    });
    gpu.mig.instances = instances;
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

/// The GPUs' devices as CUDA numbers them: fastest first, which on a mixed node is not NVML's order.
pub fn in_cuda_order(mut gpus: Vec<Gpu>) -> Vec<Device> {
    gpus.retain(|gpu| !gpu.health.lost);
    if !env::var("CUDA_DEVICE_ORDER").is_ok_and(|order| order == "PCI_BUS_ID") {
        gpus.sort_by_key(|gpu| Reverse(gpu.model.spec().multiprocessors));
    }
    gpus.iter().flat_map(Gpu::devices).collect()
}

/// Applies `CUDA_VISIBLE_DEVICES`, whose list ends at the first entry that names no device. Of what
/// is left, CUDA takes one device for each GPU instance, and whole GPUs only if there is none.
pub fn narrowed_by_environment(mut devices: Vec<Device>) -> Vec<Device> {
    if let Ok(list) = env::var("CUDA_VISIBLE_DEVICES") {
        let named = list.split(',').map_while(|name| find(&devices, name));
        devices = named.cloned().collect();
    }
    if devices
        .iter()
        .any(|device| device.target.instance.is_some())
    {
        devices.retain(|device| device.target.instance.is_some());
        devices.dedup_by_key(|device| device.target.partition());
    }
    devices
}

/// Looks a device up by its position in `devices`, its UUID or the start of its UUID.
pub fn find<'a>(devices: &'a [Device], name: &str) -> Option<&'a Device> {
    let is_uuid = name.starts_with("GPU-") || name.starts_with("MIG-");
    match name.parse::<usize>() {
        Ok(position) => devices.get(position),
        Err(_) => devices
            .iter()
            .find(|device| is_uuid && device.uuid.starts_with(name)),
    }
}

/// Looks a GPU up as [`find`] does, and returns its index on the node.
pub fn find_gpu(gpus: &[Gpu], name: &str) -> Option<usize> {
    let wholes: Vec<_> = gpus.iter().map(Gpu::whole).collect();
    Some(find(&wholes, name)?.target.gpu)
}

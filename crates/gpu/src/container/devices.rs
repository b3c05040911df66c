//! A container's device nodes. The runtime creates them from their numbers, so the host need not
//! have them: the kernel creates none of NVIDIA's, and on a fresh node nothing else has.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::sys::stat::{major, minor};
use serde::{Deserialize, Serialize};

use crate::kernel::Kernel;
use crate::nvml::InstanceIds;
use crate::{Error, Root};

/// Linux has assigned these to NVIDIA. The other majors are chosen when a module is loaded.
const NVIDIA_MAJOR: u64 = 195;
const MODESET_MINOR: u64 = 254;
const CONTROL_MINOR: u64 = 255;

/// A character device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceNode {
    pub path: PathBuf,
    pub host_path: PathBuf,
    pub major: u64,
    pub minor: u64,
}

impl DeviceNode {
    /// Where the nodes that open MIG instances are.
    pub const CAPABILITIES_DIR: &str = "/dev/nvidia-caps";

    pub fn gpu(minor: u64) -> Self {
        Self::new(format!("nvidia{minor}"), NVIDIA_MAJOR, minor)
    }

    pub(super) fn is_gpu(&self) -> bool {
        self.major == NVIDIA_MAJOR && self.minor < MODESET_MINOR
    }

    pub(super) fn is_drm(&self) -> bool {
        self.path.starts_with("/dev/dri")
    }

    fn new(name: impl AsRef<Path>, major: u64, minor: u64) -> Self {
        let path = Path::new("/dev").join(name);
        Self {
            host_path: path.clone(),
            path,
            major,
            minor,
        }
    }
}

/// The nodes that every container needs, and those of the GPUs with these minors.
pub(super) fn for_gpus(kernel: &Kernel, minors: &[u64]) -> Result<Vec<DeviceNode>, Error> {
    let existing = |name: &str| kernel.roots.iter().find_map(|root| existing(root, name));
    let uvm = kernel.uvm_major()?;
    let mut nodes = vec![
        DeviceNode::new("nvidiactl", NVIDIA_MAJOR, CONTROL_MINOR),
        DeviceNode::new("nvidia-uvm", uvm, 0),
        DeviceNode::new("nvidia-uvm-tools", uvm, 1),
    ];
    nodes.extend(existing("nvidia-modeset"));
    nodes.extend(minors.iter().copied().map(DeviceNode::gpu));

    for (_, bus_id) in kernel.gpus().iter().filter(|(at, _)| minors.contains(at)) {
        let by_path = ["card", "render"].map(|kind| format!("by-path/pci-{bus_id}-{kind}"));
        let names = kernel.drm_nodes(bus_id).into_iter().chain(by_path);
        nodes.extend(names.filter_map(|name| existing(&format!("dri/{name}"))));
    }
    Ok(nodes)
}

/// The two nodes that open an instance of the GPU whose minor is `gpu`.
pub(super) fn for_instance(
    kernel: &Kernel,
    gpu: u32,
    ids: InstanceIds,
) -> Result<Vec<DeviceNode>, Error> {
    let major = kernel.major("nvidia-caps")?;
    let instance = format!("gpu{gpu}/gi{}", ids.gpu_instance);
    let capabilities = [
        format!("{instance}/access"),
        format!("{instance}/ci{}/access", ids.compute_instance),
    ];
    let node = |capability: &String| {
        let minor = kernel.mig_minor(capability)?;
        let path = Path::new(DeviceNode::CAPABILITIES_DIR).join(format!("nvidia-cap{minor}"));
        Ok(DeviceNode::new(path, major, minor))
    };
    capabilities.iter().map(node).collect()
}

fn existing(root: &Root, name: &str) -> Option<DeviceNode> {
    let found = root.resolve(Path::new("dev").join(name))?;
    let metadata = fs::metadata(found.local()).ok()?;
    metadata.file_type().is_char_device().then(|| DeviceNode {
        host_path: found.host().into(),
        ..DeviceNode::new(name, major(metadata.rdev()), minor(metadata.rdev()))
    })
}

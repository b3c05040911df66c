//! The files and device nodes that a container needs in order to use GPUs.
//!
//! The libraries are mounted where the loader looks by default, so the image's `LD_LIBRARY_PATH` is
//! untouched. What depends on the image is left to `aliquot-cdi-hook`.

mod devices;
mod mounts;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use aliquot_api::{Bytes, GpuUuid, MigPlacement, Version};
use serde::{Deserialize, Serialize};

pub use self::devices::DeviceNode;
pub use self::mounts::FileMount;
use crate::kernel::Kernel;
use crate::{Error, Installation, Nvml, Root};

/// What to add to a container.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ContainerFiles {
    pub devices: Vec<DeviceNode>,
    pub mounts: Vec<FileMount>,
    /// Variables, each as `NAME=value`.
    pub env: Vec<String>,
    pub hooks: Vec<Hook>,
    /// What `aliquot-cdi-hook` is to add to the size of the pod's `/dev/shm`.
    pub shm: Option<ShmPart>,
}

/// What one request adds to the size of its pod's `/dev/shm`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShmPart {
    /// A name that is unique among the pod's requests.
    pub request: String,
    pub size: Bytes,
}

/// A program that the container runtime runs. The container does not start unless it succeeds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hook {
    pub stage: Stage,
    pub path: PathBuf,
    /// The arguments, without the program's name.
    pub args: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Stage {
    /// The hook runs on the host, once the container has its mounts. Its path is the host's.
    CreateRuntime,
    /// The hook runs in the container, as its user, just before its program. Its path is the
    /// container's.
    StartContainer,
}

/// The argument of `aliquot-cdi-hook`, as JSON: what one request has added to the container.
///
/// A CDI spec outlives an upgrade of the plugin, so later hooks must keep reading this.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HookArgs {
    pub driver_version: Version,
    /// Where the `libraries` are mounted.
    pub library_dir: PathBuf,
    pub libraries: Vec<String>,
    /// The device minors of the request's GPUs.
    pub gpus: BTreeSet<u64>,
    /// The device minors of all of the node's GPUs.
    pub node_gpus: BTreeSet<u64>,
    /// The nodes that open the request's MIG instances.
    pub capabilities: Vec<DeviceNode>,
    pub shm: Option<ShmPart>,
}

impl ContainerFiles {
    /// What a container needs to use `gpus` and no others.
    pub fn for_gpus<'a>(
        host: &Root,
        driver: &Installation,
        nvml: &Nvml,
        gpus: impl IntoIterator<Item = &'a GpuUuid>,
    ) -> Result<Self, Error> {
        let minors = (gpus.into_iter()).map(|gpu| nvml.minor_number(gpu).map(u64::from));
        let minors = minors.collect::<Result<Vec<_>, _>>()?;
        Ok(Self {
            devices: devices::for_gpus(&kernel(host, driver), &minors)?,
            mounts: mounts::of(driver)?,
            env: vec![
                // Triton would otherwise run `ldconfig`, which not every image has.
                "TRITON_LIBCUDA_PATH=/usr/lib64".into(),
                // Without this, NVIDIA's runtime would add the GPUs that the image names, usually all.
                "NVIDIA_VISIBLE_DEVICES=void".into(),
            ],
            ..Self::default()
        })
    }

    /// Opens one MIG instance to the container, which has its GPU's files already.
    pub fn add_instance(
        &mut self,
        host: &Root,
        driver: &Installation,
        nvml: &Nvml,
        gpu: &GpuUuid,
        at: &MigPlacement,
    ) -> Result<(), Error> {
        let (minor, ids) = (nvml.minor_number(gpu)?, nvml.instance_ids(gpu, at)?);
        // Only a profile with `gfx` in its name can draw graphics.
        if !at.profile.contains("gfx") {
            self.devices.retain(|node| !node.is_drm());
        }
        (self.devices).extend(devices::for_instance(&kernel(host, driver), minor, ids)?);
        Ok(())
    }

    /// Makes the runtime run `aliquot-cdi-hook`, which the host has at `program`. Call this after
    /// the last device has been added.
    pub fn add_cdi_hook(&mut self, host: &Root, driver: &Installation, program: &Path) {
        let [library_dir, _] = mounts::library_dirs();
        let gpus = self.devices.iter().filter(|node| node.is_gpu());
        let capabilities = (self.devices.iter())
            .filter(|node| node.path.starts_with(DeviceNode::CAPABILITIES_DIR));
        let args = HookArgs {
            driver_version: driver.version.clone(),
            library_dir,
            libraries: mounts::libraries(driver)
                .into_keys()
                .map(Into::into)
                .collect(),
            gpus: gpus.map(|node| node.minor).collect(),
            node_gpus: kernel(host, driver).gpus().into_keys().collect(),
            capabilities: capabilities.cloned().collect(),
            shm: self.shm.clone(),
        };
        self.hooks.push(Hook {
            stage: Stage::CreateRuntime,
            path: program.into(),
            args: vec![serde_json::to_string(&args).expect("its paths are text")],
        });
    }
}

fn kernel<'a>(host: &'a Root, driver: &'a Installation) -> Kernel<'a> {
    Kernel {
        roots: [&driver.root, host],
    }
}

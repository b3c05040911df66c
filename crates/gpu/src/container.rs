//! The files and device nodes that a container needs in order to use GPUs.
//!
//! Everything is a plain mount. No hook runs on the host, so an image has none to attack, and the
//! libraries land where the loader looks by default, so the image's `LD_LIBRARY_PATH` is untouched.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use aliquot_api::{GpuUuid, MigPlacement};
use nix::sys::stat::{major, minor};

use crate::installation::{MPS_CONTROL, MPS_SERVER, NVML, SMI, multiarch_dir};
use crate::{Error, Installation, Nvml, Root, capability};

const CUDA: &str = "libcuda.so.1";

/// `libcuda` loads the last two only when it has PTX to compile, long after the container started.
const REQUIRED_LIBRARIES: [&str; 4] = [
    CUDA,
    NVML,
    "libnvidia-ptxjitcompiler.so.1",
    "libnvidia-nvvm.so.4",
];

const OPTIONAL_PROGRAMS: [&str; 6] = [
    MPS_CONTROL,
    MPS_SERVER,
    "nvidia-debugdump",
    "nvidia-persistenced",
    "nvidia-imex",
    "nvidia-imex-ctl",
];

const SOCKETS: [&str; 2] = ["nvidia-persistenced/socket", "nvidia-fabricmanager/socket"];

/// The last is GKE's.
const FIRMWARE_DIRS: [&str; 3] = ["lib/firmware/updates", "lib/firmware", "firmware"];

/// What to add to a container.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ContainerFiles {
    pub devices: Vec<DeviceNode>,
    pub mounts: Vec<FileMount>,
    /// `NAME=value`.
    pub env: Vec<String>,
    pub hooks: Vec<Hook>,
}

/// A program that the container runtime runs. The container does not start unless it succeeds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hook {
    pub stage: Stage,
    pub path: PathBuf,
    /// Without the program's name.
    pub args: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Stage {
    /// On the host, once the container has its mounts. The path is the host's.
    CreateRuntime,
    /// In the container, as its user, just before its program. The path is the container's.
    StartContainer,
}

/// A character device.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct DeviceNode {
    pub path: PathBuf,
    pub host_path: PathBuf,
    pub major: u64,
    pub minor: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileMount {
    pub path: PathBuf,
    pub host_path: PathBuf,
    pub writable: bool,
}

impl ContainerFiles {
    /// What a container needs to run CUDA on `gpus` and on no others. A missing piece is an error.
    pub fn for_gpus<'a>(
        host: &Root,
        driver: &Installation,
        nvml: &Nvml,
        gpus: impl IntoIterator<Item = &'a GpuUuid>,
    ) -> Result<Self, Error> {
        // The GPU Operator's root has device nodes of its own. GKE's has none.
        let has = |root: &Root, path| root.resolve(path).is_some();
        let in_driver_root = has(&driver.root, "dev/nvidiactl")
            || (has(&driver.root, "dev") && !has(host, "dev/nvidiactl"));
        let dev_root = if in_driver_root { &driver.root } else { host };
        let mut files = Self::default();
        for name in ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"] {
            files.devices.push(device_node(dev_root, name)?);
        }
        files
            .devices
            .extend(device_node(dev_root, "nvidia-modeset").ok());

        for gpu in gpus {
            let name = format!("nvidia{}", nvml.minor_number(gpu)?);
            files.devices.push(device_node(dev_root, &name)?);
        }

        files.add_libraries(driver)?;
        files.add_programs(driver)?;
        files.add_firmware(driver);
        for socket in SOCKETS {
            if let Some(found) = driver.root.find(&["run", "var/run"], socket) {
                let path = Path::new("/run").join(socket);
                files.mounts.push(FileMount {
                    path,
                    host_path: found.host().into(),
                    writable: true,
                });
            }
        }
        // Or NVIDIA's runtime would add the GPUs that the image names, which is usually all.
        files.env.push("NVIDIA_VISIBLE_DEVICES=void".into());
        Ok(files)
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
        self.devices
            .extend(capability::nodes([&driver.root, host], minor, ids)?);
        Ok(())
    }

    fn add_libraries(&mut self, driver: &Installation) -> Result<(), Error> {
        for soname in REQUIRED_LIBRARIES {
            driver.library(soname)?;
        }
        // Between them, these are searched by every distribution's loader.
        for dir in [format!("/{}", multiarch_dir()), "/usr/lib64".into()] {
            for (soname, library) in &driver.libraries {
                self.mount(format!("{dir}/{soname}"), library);
            }
            // For `-lcuda`, with which Triton builds its launchers at run time.
            self.mount(format!("{dir}/libcuda.so"), driver.library(CUDA)?);
        }
        // Triton would otherwise ask the loader's cache, which only a hook could update.
        self.env.push("TRITON_LIBCUDA_PATH=/usr/lib64".into());
        Ok(())
    }

    fn add_programs(&mut self, driver: &Installation) -> Result<(), Error> {
        self.mount(format!("/usr/bin/{SMI}"), &driver.program(SMI)?);
        for name in OPTIONAL_PROGRAMS {
            if let Ok(program) = driver.program(name) {
                self.mount(format!("/usr/bin/{name}"), &program);
            }
        }
        Ok(())
    }

    fn add_firmware(&mut self, driver: &Installation) {
        let version = &driver.version;
        let in_dir = |dir: &str| -> Vec<_> {
            let dir = format!("{dir}/nvidia/{version}");
            let names = driver
                .root
                .list(&dir)
                .into_iter()
                .filter(|name| name.starts_with("gsp"));
            names
                .filter_map(|name| Some((driver.root.resolve(format!("{dir}/{name}"))?, name)))
                .collect()
        };
        let found = FIRMWARE_DIRS
            .into_iter()
            .map(in_dir)
            .find(|files| !files.is_empty());
        for (file, name) in found.unwrap_or_default() {
            self.mount(format!("/lib/firmware/nvidia/{version}/{name}"), &file);
        }
    }

    fn mount(&mut self, path: String, file: &Root) {
        let host_path = file.host().into();
        self.mounts.push(FileMount {
            path: path.into(),
            host_path,
            writable: false,
        });
    }
}

fn device_node(root: &Root, name: &str) -> Result<DeviceNode, Error> {
    let relative = Path::new("dev").join(name);
    let node = root.resolve(&relative).and_then(|found| {
        let metadata = fs::metadata(found.local()).ok()?;
        metadata.file_type().is_char_device().then(|| DeviceNode {
            path: Path::new("/").join(&relative),
            host_path: found.host().into(),
            major: major(metadata.rdev()),
            minor: minor(metadata.rdev()),
        })
    });
    node.ok_or_else(|| Error::NoDeviceNode(root.host().join(relative)))
}

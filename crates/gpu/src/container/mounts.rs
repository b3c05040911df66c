//! The driver's files that a container gets. Only `libcuda` and NVML are required.

use std::collections::BTreeMap;
use std::env::consts::ARCH;
use std::path::{Path, PathBuf};

use crate::installation::{CUDA, MPS_CONTROL, MPS_SERVER, SMI, multiarch_dir};
use crate::{Error, Installation, Root};

const PROGRAMS: [&str; 7] = [
    SMI,
    MPS_CONTROL,
    MPS_SERVER,
    "nvidia-debugdump",
    "nvidia-persistenced",
    "nvidia-imex",
    "nvidia-imex-ctl",
];

/// Further names under which programs link or load a library, each with the library's SONAME.
const ALIASES: [(&str, &str); 6] = [
    ("libcuda.so", CUDA),
    ("libnvidia-ml.so", "libnvidia-ml.so.1"),
    ("libnvcuvid.so", "libnvcuvid.so.1"),
    ("libnvidia-encode.so", "libnvidia-encode.so.1"),
    ("libnvidia-opticalflow.so", "libnvidia-opticalflow.so.1"),
    ("libGLX_indirect.so.0", "libGLX_nvidia.so.0"),
];

/// Libraries that GBM and VDPAU load by their path below the library directory.
const BACKENDS: [(&str, &str); 2] = [
    ("gbm/nvidia-drm_gbm.so", "libnvidia-allocator.so.1"),
    ("vdpau/libvdpau_nvidia.so.1", "libvdpau_nvidia.so.1"),
];

/// The files that lead the image's own Vulkan, OpenCL and EGL loaders to the driver, and OptiX's data.
/// Each is below the first directory in a container, and below one of [`CONFIG_DIRS`] on the host.
const CONFIGS: [(&str, &str); 12] = [
    ("/etc", "vulkan/icd.d/nvidia_icd.json"),
    ("/etc", "vulkan/icd.d/nvidia_icd.ARCH.json"),
    ("/etc", "vulkan/icd.d/nvidia_layers.json"),
    ("/etc", "vulkan/implicit_layer.d/nvidia_layers.json"),
    ("/etc", "OpenCL/vendors/nvidia.icd"),
    ("/usr/share", "glvnd/egl_vendor.d/10_nvidia.json"),
    (
        "/usr/share",
        "egl/egl_external_platform.d/09_nvidia_wayland2.json",
    ),
    (
        "/usr/share",
        "egl/egl_external_platform.d/10_nvidia_wayland.json",
    ),
    (
        "/usr/share",
        "egl/egl_external_platform.d/15_nvidia_gbm.json",
    ),
    (
        "/usr/share",
        "egl/egl_external_platform.d/20_nvidia_xcb.json",
    ),
    (
        "/usr/share",
        "egl/egl_external_platform.d/20_nvidia_xlib.json",
    ),
    ("/usr/share", "nvidia/nvoptix.bin"),
];

/// Where a driver root may keep the [`CONFIGS`]. The last directory is GKE's.
const CONFIG_DIRS: [&str; 4] = ["etc", "usr/local/share", "usr/share", "."];

const SOCKETS: [&str; 2] = ["nvidia-persistenced/socket", "nvidia-fabricmanager/socket"];

/// Where a driver root may keep the firmware. The last directory is GKE's.
const FIRMWARE_DIRS: [&str; 3] = ["lib/firmware/updates", "lib/firmware", "firmware"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileMount {
    pub path: PathBuf,
    pub host_path: PathBuf,
    pub writable: bool,
}

impl FileMount {
    fn read_only(path: impl Into<PathBuf>, file: &Root) -> Self {
        Self {
            path: path.into(),
            host_path: file.host().into(),
            writable: false,
        }
    }
}

/// Every distribution's loader searches at least one of these directories.
pub(super) fn library_dirs() -> [PathBuf; 2] {
    [Path::new("/").join(multiarch_dir()), "/usr/lib64".into()]
}

/// Each library under every name by which the loader may be asked for it.
pub(super) fn libraries(driver: &Installation) -> BTreeMap<&str, &Root> {
    let by_soname = (driver.libraries.iter()).map(|(soname, file)| (soname.as_str(), file));
    by_soname.chain(renamed(driver, &ALIASES)).collect()
}

pub(super) fn of(driver: &Installation) -> Result<Vec<FileMount>, Error> {
    driver.library(CUDA)?;
    let mut mounts = Vec::new();
    for (name, file) in libraries(driver)
        .into_iter()
        .chain(renamed(driver, &BACKENDS))
    {
        mounts.extend(library_dirs().map(|dir| FileMount::read_only(dir.join(name), file)));
    }
    for name in PROGRAMS {
        let program = driver.program(name).ok();
        mounts.extend(program.map(|file| FileMount::read_only(format!("/usr/bin/{name}"), &file)));
    }
    for (dir, name) in CONFIGS {
        let name = name.replace("ARCH", ARCH);
        let config = driver.root.find(&CONFIG_DIRS, &name);
        mounts.extend(config.map(|file| FileMount::read_only(format!("{dir}/{name}"), &file)));
    }
    mounts.extend(firmware(driver));
    for name in SOCKETS {
        let socket = driver.root.find(&["run", "var/run"], name);
        mounts.extend(socket.map(|file| FileMount {
            writable: true,
            ..FileMount::read_only(format!("/run/{name}"), &file)
        }));
    }
    Ok(mounts)
}

fn renamed<'a>(
    driver: &'a Installation,
    names: &'a [(&'a str, &'a str)],
) -> impl Iterator<Item = (&'a str, &'a Root)> {
    (names.iter()).filter_map(|(name, soname)| Some((*name, driver.libraries.get(*soname)?)))
}

fn firmware(driver: &Installation) -> Vec<FileMount> {
    let below = format!("nvidia/{}", driver.version);
    let Some(dir) = driver.root.find(&FIRMWARE_DIRS, &below) else {
        return Vec::new();
    };
    let names = dir.list(".").into_iter();
    let mount = |name: String| {
        let file = driver
            .root
            .find(&FIRMWARE_DIRS, &format!("{below}/{name}"))?;
        Some(FileMount::read_only(
            format!("/lib/firmware/{below}/{name}"),
            &file,
        ))
    };
    (names.filter(|name| name.starts_with("gsp")))
        .filter_map(mount)
        .collect()
}

//! Lays the driver's files out as NVIDIA's installers do, and takes them away again. It never
//! replaces a file, so it cannot damage a real driver.

mod files;
mod kernel;
mod layout;

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};
use nvidia_sim_protocol::State;

pub use self::files::{Files, Tmpfs};
pub use self::layout::Layout;
use self::layout::{Places, multiarch_dir};
use crate::{elf, mps, smi};

/// Libraries that only need to be found, with the end of their SONAME.
const EMPTY_LIBRARIES: [(&str, &str); 10] = [
    ("libnvidia-nvvm", "4"),
    ("libnvidia-ptxjitcompiler", "1"),
    ("libGLX_nvidia", "0"),
    ("libEGL_nvidia", "0"),
    ("libnvidia-allocator", "1"),
    ("libnvidia-opencl", "1"),
    ("libnvoptix", "1"),
    ("libnvcuvid", "1"),
    ("libnvidia-encode", "1"),
    ("vdpau/libvdpau_nvidia", "1"),
];

pub struct Root {
    pub path: PathBuf,
    pub dev: PathBuf,
    pub layout: Layout,
    /// No CUDA program has run since the boot, so `nvidia-uvm` is not loaded and has no nodes.
    pub fresh: bool,
}

impl Root {
    /// NVML comes last, so whoever finds it finds a whole driver.
    pub fn install(&self, state: &State) -> Result<Files> {
        let (mut files, places) = (Files::default(), self.layout.places());
        let version = state.driver_version.to_string();
        self.install_kernel(&mut files, &state.gpus)?;
        self.install_firmware(&mut files, &places, &version)?;
        self.install_configs(&mut files, &places)?;
        self.install_programs(&mut files, &places)?;
        self.install_libraries(&mut files, &places, &version)?;
        Ok(files)
    }

    fn install_firmware(&self, files: &mut Files, places: &Places, version: &str) -> Result<()> {
        let directory = self.path.join(places.firmware).join("nvidia").join(version);
        for name in ["gsp_ga10x.bin", "gsp_tu10x.bin"] {
            files.write(&directory.join(name), b"simulated firmware\n", 0o644)?;
        }
        if self.layout == Layout::Debian && !self.path.join("lib").exists() {
            files.symlink(&self.path.join("lib"), "usr/lib")?;
        }
        Ok(())
    }

    fn install_configs(&self, files: &mut Files, places: &Places) -> Result<()> {
        let icd = |library: &str| {
            format!(r#"{{"file_format_version": "1.0.0", "ICD": {{"library_path": "{library}"}}}}"#)
        };
        let (vulkan, vulkan_library) = match self.layout {
            Layout::Eks => (
                format!(".{}", env::consts::ARCH),
                "/usr/lib64/libGLX_nvidia.so.0",
            ),
            Layout::Gke => (String::new(), "/usr/local/nvidia/lib64/libGLX_nvidia.so.0"),
            _ => (String::new(), "libGLX_nvidia.so.0"),
        };
        let data = places.data;
        for (path, content) in [
            (
                format!("{}/icd.d/nvidia_icd{vulkan}.json", places.vulkan),
                icd(vulkan_library),
            ),
            (
                format!("{data}/glvnd/egl_vendor.d/10_nvidia.json"),
                icd("libEGL_nvidia.so.0"),
            ),
            (
                format!("{data}/egl/egl_external_platform.d/15_nvidia_gbm.json"),
                icd("libnvidia-egl-gbm.so.1"),
            ),
            (
                format!("{data}/nvidia/nvoptix.bin"),
                "simulated weights".into(),
            ),
            (
                "etc/OpenCL/vendors/nvidia.icd".into(),
                "libnvidia-opencl.so.1".into(),
            ),
        ] {
            files.write(&self.path.join(path), (content + "\n").as_bytes(), 0o644)?;
        }
        Ok(())
    }

    fn install_programs(&self, files: &mut Files, places: &Places) -> Result<()> {
        let first = self.path.join(places.smi).join(smi::PROGRAM);
        files.write(&first, &fs::read(env::current_exe()?)?, 0o755)?;
        for (dir, name) in [
            (places.mps_control, mps::CONTROL_PROGRAM),
            (places.mps_server, mps::SERVER_PROGRAM),
        ] {
            files.create(&self.path.join(dir).join(name), |path| {
                fs::hard_link(&first, path)
            })?;
        }
        if self.layout == Layout::Debian {
            self.link_alternative(files, "usr/bin", places.smi, smi::PROGRAM)?;
        }
        Ok(())
    }

    fn install_libraries(&self, files: &mut Files, places: &Places, version: &str) -> Result<()> {
        let gpucomp = format!("libnvidia-gpucomp.so.{version}");
        let path = self.path.join(&places.versioned).join(&gpucomp);
        files.write(&path, &elf::empty_library(&gpucomp), 0o755)?;

        let mut install = |dir: &str, stem: &str, abi: &str, version: &str, built: Option<&str>| {
            let (dir, stem) = match stem.split_once('/') {
                Some((below, stem)) => (format!("{dir}/{below}"), stem),
                None => (dir.to_owned(), stem),
            };
            let (name, soname) = (format!("{stem}.so.{version}"), format!("{stem}.so.{abi}"));
            let content =
                built.map_or_else(|| Ok(elf::empty_library(&soname)), read_beside_self)?;
            files.write(&self.path.join(&dir).join(&name), &content, 0o755)?;
            files.symlink(&self.path.join(&dir).join(&soname), &name)?;
            match self.layout {
                Layout::Debian => self.link_alternative(files, &multiarch_dir(), &dir, &soname),
                _ => Ok(()),
            }
        };
        for (stem, abi) in EMPTY_LIBRARIES {
            install(&places.libraries, stem, abi, version, None)?;
        }
        install(&places.libraries, "libnvidia-egl-gbm", "1", "1.1.2", None)?;
        install(
            &places.libraries,
            "libcuda",
            "1",
            version,
            Some("libcuda_sim.so"),
        )?;
        install(
            &places.nvml,
            "libnvidia-ml",
            "1",
            version,
            Some("libnvidia_ml_sim.so"),
        )
    }

    /// The links are absolute, so they lead out of the root unless they are resolved inside it.
    fn link_alternative(&self, files: &mut Files, from: &str, to: &str, name: &str) -> Result<()> {
        let alternative = format!("etc/alternatives/nvidia--{name}");
        files.symlink(&self.path.join(&alternative), &format!("/{to}/{name}"))?;
        files.symlink(&self.path.join(from).join(name), &format!("/{alternative}"))
    }
}

fn read_beside_self(name: &str) -> Result<Vec<u8>> {
    let path = env::current_exe()?.with_file_name(name);
    fs::read(&path).with_context(|| format!("reading {}", path.display()))
}

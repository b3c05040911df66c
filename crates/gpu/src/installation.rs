//! The libraries and programs in a driver root, in each of the layouts that they come in.

use std::collections::BTreeMap;
use std::env::consts::ARCH;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use aliquot_api::Version;

use crate::{Error, Library, LoaderCache, Root};

pub(crate) const CUDA: &str = "libcuda.so.1";
pub(crate) const NVML: &str = "libnvidia-ml.so.1";
pub(crate) const SMI: &str = "nvidia-smi";
pub(crate) const MPS_CONTROL: &str = "nvidia-cuda-mps-control";
pub(crate) const MPS_SERVER: &str = "nvidia-cuda-mps-server";

const EGL_PREFIX: &str = "libnvidia-egl-";

/// The driver roots of the GPU Operator, GKE and the host. The host's comes last, because a node
/// that has one of the others may also have the remains of an earlier installation.
const ROOTS: [&str; 3] = ["/run/nvidia/driver", "/home/kubernetes/bin/nvidia", "/"];

const PROGRAM_DIRS: [&str; 7] = [
    "usr/bin",
    "usr/sbin",
    "bin",
    "sbin",
    "opt/bin",
    "usr/local/bin",                // Talos
    "usr/libexec/nvidia/tesla/bin", // Older Bottlerocket
];

/// The directory in which Debian and Ubuntu keep this architecture's libraries.
pub(crate) fn multiarch_dir() -> String {
    format!("usr/lib/{ARCH}-linux-gnu")
}

/// The directories of `root` that may hold the driver's libraries.
fn library_dirs(root: &Root) -> Vec<PathBuf> {
    let multiarch = multiarch_dir();
    let known = [
        &format!("{multiarch}/nvidia/current"), // Debian
        &multiarch,
        "usr/lib64",
        &format!("lib/{ARCH}-linux-gnu"),
        "lib64",
        "usr/bin/lib64",       // AKS
        "usr/local/lib",       // Talos
        "usr/local/glibc/lib", // Older Talos
        "usr/local/glibc/usr/lib",
        "usr/lib/nvidia/tesla", // Older Bottlerocket
        "usr/lib",
    ];
    let mut dirs = Vec::from(known.map(PathBuf::from));
    if root.find(&dirs, NVML).is_none() {
        dirs.extend(cached_dirs(root).into_iter().flatten());
    }
    dirs
}

/// Where the root's own loader finds the driver.
fn cached_dirs(root: &Root) -> Option<Vec<PathBuf>> {
    let cache = LoaderCache::parse(&fs::read(root.resolve("etc/ld.so.cache")?.local()).ok()?)?;
    let dir = |name| Some(Path::new(cache.path(name)?).parent()?.to_owned());
    Some([NVML, CUDA].into_iter().filter_map(dir).collect())
}

/// The driver as it is installed right now.
#[derive(Clone, Debug)]
pub struct Installation {
    pub(crate) root: Root,
    pub(crate) version: Version,
    /// The libraries by SONAME, the name under which programs look for each.
    pub(crate) libraries: BTreeMap<String, Root>,
}

impl Installation {
    /// Looks in the host's directory `preferred`, and then wherever installers put the driver.
    pub fn discover(host: &Root, preferred: Option<&Path>) -> Result<Self, Error> {
        let roots = preferred.into_iter().chain(ROOTS.map(Path::new));
        let present = roots.clone().filter_map(|root| host.resolve(root));
        let mut found = present.map(|root| Self::find(&root));
        let found = found.find(|found| !matches!(found, Err(Error::NoDriver(_))));
        found.unwrap_or_else(|| Err(Error::NoDriver(roots.map(PathBuf::from).collect())))
    }

    /// Looks in `root`, which may not exist yet.
    pub fn find(root: &Root) -> Result<Self, Error> {
        let dirs = library_dirs(root);
        let version = root.find(&dirs, NVML).and_then(|nvml| {
            let (_, version) = nvml.local().file_name()?.to_str()?.split_once(".so.")?;
            Some(Version::new(version))
        });
        let version = version.ok_or_else(|| Error::NoDriver(vec![root.host().into()]))?;

        let mut libraries = BTreeMap::new();
        for dir in dirs.iter().flat_map(|dir| [dir.clone(), dir.join("vdpau")]) {
            for name in root.list(&dir) {
                let file = is_drivers(&name, &version).then(|| root.resolve(dir.join(&name)));
                let Some(file) = file.flatten() else { continue };
                match soname(&file, &name) {
                    Ok(Some(soname)) => drop(libraries.entry(soname).or_insert(file)),
                    // The EGL libraries come in packages of their own, and CUDA runs without them.
                    Err(error) if !name.starts_with(EGL_PREFIX) => return Err(error),
                    Ok(None) | Err(_) => {}
                }
            }
        }
        Ok(Self {
            root: root.clone(),
            version,
            libraries,
        })
    }

    pub fn root(&self) -> &Root {
        &self.root
    }

    pub fn version(&self) -> &Version {
        &self.version
    }

    pub(crate) fn library(&self, soname: &str) -> Result<&Root, Error> {
        self.libraries.get(soname).ok_or_else(|| self.lacks(soname))
    }

    pub(crate) fn program(&self, name: &str) -> Result<Root, Error> {
        self.root
            .find(&PROGRAM_DIRS, name)
            .ok_or_else(|| self.lacks(name))
    }

    pub(crate) fn has_mps(&self) -> bool {
        self.program(MPS_CONTROL).is_ok() && self.program(MPS_SERVER).is_ok()
    }

    pub(crate) fn lacks(&self, what: impl Into<String>) -> Error {
        Error::Incomplete {
            root: PathBuf::from(self.root.host()),
            what: what.into(),
        }
    }
}

/// NVIDIA keeps no list: a library is the driver's if it carries the driver's version, or is one of
/// the few that have their own.
fn is_drivers(name: &str, version: &Version) -> bool {
    name.split_once(".so.").is_some_and(|(stem, suffix)| {
        suffix == version.to_string() || stem == "libnvidia-nvvm70" || stem.starts_with(EGL_PREFIX)
    })
}

/// The name under which programs look for the file. `None` if it is one of the driver's 32-bit
/// libraries, which have the same names.
fn soname(file: &Root, name: &str) -> Result<Option<String>, Error> {
    let opened = File::open(file.local()).map_err(Error::io("open", file.host()))?;
    let read = || {
        let mut library = Library::open(opened)?;
        Ok(Some(library.soname()?.unwrap_or(name.into())).filter(|_| library.is_64_bit()))
    };
    let path = file.host().into();
    read().map_err(|source| Error::NotALibrary { path, source })
}

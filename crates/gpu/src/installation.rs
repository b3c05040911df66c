//! The libraries and programs in a driver root, in each of the layouts that they come in.

use std::collections::BTreeMap;
use std::env::consts::ARCH;
use std::fs::File;
use std::path::{Path, PathBuf};

use aliquot_api::Version;
use elf::abi::{DT_SONAME, SHT_DYNAMIC};
use elf::endian::AnyEndian;
use elf::{ElfStream, ParseError};

use crate::{Error, Root};

pub(crate) const NVML: &str = "libnvidia-ml.so.1";
pub(crate) const SMI: &str = "nvidia-smi";
pub(crate) const MPS_CONTROL: &str = "nvidia-cuda-mps-control";
pub(crate) const MPS_SERVER: &str = "nvidia-cuda-mps-server";

/// The GPU Operator's, GKE's, and the host's own. The host's comes last, because a node that has
/// one of the others may also have the remains of an earlier installation.
const ROOTS: [&str; 3] = ["/run/nvidia/driver", "/home/kubernetes/bin/nvidia", "/"];

const PROGRAM_DIRS: [&str; 5] = ["usr/bin", "usr/sbin", "bin", "sbin", "opt/bin"];

/// The directory in which Debian and Ubuntu keep this architecture's libraries.
pub(crate) fn multiarch_dir() -> String {
    format!("usr/lib/{ARCH}-linux-gnu")
}

fn library_dirs() -> [String; 6] {
    let multiarch = multiarch_dir();
    [
        format!("{multiarch}/nvidia/current"),
        multiarch,
        "usr/lib64".into(),
        format!("lib/{ARCH}-linux-gnu"),
        "lib64".into(),
        "usr/lib".into(),
    ]
}

/// The driver as it is installed right now.
#[derive(Clone, Debug)]
pub struct Installation {
    pub(crate) root: Root,
    pub(crate) version: Version,
    /// By SONAME, the name under which programs look for each.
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
        let dirs = library_dirs();
        let version = root.find(&dirs, NVML).and_then(|nvml| {
            let (_, version) = nvml.local().file_name()?.to_str()?.split_once(".so.")?;
            Some(Version::new(version))
        });
        let version = version.ok_or_else(|| Error::NoDriver(vec![root.host().into()]))?;

        // NVIDIA keeps no list: a library is the driver's if it carries the driver's version.
        let suffix = format!(".so.{version}");
        let mut libraries = BTreeMap::new();
        for dir in &dirs {
            let mut names = root.list(dir);
            names
                .retain(|name| name.ends_with(&suffix) || name.starts_with("libnvidia-nvvm70.so."));
            for name in names {
                if let Some(library) = root.resolve(Path::new(dir).join(&name)) {
                    libraries
                        .entry(soname(&library)?.unwrap_or(name))
                        .or_insert(library);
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

fn soname(library: &Root) -> Result<Option<String>, Error> {
    let file = File::open(library.local()).map_err(Error::io("open", library.host()))?;
    let path = library.host().into();
    read_soname(file).map_err(|source| Error::NotALibrary { path, source })
}

fn read_soname(file: File) -> Result<Option<String>, ParseError> {
    let mut elf = ElfStream::<AnyEndian, _>::open_stream(file)?;
    let sections = elf.section_headers();
    let dynamic = sections
        .iter()
        .find(|section| section.sh_type == SHT_DYNAMIC);
    let strings = dynamic
        .and_then(|dynamic| sections.get(dynamic.sh_link as usize))
        .copied();
    let entry = elf
        .dynamic()?
        .and_then(|table| table.iter().find(|e| e.d_tag == DT_SONAME));
    let Some((strings, entry)) = strings.zip(entry) else {
        return Ok(None);
    };
    let strings = elf.section_data_as_strtab(&strings)?;
    Ok(Some(strings.get(entry.d_val().try_into()?)?.to_owned()))
}

//! An image's forward-compatibility libraries, with which a newer CUDA runs on an older driver.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use aliquot_api::Version;
use aliquot_gpu::Library;
use serde::Deserialize;

use crate::image;

const DIR: &str = "/usr/local/cuda/compat";

/// These limits are generous: NVIDIA's package has about ten files, of up to 100 MiB.
const MOST_FILES: usize = 100;
const MOST_BYTES: u64 = 512 << 20;

/// The ELF note in which a compat `libcuda` may describe itself.
#[derive(Deserialize)]
struct Note {
    /// The major versions of the drivers that it runs on.
    #[serde(rename = "driver", alias = "Driver")]
    drivers: Vec<u64>,
}

/// The files to use in place of the driver's, by SONAME. There are none unless NVIDIA's rule says
/// that the image's `libcuda` suits `driver`.
pub fn libraries(driver: &Version) -> BTreeMap<String, PathBuf> {
    let entries = fs::read_dir(DIR).into_iter().flatten().flatten();
    let mut files: Vec<_> = entries.take(MOST_FILES).map(|file| file.path()).collect();
    files.sort();
    let mut cudas = files.iter().filter_map(|file| Some((file, version(file)?)));
    match (cudas.next(), cudas.next()) {
        (Some((file, version)), None) if suits(file, &version, driver) => {
            let by_soname = |file: PathBuf| Some((soname(&file)?, file));
            files.into_iter().filter_map(by_soname).collect()
        }
        _ => BTreeMap::new(),
    }
}

/// The version in the name of a file such as `libcuda.so.580.95.05`.
fn version(file: &Path) -> Option<Version> {
    let version = file.file_name()?.to_str()?.strip_prefix("libcuda.so.")?;
    version.contains('.').then(|| Version::new(version))
}

fn suits(file: &Path, version: &Version, driver: &Version) -> bool {
    let Some(mut library) = open(file) else {
        return false;
    };
    let (version, driver) = (version.parts(), driver.parts());
    let note = library.note(".note.cuda.fwd_compatibility", "NVIDIA Corporation");
    let text = String::from_utf8(note.unwrap_or_default()).unwrap_or_default();
    match serde_json::from_str::<Note>(text.trim_matches('\0')) {
        Ok(note) => note.drivers.contains(&driver[0]) && version > driver,
        Err(_) => version[0] > driver[0],
    }
}

/// The library's SONAME. It is checked, because it comes from the image and becomes a file's name.
fn soname(file: &Path) -> Option<String> {
    let soname = open(file)?.soname().ok()??;
    (soname.starts_with("lib") && !soname.contains('/') && soname.len() <= 255).then_some(soname)
}

fn open(file: &Path) -> Option<Library> {
    Library::open(image::open(file, MOST_BYTES)?).ok()
}

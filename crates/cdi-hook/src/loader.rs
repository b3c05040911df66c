//! Leads the image's loader to the right copy of each of the driver's libraries.

use std::collections::BTreeMap;
use std::env::consts::ARCH;
use std::path::{Path, PathBuf};

use aliquot_gpu::{HookArgs, LoaderCache};
use anyhow::Result;

use crate::compat;
use crate::image::{self, Editor};

/// GKE has the driver here, so most CUDA images name it in `LD_LIBRARY_PATH`.
const LINKS_DIR: &str = "/usr/local/nvidia/lib64";
const SMI_LINK: &str = "/usr/local/nvidia/bin/nvidia-smi";

const CACHE: &str = "/etc/ld.so.cache";
const CONFIG: &str = "/etc/ld.so.conf";

const MUSL_DEFAULT_PATH: &str = "/lib:/usr/local/lib:/usr/lib";

pub fn configure(editor: &Editor, request: &HookArgs) -> Result<()> {
    let libraries = choose(request);
    for (name, file) in &libraries {
        editor.link(Path::new(LINKS_DIR).join(name), file)?;
    }
    editor.link(SMI_LINK, "/usr/bin/nvidia-smi")?;
    update_cache(editor, &libraries)?;
    configure_ldconfig(editor)?;
    configure_musl(editor)
}

fn choose(request: &HookArgs) -> BTreeMap<String, PathBuf> {
    let mounted = |name: &String| (name.clone(), request.library_dir.join(name));
    let mut libraries: BTreeMap<_, _> = request.libraries.iter().map(mounted).collect();
    let compat = compat::libraries(&request.driver_version);
    if let Some(cuda) = compat.get("libcuda.so.1") {
        libraries.insert("libcuda.so".into(), cuda.clone());
    }
    libraries.extend(compat);
    libraries
}

/// Adds `libraries` to the cache. Every other entry is kept, even one that only an earlier run of
/// `ldconfig DIR` added.
fn update_cache(editor: &Editor, libraries: &BTreeMap<String, PathBuf>) -> Result<()> {
    let cache = match Path::new(CACHE).exists() {
        true => image::read(CACHE).and_then(|file| LoaderCache::parse(&file)),
        false => Some(LoaderCache::default()),
    };
    let Some(mut cache) = cache else {
        return Ok(());
    };
    for (name, file) in libraries {
        cache.set(name, &file.to_string_lossy());
    }
    editor.write(CACHE, cache.to_bytes())
}

/// Keeps the chosen libraries in use after the container runs `ldconfig`, as `apt install` does.
fn configure_ldconfig(editor: &Editor) -> Result<()> {
    let first = format!("{LINKS_DIR}\n");
    let config = image::read(CONFIG).unwrap_or_default();
    if config.starts_with(first.as_bytes()) {
        return Ok(());
    }
    editor.write(CONFIG, [first.into_bytes(), config].concat())
}

/// musl has no cache, and only a list of directories.
fn configure_musl(editor: &Editor) -> Result<()> {
    if !Path::new(&format!("/lib/ld-musl-{ARCH}.so.1")).exists() {
        return Ok(());
    }
    let file = format!("/etc/ld-musl-{ARCH}.path");
    let path = image::read(&file).unwrap_or(MUSL_DEFAULT_PATH.into());
    let last = format!("\n{LINKS_DIR}\n");
    if path.ends_with(last.as_bytes()) {
        return Ok(());
    }
    editor.write(file, [path, last.into_bytes()].concat())
}

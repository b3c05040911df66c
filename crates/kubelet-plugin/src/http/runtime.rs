//! The container runtime's settings, read from the host's files in the way that it reads them.

use std::collections::{BTreeSet, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};

use aliquot_gpu::Root;
use anyhow::{Context, anyhow};
use serde_json::{Value, json};

/// These are the files of k3s, RKE2, k0s, MicroK8s, Talos and plain containerd. The first found counts.
const CONTAINERD_FILES: [&str; 6] = [
    "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
    "/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
    "/etc/k0s/containerd.toml",
    "/var/snap/microk8s/current/args/containerd.toml",
    "/etc/cri/containerd.toml",
    "/etc/containerd/config.toml",
];

/// The section that holds the CRI's settings, in versions 1, 2 and 3 of containerd's format.
const CRI_SECTIONS: [&str; 3] = [
    "cri",
    "io.containerd.grpc.v1.cri",
    "io.containerd.cri.v1.runtime",
];

const CRIO_FILE: &str = "/etc/crio/crio.conf";
const CRIO_DROP_INS: &str = "/etc/crio/crio.conf.d/*";

const DEFAULT_CDI_DIRS: [&str; 2] = ["/etc/cdi", "/var/run/cdi"];

#[derive(Debug)]
pub struct Runtime {
    /// The main file, whether or not it exists.
    pub file: &'static str,
    pub cdi: bool,
    pub cdi_dirs: Vec<String>,
    /// The program that starts the containers of a pod that has no RuntimeClass.
    pub default_program: String,
}

impl Runtime {
    pub fn containerd(host: &Root, major_version: u32) -> anyhow::Result<Self> {
        let [.., usual] = CONTAINERD_FILES;
        let file = CONTAINERD_FILES
            .into_iter()
            .find(|file| host.resolve(file).is_some());
        let file = file.unwrap_or(usual);
        let (mut cri, mut seen) = (json!({}), BTreeSet::new());
        let mut pending = VecDeque::from([PathBuf::from(file)]);
        while let Some(path) = pending.pop_front() {
            if !host
                .resolve(&path)
                .is_some_and(|real| seen.insert(real.host().to_owned()))
            {
                continue;
            }
            let config = read_toml(host, &path)?;
            for section in CRI_SECTIONS
                .iter()
                .filter_map(|name| config["plugins"].get(name))
            {
                match major_version {
                    // An import that has the section replaces all of it.
                    ..2 => cri.clone_from(section),
                    _ => json_patch::merge(&mut cri, section),
                }
            }
            for import in strings(&config["imports"]).into_iter().flatten() {
                pending.extend(matching(host, &path.with_file_name("").join(import)));
            }
        }
        let name = cri["containerd"]["default_runtime_name"]
            .as_str()
            .unwrap_or("runc");
        let program = &cri["containerd"]["runtimes"][name]["options"]["BinaryName"];
        Ok(Self {
            file,
            cdi: cri["enable_cdi"].as_bool().unwrap_or(major_version >= 2),
            cdi_dirs: cdi_dirs(&cri),
            default_program: program.as_str().unwrap_or(name).into(),
        })
    }

    pub fn cri_o(host: &Root) -> anyhow::Result<Self> {
        let mut config = read_toml(host, Path::new(CRIO_FILE))?;
        for path in matching(host, Path::new(CRIO_DROP_INS)) {
            json_patch::merge(&mut config, &read_toml(host, &path)?);
        }
        let runtime = &config["crio"]["runtime"];
        let name = runtime["default_runtime"].as_str().unwrap_or("crun");
        Ok(Self {
            file: CRIO_FILE,
            cdi: true,
            cdi_dirs: cdi_dirs(runtime),
            default_program: runtime["runtimes"][name]["runtime_path"]
                .as_str()
                .unwrap_or(name)
                .into(),
        })
    }
}

fn cdi_dirs(section: &Value) -> Vec<String> {
    strings(&section["cdi_spec_dirs"]).unwrap_or_else(|| DEFAULT_CDI_DIRS.map(Into::into).into())
}

fn strings(list: &Value) -> Option<Vec<String>> {
    serde_json::from_value(list.clone()).ok()
}

/// The host's paths whose last part matches that of `pattern`, in order.
pub fn matching(host: &Root, pattern: &Path) -> Vec<PathBuf> {
    let found = || {
        let (dir, name) = (host.resolve(pattern.parent()?)?, pattern.file_name()?);
        let paths = glob::glob(dir.local().join(name).to_str()?).ok()?.flatten();
        let paths = paths.filter_map(|path| Some(pattern.with_file_name(path.file_name()?)));
        Some(paths.collect())
    };
    found().unwrap_or_default()
}

/// A missing file counts as an empty one.
pub fn read_toml(host: &Root, path: &Path) -> anyhow::Result<Value> {
    let Some(file) = host.resolve(path).filter(|file| file.local().is_file()) else {
        return Ok(json!({}));
    };
    let text = fs::read_to_string(file.local())
        .with_context(|| format!("cannot read {}", path.display()))?;
    // The full error quotes the line, and these files hold registries' passwords.
    toml::from_str(&text)
        .map_err(|error| anyhow!("{} is not TOML: {}", path.display(), error.message()))
}

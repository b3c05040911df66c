//! What the runtime says of the container.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use aliquot_gpu::HookArgs;
use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;

pub struct Container {
    pub pid: u32,
    pub root: PathBuf,
    /// Whether its cgroup lets it open any device, as a privileged container's does.
    pub has_every_device: bool,
    /// The container's mount points.
    pub mounts: Vec<PathBuf>,
    /// The host's path of the directory that is mounted at `/dev/shm`.
    pub shm: Option<PathBuf>,
    /// The hook's arguments, once for each GPU request that the container names.
    pub requests: Vec<HookArgs>,
}

#[derive(Deserialize)]
struct State {
    pid: u32,
    bundle: PathBuf,
}

impl Container {
    /// Reads the container's `state`, and then its configuration, in which this hook is `program`.
    pub fn read(state: impl Read, program: &str) -> Result<Self> {
        let State { pid, bundle } =
            serde_json::from_reader(state).context("cannot read the container's state")?;
        let path = bundle.join("config.json");
        let read = || -> Result<_> {
            let config: Value = serde_json::from_slice(&fs::read(&path)?)?;
            let list = |at| {
                config
                    .pointer(at)
                    .and_then(Value::as_array)
                    .into_iter()
                    .flatten()
            };
            let own = list("/hooks/createRuntime").filter(|hook| hook["path"] == program);
            let args = own.map(|hook| serde_json::from_str(hook["args"][1].as_str().unwrap_or("")));
            let is_shm = |mount: &&Value| {
                mount["destination"].as_str().map(Path::new) == Some("/dev/shm".as_ref())
            };
            let shm = list("/mounts").rfind(is_shm);
            Ok(Self {
                pid,
                root: bundle.join(config["root"]["path"].as_str().context("it has no root")?),
                has_every_device: list("/linux/resources/devices").any(allows_every_device),
                mounts: list("/mounts")
                    .filter_map(|mount| mount["destination"].as_str())
                    .map(Into::into)
                    .collect(),
                shm: shm
                    .and_then(|mount| mount["source"].as_str())
                    .map(Into::into),
                requests: args.collect::<Result<_, _>>()?,
            })
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }
}

/// A rule without a major number covers all devices. Every container has some of those that allow
/// only `mknod`.
fn allows_every_device(rule: &Value) -> bool {
    rule["allow"] == true
        && rule["major"].as_i64().is_none_or(|major| major < 0)
        && rule["access"]
            .as_str()
            .is_none_or(|access| access.contains('r'))
}

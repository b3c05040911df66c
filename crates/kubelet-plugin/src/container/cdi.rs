//! CDI specs: one file for each claim, with one device for each of its requests.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use aliquot_api::{ClaimUid, DRIVER};
use aliquot_gpu::ContainerFiles;
use serde_json::{Value, json};

/// This is the lowest version that has `hostPath`, and so the one that the most runtimes accept.
const VERSION: &str = "0.5.0";

/// A hook takes milliseconds, unless the node's disk is overloaded.
const HOOK_TIMEOUT_SECONDS: u32 = 60;

/// The name by which the kubelet asks the runtime for a request's device.
pub fn device_id(claim: &ClaimUid, request: &str) -> String {
    format!("{DRIVER}/claim={}", device_name(claim, request))
}

fn device_name(claim: &ClaimUid, request: &str) -> String {
    format!("{claim}-{request}")
}

pub fn spec_path(dir: &Path, claim: &ClaimUid) -> PathBuf {
    dir.join(format!("{DRIVER}-claim_{claim}.json"))
}

/// The claims that have a spec in `dir`.
pub fn claims_in(dir: &Path) -> io::Result<BTreeSet<ClaimUid>> {
    let mut claims = BTreeSet::new();
    for entry in fs::read_dir(dir)? {
        let name = entry?.file_name();
        let claim = || {
            name.to_str()?
                .strip_prefix(DRIVER)?
                .strip_prefix("-claim_")?
                .strip_suffix(".json")
        };
        claims.extend(claim().map(ClaimUid::new));
    }
    Ok(claims)
}

/// The spec for a claim, from each request's name and files.
pub fn spec(claim: &ClaimUid, requests: &[(&str, ContainerFiles)]) -> Value {
    let devices = requests.iter().map(|(request, files)| {
        json!({"name": device_name(claim, request), "containerEdits": edits(files)})
    });
    json!({
        "cdiVersion": VERSION,
        "kind": format!("{DRIVER}/claim"),
        "devices": devices.collect::<Value>(),
    })
}

fn edits(files: &ContainerFiles) -> Value {
    let devices = files.devices.iter().map(|node| {
        json!({
            "path": node.path,
            "hostPath": node.host_path,
            "type": "c",
            "major": node.major,
            "minor": node.minor,
            // Pods may not run as root, so the mode is open. The device cgroup keeps others out.
            "fileMode": 0o666,
            "permissions": "rw",
        })
    });
    let mounts = files.mounts.iter().map(|mount| {
        let access = if mount.writable { "rw" } else { "ro" };
        json!({
            "containerPath": mount.path,
            "hostPath": mount.host_path,
            "options": [access, "nosuid", "nodev", "bind"],
        })
    });
    let hooks = files.hooks.iter().map(|hook| {
        json!({
            "hookName": hook.stage,
            "path": hook.path,
            "args": ([vec![hook.path.display().to_string()], hook.args.clone()].concat()),
            // If the hook had no variable, runc would pass it the container's, LD_PRELOAD included.
            "env": ["PATH="],
            "timeout": HOOK_TIMEOUT_SECONDS,
        })
    });
    json!({
        "env": files.env,
        "hooks": hooks.collect::<Value>(),
        "deviceNodes": devices.collect::<Value>(),
        "mounts": mounts.collect::<Value>(),
    })
}

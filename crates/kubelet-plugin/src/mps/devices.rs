//! The device nodes of a daemon's container.
//!
//! The container starts with the host's nodes, but the host may have none: the GPU Operator keeps
//! them in its own root, and some appear only on first use. NVIDIA's libraries make them only for
//! root, and a server may run as its clients' user.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use aliquot_gpu::DeviceNode;
use anyhow::Context;
use nix::sys::stat::{Mode, SFlag, makedev, mknod};

use super::dir::DaemonDir;
use crate::error::already_gone;

/// Creates the nodes that the directory lists. Their numbers can change when the driver is loaded.
pub fn create_listed(dir: &DaemonDir) -> anyhow::Result<()> {
    let lists = [(dir.gpu_nodes(), 0o666), (dir.capability_nodes(), 0o444)];
    for (list, mode) in lists.iter().filter(|(list, _)| list.exists()) {
        for node in serde_json::from_slice::<Vec<DeviceNode>>(&fs::read(list)?)? {
            let path = node.path.display();
            create(&node, *mode).with_context(|| format!("cannot create {path}"))?;
        }
    }
    Ok(())
}

fn create(node: &DeviceNode, mode: u32) -> io::Result<()> {
    let number = makedev(node.major, node.minor);
    let is_right = |found: fs::Metadata| found.rdev() == number && found.mode() & mode == mode;
    if node.path.symlink_metadata().is_ok_and(is_right) {
        return Ok(());
    }
    fs::create_dir_all(node.path.parent().unwrap_or(&node.path))?;
    fs::remove_file(&node.path).or_else(already_gone)?;
    mknod(&node.path, SFlag::S_IFCHR, Mode::empty(), number)?;
    fs::set_permissions(&node.path, Permissions::from_mode(mode))
}

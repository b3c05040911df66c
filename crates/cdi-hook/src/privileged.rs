//! Closes other pods' GPUs to a container that no device cgroup keeps out of them.
//!
//! NVIDIA's libraries pass over a GPU whose node they cannot open, and in a privileged container
//! they create any node that is missing. So such nodes are kept, and made useless by a mount.

use std::fs;
use std::path::Path;

use aliquot_gpu::DeviceNode;
use anyhow::Result;
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sys::stat::{Mode, SFlag, makedev, mknod, umask};

/// Call this with the container's root and mounts. `gpus` are device minors, and `capabilities` are
/// those of the container's own MIG instances.
pub fn close_others(gpus: impl Iterator<Item = u64>, capabilities: &[&DeviceNode]) -> Result<()> {
    umask(Mode::empty());
    // The pod may have mounted the host's own `/dev`, which must get none of these mounts.
    remount("/dev", MsFlags::MS_SLAVE)?;
    for node in gpus.map(DeviceNode::gpu) {
        match create(&node) {
            // The pod's `/dev` is read-only, so NVIDIA's libraries cannot create it either.
            Err(Errno::EROFS) => continue,
            result => result?,
        }
        mount(Some(&node.path), &node.path, NONE, MsFlags::MS_BIND, NONE)?;
        remount(
            &node.path,
            MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_NODEV,
        )?;
    }
    // Other instances come and go, so the directory becomes a read-only one with only the
    // container's own.
    if !capabilities.is_empty() {
        let (dir, tmpfs) = (DeviceNode::CAPABILITIES_DIR, Some("tmpfs"));
        fs::create_dir_all(dir)?;
        mount(tmpfs, dir, tmpfs, MsFlags::empty(), Some("mode=755"))?;
        capabilities.iter().copied().try_for_each(create)?;
        remount(dir, MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY)?;
    }
    Ok(())
}

const NONE: Option<&str> = None;

fn remount(path: impl AsRef<Path>, flags: MsFlags) -> nix::Result<()> {
    mount(NONE, path.as_ref(), NONE, flags, NONE)
}

fn create(node: &DeviceNode) -> nix::Result<()> {
    let (mode, number) = (
        Mode::from_bits_truncate(0o666),
        makedev(node.major, node.minor),
    );
    match mknod(&node.path, SFlag::S_IFCHR, mode, number) {
        Err(Errno::EEXIST) => Ok(()),
        result => result,
    }
}

//! Small file systems for what containers can write, so that no tenant can fill the node's `/run`.
//! Everything here blocks.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use aliquot_api::Bytes;
use aliquot_shim::Directories;
use sys_mount::{Mount, MountFlags, UnmountFlags};

use crate::error::already_gone;

/// Twice what the files of a GPU's shares take, of which there are at most 128. Each has two,
/// and on arm64 even the smallest can take a page of 64 KiB.
const SHARES_SIZE: Bytes = Bytes::mib(32);

/// Mounts a tmpfs on `dir`, or resizes the one that is there. One that holds more than `size` stays
/// as large as it is.
pub fn ensure(dir: &Path, size: Bytes) -> io::Result<()> {
    let mount = |flags| {
        Mount::builder()
            .fstype("tmpfs")
            .flags(flags | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC)
            .data(&format!("size={}m,mode=0755", size.as_mib()))
            .mount("aliquot", dir)
            .map(drop)
    };
    if !is_mounted(dir)? {
        return mount(MountFlags::empty());
    }
    match mount(MountFlags::REMOUNT) {
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
        result => result,
    }
}

/// Removes `dir` without walking the tmpfs on it, so nothing that a container left there matters.
pub fn remove(dir: &Path) -> io::Result<()> {
    if is_mounted(dir)? {
        // A container may hold it for a moment longer. sys-mount's NOFOLLOW has a value that the
        // kernel refuses, and no container could put a link here anyway.
        sys_mount::unmount(dir, UnmountFlags::DETACH)?;
    }
    fs::remove_dir_all(dir).or_else(already_gone)
}

pub fn is_mounted(dir: &Path) -> io::Result<bool> {
    match fs::metadata(dir) {
        Ok(own) => Ok(own.dev() != fs::metadata(dir.join(".."))?.dev()),
        Err(error) => already_gone(error).map(|()| false),
    }
}

/// A tmpfs for each GPU's shares.
#[derive(Debug)]
pub struct PerGpu;

impl Directories for PerGpu {
    fn bound(&self, dir: &Path) -> io::Result<()> {
        ensure(dir, SHARES_SIZE)
    }

    fn remove(&self, dir: &Path) -> io::Result<()> {
        remove(dir)
    }
}

//! Small file systems for what containers use, so that no tenant can fill the node's `/run`, and neither
//! its mount options nor its SELinux labels matter. Everything here blocks.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use aliquot_api::Bytes;
use aliquot_shim::Directories;
use sys_mount::{Mount, MountFlags, UnmountFlags};

use crate::error::already_gone;
use crate::system::selinux;

/// This is twice what the files of a GPU's shares take. There are at most 128 shares with two files
/// each, and on arm64 even the smallest file can take a page of 64 KiB.
const SHARES_SIZE: Bytes = Bytes::mib(32);

/// Mounts a tmpfs on `dir`, or resizes the one that is there. One that holds more than `size` stays
/// as large as it is.
pub fn ensure(dir: &Path, size: Bytes) -> io::Result<()> {
    ensure_with(dir, size, MountFlags::NOEXEC, selinux::shared_label())
}

/// Like [`ensure`], for code that containers run.
pub fn ensure_executable(dir: &Path, size: Bytes) -> io::Result<()> {
    ensure_with(dir, size, MountFlags::empty(), selinux::shared_label())
}

/// Every file gets the SELinux `label`, whoever makes it, and relabelling cannot change that.
fn ensure_with(dir: &Path, size: Bytes, flags: MountFlags, label: Option<&str>) -> io::Result<()> {
    let mount = |flags, context: &str| {
        Mount::builder()
            .fstype("tmpfs")
            .flags(flags | MountFlags::NOSUID | MountFlags::NODEV)
            .data(&format!("size={}m,mode=0755{context}", size.as_mib()))
            .mount("aliquot", dir)
            .map(drop)
    };
    if is_mounted(dir)? {
        return match mount(flags | MountFlags::REMOUNT, "") {
            Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
            result => result,
        };
    }
    // A refused label is dropped. A policy may not know it, and Bottlerocket's lets no pod choose
    // one, but lets every container use a tmpfs with the default label.
    let is_refused = |kind| matches!(kind, ErrorKind::InvalidInput | ErrorKind::PermissionDenied);
    match label.map(|label| mount(flags, &format!(",context={label}"))) {
        Some(Err(error)) if is_refused(error.kind()) => mount(flags, ""),
        Some(result) => result,
        None => mount(flags, ""),
    }
}

/// Removes `dir` without walking the tmpfs on it, so nothing that a container left there matters.
pub fn remove(dir: &Path) -> io::Result<()> {
    if is_mounted(dir)? {
        // The unmount is lazy because a container may hold the tmpfs a moment longer. sys-mount's
        // NOFOLLOW has a value that the kernel refuses, and no container could put a link here anyway.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_that_the_kernel_refuses_is_done_without() {
        let parent = tempfile::tempdir().unwrap();
        let dir = parent.path().join("tmpfs");
        fs::create_dir(&dir).unwrap();
        let label = Some("system_u:object_r:no_such_t:s0");
        ensure_with(&dir, Bytes::mib(1), MountFlags::empty(), label).unwrap();
        assert!(is_mounted(&dir).unwrap());
        remove(&dir).unwrap();
    }
}

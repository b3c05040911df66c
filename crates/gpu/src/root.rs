//! A directory of the host, seen from a container, in which links resolve as they would in a chroot.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};

/// A directory that is at one path for this process and at another for the host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Root {
    local: PathBuf,
    host: PathBuf,
}

impl Root {
    /// The host's directory `host`, which this process sees at `local`.
    pub fn new(local: impl Into<PathBuf>, host: impl Into<PathBuf>) -> Self {
        Self {
            local: local.into(),
            host: host.into(),
        }
    }

    /// Where this process finds it.
    pub fn local(&self) -> &Path {
        &self.local
    }

    /// Where the host, and so the container runtime, finds it.
    pub fn host(&self) -> &Path {
        &self.host
    }

    /// What `path` leads to, if anything. Absolute links, as Debian's alternatives are, stay inside.
    pub fn resolve(&self, path: impl AsRef<Path>) -> Option<Self> {
        let root = File::open(&self.local).ok()?;
        let how = OpenHow::new()
            .flags(OFlag::O_PATH | OFlag::O_CLOEXEC)
            .resolve(ResolveFlag::RESOLVE_IN_ROOT);
        // The kernel asks for another try when a mount happens during the walk.
        let found = std::iter::repeat_with(|| openat2(&root, path.as_ref(), how))
            .find(|result| !matches!(result, Err(Errno::EAGAIN)))?
            .ok()?;
        let real = |fd: i32| fs::read_link(format!("/proc/self/fd/{fd}")).ok();
        let local = real(found.as_raw_fd())?;
        let mut host = self.host.clone();
        host.extend(local.strip_prefix(real(root.as_raw_fd())?).ok()?);
        Some(Self { local, host })
    }

    /// The first of `dirs` that has `name`.
    pub(crate) fn find(&self, dirs: &[impl AsRef<Path>], name: &str) -> Option<Self> {
        dirs.iter()
            .find_map(|dir| self.resolve(dir.as_ref().join(name)))
    }

    /// The names in the directory `dir`, in order. None if it does not exist.
    pub(crate) fn list(&self, dir: impl AsRef<Path>) -> Vec<String> {
        let entries = self
            .resolve(dir)
            .and_then(|dir| fs::read_dir(dir.local).ok());
        let names = entries.into_iter().flatten().flatten();
        let mut names: Vec<_> = names
            .filter_map(|e| e.file_name().into_string().ok())
            .collect();
        names.sort();
        names
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_cannot_leave_the_root() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("real"), "").unwrap();
        symlink("/real", dir.path().join("absolute")).unwrap();
        symlink("../../../../etc/passwd", dir.path().join("escape")).unwrap();
        let root = Root::new(dir.path(), "/run/nvidia/driver");

        let found = root.resolve("absolute").unwrap();
        assert_eq!(found.host(), Path::new("/run/nvidia/driver/real"));
        assert_eq!(root.resolve("escape"), None);
    }
}

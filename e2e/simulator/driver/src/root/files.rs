//! Making files and mounts so that they can be taken away again.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::mount::{MntFlags, MsFlags, mount, umount2};

/// Files, directories and mounts that were made, and are removed again on drop.
#[derive(Default)]
pub struct Files(Vec<Made>);

enum Made {
    File(PathBuf),
    Mount(PathBuf),
}

impl Files {
    /// Creates any missing parents, then has `make` create `path`.
    pub fn create<T>(
        &mut self,
        path: &Path,
        make: impl FnOnce(&Path) -> io::Result<T>,
    ) -> Result<T> {
        let is_missing = |dir: &&Path| !dir.as_os_str().is_empty() && !dir.exists();
        if let Some(parent) = path.parent().filter(is_missing) {
            self.create_directory(parent)?;
        }
        let made = make(path).with_context(|| format!("creating {}", path.display()))?;
        self.0.push(Made::File(path.to_owned()));
        Ok(made)
    }

    fn create_directory(&mut self, path: &Path) -> Result<()> {
        self.create(path, |path| {
            fs::create_dir(path)?;
            fs::set_permissions(path, Permissions::from_mode(0o755))
        })
    }

    /// The file appears whole, because loading half a library crashes the loader.
    pub(super) fn write(&mut self, path: &Path, content: &[u8], mode: u32) -> Result<()> {
        self.create(path, |path| {
            let partial = path.with_file_name(".partial");
            fs::write(&partial, content)?;
            fs::set_permissions(&partial, Permissions::from_mode(mode))?;
            fs::hard_link(&partial, path).and(fs::remove_file(&partial))
        })
    }

    pub(super) fn symlink(&mut self, path: &Path, target: &str) -> Result<()> {
        self.create(path, |path| symlink(target, path))
    }

    /// Hides `path` behind the file `source`, or behind an empty tmpfs.
    pub(super) fn cover(&mut self, path: &Path, source: Option<&Path>) -> Result<()> {
        let flags = source.map_or(MsFlags::empty(), |_| MsFlags::MS_BIND);
        mount(source, path, Some("tmpfs"), flags, Some("mode=755"))
            .with_context(|| format!("mounting over {}", path.display()))?;
        self.0.push(Made::Mount(path.to_owned()));
        Ok(())
    }
}

impl Drop for Files {
    fn drop(&mut self) {
        for made in self.0.iter().rev() {
            // A directory that someone else has put files in stays.
            let _ = match made {
                Made::File(path) => fs::remove_file(path).or_else(|_| fs::remove_dir(path)),
                Made::Mount(path) => umount2(path, MntFlags::MNT_DETACH).map_err(Into::into),
            };
        }
    }
}

/// A tmpfs that allows programs and devices, mounted until drop.
pub struct Tmpfs(PathBuf);

impl Tmpfs {
    pub fn mount(path: &Path) -> Result<Self> {
        let tmpfs = Self(path.to_owned());
        // A simulator that was killed leaves its own behind.
        tmpfs.unmount();
        let kind = Some("tmpfs");
        fs::create_dir_all(path)
            .and_then(|()| {
                Ok(mount(
                    kind,
                    path,
                    kind,
                    MsFlags::MS_NOSUID,
                    Some("mode=755"),
                )?)
            })
            .with_context(|| format!("mounting a tmpfs on {}", path.display()))?;
        Ok(tmpfs)
    }

    fn unmount(&self) {
        // This fails when nothing is mounted, which is the aim.
        let _ = umount2(&self.0, MntFlags::MNT_DETACH);
    }
}

impl Drop for Tmpfs {
    fn drop(&mut self) {
        self.unmount();
    }
}

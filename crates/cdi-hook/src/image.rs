//! Reading and writing the image's files, once it is this process's root.
//!
//! An image may have anything at any path. A file of an unexpected kind is left alone, and the
//! container still finds the driver in the loader's default directories.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use aliquot_gpu::LoaderCache;
use anyhow::{Context, Result};
use nix::errno::Errno;

/// Opens nothing but a plain file: an image can hold a FIFO, or a node for one of the host's disks.
pub fn open(path: impl AsRef<Path>, most_bytes: u64) -> Option<File> {
    let metadata = fs::metadata(&path).ok()?;
    (metadata.is_file() && metadata.len() <= most_bytes).then(|| File::open(path).ok())?
}

/// `None` unless it is a plain file, and no larger than the loader's files can be.
pub fn read(path: impl AsRef<Path>) -> Option<Vec<u8>> {
    let mut content = Vec::new();
    let mut file = open(path, LoaderCache::MOST_BYTES as u64)?;
    file.read_to_end(&mut content).ok()?;
    Some(content)
}

/// Changes files that the container will see.
pub struct Editor {
    /// These paths are never replaced, because removing one would undo the container's mount on it.
    mount_points: BTreeSet<PathBuf>,
}

impl Editor {
    /// `mounts` are the container's paths of its mounts.
    pub fn around(mounts: &[PathBuf]) -> Self {
        let mount_points = mounts.iter().filter_map(|path| path.canonicalize().ok());
        Self {
            mount_points: mount_points.collect(),
        }
    }

    pub fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
        self.replace(path.as_ref(), |path| fs::write(path, content))
    }

    pub fn link(&self, path: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<()> {
        self.replace(path.as_ref(), |path| symlink(target, path))
    }

    /// Removes what is there first, so that nothing is written through a link or into a device.
    fn replace(&self, path: &Path, create: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
        if (path.canonicalize()).is_ok_and(|path| self.mount_points.contains(&path)) {
            return Ok(());
        }
        let replace = || {
            fs::create_dir_all(path.parent().unwrap_or(path))?;
            match fs::remove_file(path) {
                Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
                _ => create(path),
            }
        };
        match replace() {
            Err(error) if is_in_the_way(&error) => Ok(()),
            result => {
                result.with_context(|| format!("cannot write {} in the image", path.display()))
            }
        }
    }
}

fn is_in_the_way(error: &io::Error) -> bool {
    use Errno::{EEXIST, EISDIR, ELOOP, ENOENT, ENOTDIR};
    let errno = error.raw_os_error().map(Errno::from_raw);
    matches!(errno, Some(EEXIST | EISDIR | ELOOP | ENOENT | ENOTDIR))
}

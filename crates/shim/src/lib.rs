//! The node's side of the shim: installs the library, keeps each share's files, and says what to
//! mount into a container. The library itself is in `preload/`, and the check that it can load is in
//! `check/`.
//!
//! Containers can write one file, their share's ledger, and no directory. So nothing here can be
//! led astray by a link, and a share's processes can spoil no figures but their own.
#![forbid(unsafe_code)]

extern crate alloc;

mod contract;
mod error;
mod files;
#[cfg_attr(not(test), expect(dead_code, reason = "only the library lends"))]
mod lending;
mod paths;
mod snapshot;

use std::ffi::{CStr, OsStr};
use std::fmt;
use std::fs::{self, DirBuilder, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use atomic_write_file::AtomicWriteFile;
use nix::sys::stat::Mode;
use nix::unistd::mkfifo;

use contract::{BELL, GPUS_DIR, LEDGER, LEDGER_BYTES, LIMITS, NEIGHBOURS, SHARE, WHOLE};
pub use contract::{Limits, MPS_EXIT, MPS_LOG_DIR, MPS_PIPE_DIR, Managed, Mps};
pub use error::{Error, ResizeError};
use files::Files;
pub use files::{Lock, ShareUse, Victim};
use paths::{LIBRARY_PATH, PRELOAD_PATHS};

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libaliquot_shim.so"));
const LIBRARY_NAME: &str = "libaliquot_shim.so";
const PRELOAD_NAME: &str = "ld.so.preload";

const CHECK: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/check"));
const CHECK_NAME: &str = "check-gpu-limits";
/// In a container, a program that fails unless the library can be preloaded there. The runtime is to run
/// it before the container's own.
pub const CHECK_PATH: &str = "/run/aliquot/check-gpu-limits";

/// A bind mount to add to a container.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub path: PathBuf,
    pub host_path: PathBuf,
    pub writable: bool,
}

impl Mount {
    fn read_only(path: impl Into<PathBuf>, host_path: PathBuf) -> Self {
        Self {
            path: path.into(),
            host_path,
            writable: false,
        }
    }
}

/// Makes and removes the directory of one GPU's shares. A container can make its ledger grow, so on a
/// node this is a small file system of its own. Both methods can run twice.
pub trait Directories: fmt::Debug + Send + Sync {
    /// Limits the size of `dir`, which exists already, and is empty the first time.
    fn bound(&self, dir: &Path) -> io::Result<()>;
    fn remove(&self, dir: &Path) -> io::Result<()>;
}

/// Every method blocks, and can run twice.
#[derive(Debug)]
pub struct Shim {
    library_dir: PathBuf,
    /// This is locked so that a GPU's directory is not removed as empty while a share is being added.
    shares_dir: Mutex<PathBuf>,
    directories: Box<dyn Directories>,
}

impl Shim {
    /// Puts this release's library in `library_dir`. Running containers keep the one that they
    /// have.
    pub fn install(
        library_dir: PathBuf,
        shares_dir: PathBuf,
        directories: Box<dyn Directories>,
    ) -> Result<Self, Error> {
        fs::create_dir_all(&library_dir).map_err(Error::at("create", &library_dir))?;
        let preload = [LIBRARY_PATH.to_bytes(), b"\n"].concat();
        for (name, content, mode) in [
            (LIBRARY_NAME, LIBRARY, 0o444),
            (CHECK_NAME, CHECK, 0o555),
            (PRELOAD_NAME, &preload, 0o444),
            (WHOLE, &[], 0o444),
        ] {
            let path = library_dir.join(name);
            let has_mode = fs::metadata(&path).is_ok_and(|it| it.mode() & 0o777 == mode);
            if !has_mode || !fs::read(&path).is_ok_and(|present| present == content) {
                write(&path, content, mode)?;
            }
        }
        Ok(Self {
            library_dir,
            shares_dir: Mutex::new(shares_dir),
            directories,
        })
    }

    /// What loads the library into each of a container's processes, and the program at
    /// [`CHECK_PATH`].
    pub fn preload(&self) -> Vec<Mount> {
        let mount = |path, name| Mount::read_only(path, self.library_dir.join(name));
        let to_path = |path: &CStr| PathBuf::from(OsStr::from_bytes(path.to_bytes()));
        let code = [
            mount(to_path(LIBRARY_PATH), LIBRARY_NAME),
            mount(CHECK_PATH.into(), CHECK_NAME),
        ];
        let lists = PRELOAD_PATHS.map(|path| mount(to_path(path), PRELOAD_NAME));
        [code, lists].concat()
    }

    /// Lets a container use all of `gpu` even if another claim gives it the library, which refuses
    /// GPUs that it has not been told of.
    pub fn whole(&self, gpu: &str) -> Mount {
        let path = Path::new(GPUS_DIR).join(gpu).join(WHOLE);
        Mount::read_only(path, self.library_dir.join(WHOLE))
    }

    /// Creates the files of one request's share of `gpu`, and chooses its `id`. Files that exist
    /// are kept, since containers may be using them.
    pub fn add_share(
        &self,
        claim: &str,
        request: usize,
        gpu: &str,
        limits: Limits,
    ) -> Result<Vec<Mount>, Error> {
        let shares_dir = (self.shares_dir.lock()).unwrap_or_else(PoisonError::into_inner);
        let dir = shares_dir.join(gpu);
        // Ledgers are open to every user, so the directory above them keeps the host's users out.
        (DirBuilder::new().recursive(true).mode(0o700).create(&dir))
            .and_then(|()| self.directories.bound(&dir))
            .and_then(|()| fs::set_permissions(&dir, Permissions::from_mode(0o755)))
            .map_err(Error::at("create", &dir))?;

        let mut hasher = DefaultHasher::new();
        (claim, request).hash(&mut hasher);
        let id = hasher.finish();
        let limits = Limits {
            id,
            is_elastic: true,
            ..limits
        };
        let (limits, stem) = (limits.to_string(), stem(claim, request));

        let bell = dir.join(format!("{stem}{BELL}"));
        if !bell.exists() {
            let made = mkfifo(&bell, Mode::empty()).map_err(io::Error::from);
            made.map_err(Error::at("create", &bell))?;
        }
        (fs::set_permissions(&bell, Permissions::from_mode(0o666)))
            .map_err(Error::at("create", &bell))?;

        let inside = Path::new(GPUS_DIR).join(gpu);
        let mut mounts = vec![
            Mount::read_only(inside.join(NEIGHBOURS), dir.clone()),
            Mount::read_only(
                inside.join(format!("{SHARE}{id}")),
                self.library_dir.join(WHOLE),
            ),
        ];
        // Neighbours look for the limits, so the ledger comes first.
        for (kind, content, writable) in [
            (LEDGER, &[0; LEDGER_BYTES][..], true),
            (LIMITS, limits.as_bytes(), false),
        ] {
            let host_path = dir.join(format!("{stem}{kind}"));
            if !host_path.exists() {
                write(&host_path, content, if writable { 0o666 } else { 0o444 })?;
            }
            mounts.push(Mount {
                path: inside.join(kind),
                host_path,
                writable,
            });
        }
        Ok(mounts)
    }

    /// Gives a share new limits, which its running processes obey. Under time-slicing they notice a new
    /// `compute` within a quarter of a second. A share that has no files, as after a reboot, has no
    /// processes either, and is left without them.
    pub fn resize_share(
        &self,
        claim: &str,
        request: usize,
        gpu: &str,
        limits: Limits,
    ) -> Result<(), ResizeError> {
        match self.with_files(gpu, stem(claim, request), |files| files.resize(limits)) {
            Err(ResizeError::Files(error)) if error.is_missing() => Ok(()),
            result => result,
        }
    }

    /// `None` if the share has no files, as a GPU without limits has not.
    pub fn share_use(&self, claim: &str, request: usize, gpu: &str) -> Option<ShareUse> {
        (self.with_files(gpu, stem(claim, request), Files::usage)).ok()
    }

    /// How many of the share's processes have been ended for what they borrowed, since the last call by
    /// this plugin or an earlier one.
    pub fn take_reclaims(&self, claim: &str, request: usize, gpu: &str) -> u64 {
        (self.with_files(gpu, stem(claim, request), Files::take_reclaims)).unwrap_or(0)
    }

    /// The processes on `gpu` that are due to end themselves.
    pub fn victims(&self, gpu: &str) -> Vec<Victim> {
        let shares_dir = (self.shares_dir.lock()).unwrap_or_else(PoisonError::into_inner);
        files::victims(&shares_dir.join(gpu), gpu)
    }

    /// Counts a victim that could not end itself, for [`Self::take_reclaims`].
    pub fn count_reclaim(&self, victim: &Victim) -> Result<(), Error> {
        self.with_files(&victim.gpu, victim.stem.clone(), Files::count_reclaim)
    }

    /// The lock keeps each call from seeing half of a resize.
    fn with_files<T, E: From<Error>>(
        &self,
        gpu: &str,
        stem: String,
        call: impl FnOnce(&Files) -> Result<T, E>,
    ) -> Result<T, E> {
        let shares_dir = (self.shares_dir.lock()).unwrap_or_else(PoisonError::into_inner);
        call(&Files::open(&shares_dir.join(gpu), stem)?)
    }

    /// Removes the files of all of a claim's shares, and the directories that this empties.
    pub fn remove_claim(&self, claim: &str) -> Result<(), Error> {
        let shares_dir = (self.shares_dir.lock()).unwrap_or_else(PoisonError::into_inner);
        let prefix = format!("{claim}.");
        let remove = || {
            for gpu in fs::read_dir(&*shares_dir)? {
                let dir = gpu?.path();
                for file in fs::read_dir(&dir)? {
                    let file = file?;
                    // A write that was cut off leaves a temporary file, whose name starts with a dot.
                    let name = file.file_name().to_string_lossy().into_owned();
                    if name.trim_start_matches('.').starts_with(&prefix) {
                        fs::remove_file(file.path())?;
                    }
                }
                if fs::read_dir(&dir)?.next().is_none() {
                    self.directories.remove(&dir)?;
                }
            }
            remove_if_empty(&shares_dir)
        };
        match remove() {
            Err(error) if error.kind() == ErrorKind::NotFound && !shares_dir.exists() => Ok(()),
            result => result.map_err(Error::at("clean up", &shares_dir)),
        }
    }
}

fn stem(claim: &str, request: usize) -> String {
    format!("{claim}.{request}.")
}

fn remove_if_empty(dir: &Path) -> io::Result<()> {
    match fs::remove_dir(dir) {
        Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(()),
        result => result,
    }
}

/// Writes atomically and to a new inode, so that no reader sees half of a file.
fn write(path: &Path, content: &[u8], mode: u32) -> Result<(), Error> {
    let write = || {
        let mut file = AtomicWriteFile::open(path)?;
        file.write_all(content)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.commit()
    };
    write().map_err(Error::at("write", path))
}

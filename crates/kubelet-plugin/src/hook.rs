//! Puts `aliquot-cdi-hook` on the host, where the container runtime can run it.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, io};

use atomic_write_file::AtomicWriteFile;

use crate::error::Error;

const PROGRAM: &str = "aliquot-cdi-hook";

/// Copies the one beside this program into `dir`, and returns its path. This blocks.
pub fn install(dir: &Path) -> Result<PathBuf, Error> {
    let path = dir.join(PROGRAM);
    let install = || {
        let mut source = File::open(env::current_exe()?.with_file_name(PROGRAM))?;
        fs::create_dir_all(dir)?;
        // A container may be starting with the last release's.
        let mut file = AtomicWriteFile::open(&path)?;
        io::copy(&mut source, &mut file)?;
        file.set_permissions(Permissions::from_mode(0o500))?;
        file.commit()
    };
    install().map_err(Error::io("install", &path))?;
    Ok(path)
}

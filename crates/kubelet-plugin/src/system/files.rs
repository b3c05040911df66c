//! Files that a crash leaves either whole or as they were. Everything here blocks.

use std::fs;
use std::io::Write;
use std::path::Path;

use atomic_write_file::AtomicWriteFile;
use serde::Serialize;

use crate::error::Error;

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<(), Error> {
    write(
        path,
        &serde_json::to_vec(value).expect("our records have only text for keys"),
    )
}

/// Removes the temporary files that a killed process left for files whose names start with `prefix`.
pub fn sweep(dir: &Path, prefix: &str) -> Result<(), Error> {
    let draft = format!(".{prefix}");
    let sweep = || {
        for entry in fs::read_dir(dir)? {
            let entry = entry?;
            if entry.file_name().to_string_lossy().starts_with(&draft) {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    };
    sweep().map_err(Error::io("clean up", dir))
}

/// Replaces a file atomically and durably.
pub fn write(path: &Path, bytes: &[u8]) -> Result<(), Error> {
    let write = || {
        let mut file = AtomicWriteFile::open(path)?;
        file.write_all(bytes)?;
        file.commit()
    };
    write().map_err(Error::io("write", path))
}

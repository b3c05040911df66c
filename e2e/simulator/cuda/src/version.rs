//! Whether this copy of the library can work with the loaded kernel module.

use nvidia_sim_protocol::{Driver, own_file};

use crate::error::Error;

/// A copy that an image brings has its version in its name, as NVIDIA's have. It can be newer than
/// the module, but not older.
pub fn check() -> Result<(), Error> {
    let branch = |version: &str| version.split_once('.')?.0.parse::<u32>().ok();
    let is_older = || {
        let file = own_file()?;
        let own = branch(file.file_name()?.to_str()?.strip_prefix("libcuda.so.")?)?;
        let module = Driver::open().ok()?.state().ok()?.driver_version;
        Some(own < branch(&module.to_string())?)
    };
    match is_older() {
        Some(true) => Err(Error::SystemDriverMismatch),
        _ => Ok(()),
    }
}

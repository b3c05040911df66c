//! What can go wrong on the node's side.

use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {path}")]
pub struct Error {
    action: &'static str,
    path: PathBuf,
    source: io::Error,
}

impl Error {
    pub(crate) fn is_missing(&self) -> bool {
        self.source.kind() == io::ErrorKind::NotFound
    }

    pub(crate) fn at(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self {
            action,
            path: path.into(),
            source,
        }
    }
}

/// Why a share keeps the limits that it had.
#[derive(Debug, thiserror::Error)]
pub enum ResizeError {
    #[error("its processes hold {}Mi, and a share shrinks only to what it does not use", bytes.div_ceil(1 << 20))]
    InUse { bytes: u64 },
    #[error(
        "it was started by an earlier release of Aliquot, whose limits cannot change; replace the pod"
    )]
    OldShim,
    #[error(transparent)]
    Files(#[from] Error),
}

use std::io;
use std::path::PathBuf;

use aliquot_api::Version;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper_sys::bindings::nvmlReturn_enum_NVML_ERROR_INSUFFICIENT_RESOURCES as INSUFFICIENT_RESOURCES;

/// A failure of the driver, or a gap in its installation. Paths are the host's.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "no NVIDIA driver under {}: libnvidia-ml.so.1 is not there; \
         install the driver, or set the chart's driverRoot",
        .0.iter().map(|root| root.to_string_lossy()).collect::<Vec<_>>().join(" or ")
    )]
    NoDriver(Vec<PathBuf>),
    #[error("the NVIDIA driver under {root} lacks {what}")]
    Incomplete { root: PathBuf, what: String },
    #[error("{table} does not list {name}")]
    NotListed { table: PathBuf, name: String },
    #[error("the driver's files are version {files}, but version {loaded} is loaded")]
    VersionMismatch { files: Version, loaded: Version },
    #[error("cannot {action} {path}")]
    Io {
        action: &'static str,
        path: PathBuf,
        source: io::Error,
    },
    #[error("{path} is not a shared library")]
    NotALibrary {
        path: PathBuf,
        source: elf::ParseError,
    },
    #[error("NVML cannot {action}")]
    Nvml { action: String, source: NvmlError },
    #[error("`{command}` failed: {output}")]
    Command { command: String, output: String },
    #[error("the MPS daemon answered `{command}` with {reply:?}")]
    MpsRejected { command: String, reply: String },
    #[error("the MPS {program} did not start: {output}")]
    MpsStart {
        program: &'static str,
        output: String,
    },
}

impl Error {
    /// Whether the GPU, or a part of it, is still held by something that may soon let go.
    pub fn is_busy(&self) -> bool {
        use NvmlError::{InUse, UnexpectedVariant};
        matches!(
            self,
            Self::Nvml {
                source: InUse | UnexpectedVariant(INSUFFICIENT_RESOURCES),
                ..
            }
        )
    }

    pub(crate) fn io(
        action: &'static str,
        path: impl Into<PathBuf>,
    ) -> impl FnOnce(io::Error) -> Self {
        let path = path.into();
        move |source| Self::Io {
            action,
            path,
            source,
        }
    }
}

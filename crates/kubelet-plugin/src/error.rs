use std::io;
use std::path::PathBuf;

use aliquot_allocator::{Conflict, NoGrowth};
use aliquot_api::GpuUuid;

/// Why a claim could not be prepared or unprepared. It ends up in an event on the pod.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("this node's NodeAllocationState has no live grant for the claim")]
    NoGrant,
    #[error("the node cannot honour the claim's grant")]
    Conflict(#[from] Conflict),
    #[error("the node has no room for the new size")]
    NoGrowth(#[from] NoGrowth),
    #[error("the GPU is still set up for another claim")]
    Occupied,
    #[error("{gpu} is in use by process {pid}, which belongs to no claim")]
    UsedFromOutside { gpu: GpuUuid, pid: u32 },
    #[error("{why}")]
    MigRefused {
        gpu: GpuUuid,
        why: String,
        /// Whether the GPU is held by something that may soon let go.
        is_busy: bool,
    },
    #[error("{why}")]
    IntervalRefused { gpu: GpuUuid, why: String },
    /// The grant is being taken back, because a GPU refused a change for this reason.
    #[error("{0}")]
    GrantRefused(String),
    #[error("{0}")]
    NoDriver(String),
    #[error(transparent)]
    Gpu(#[from] aliquot_gpu::Error),
    #[error(transparent)]
    Shim(#[from] aliquot_shim::Error),
    #[error(transparent)]
    Resize(#[from] aliquot_shim::ResizeError),
    #[error("MPS daemon {name} cannot run: {reason}")]
    Daemon { name: String, reason: String },
    #[error("an MPS daemon belongs to its Node, and the plugin sees none")]
    NoNode,
    #[error("the MPS daemon's template is invalid: {0}")]
    Template(String),
    #[error("cannot {action}")]
    Kubernetes {
        action: &'static str,
        source: Box<dyn std::error::Error + Send + Sync>,
    },
    #[error("cannot {action} {path}")]
    Io {
        action: &'static str,
        path: PathBuf,
        source: io::Error,
    },
}

impl Error {
    pub fn io(action: &'static str, path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        let path = path.into();
        move |source| Self::Io {
            action,
            path,
            source,
        }
    }

    /// Whether trying again in a moment may help. The kubelet's own retry takes over a minute.
    pub fn is_transient(&self) -> bool {
        match self {
            // The driver's pod has taken its files away since the last scan.
            Self::Gpu(aliquot_gpu::Error::NoDriver(_)) => true,
            Self::Gpu(error) => error.is_busy(),
            Self::MigRefused { is_busy, .. } => *is_busy,
            Self::Conflict(_)
            | Self::Occupied
            | Self::IntervalRefused { .. }
            | Self::UsedFromOutside { .. }
            | Self::NoDriver(_)
            | Self::NoNode
            | Self::Kubernetes { .. } => true,
            _ => false,
        }
    }
}

/// An error with all of its causes, on one line.
pub fn chain(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(": ")
}

/// Makes removing what is already gone succeed.
pub fn already_gone(error: io::Error) -> io::Result<()> {
    if error.kind() == io::ErrorKind::NotFound {
        Ok(())
    } else {
        Err(error)
    }
}

//! How a call of NVML can be made to fail.

use serde::{Deserialize, Serialize};

/// With the values of `nvmlReturn_t`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Failure {
    /// The call does not return until its failure is cleared
    Hang = 0,
    InvalidArgument = 2,
    NotSupported = 3,
    NoPermission = 4,
    NotFound = 6,
    FunctionNotFound = 13,
    GpuIsLost = 15,
    InUse = 19,
    Unknown = 999,
}

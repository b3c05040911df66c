//! The values of `CUresult`, and their names.

use std::ffi::{CStr, c_uint};

use nvidia_sim_protocol::Refusal;

pub type Status = c_uint;

macro_rules! errors {
    ($($variant:ident = $code:literal, $name:literal;)*) => {
        #[derive(Clone, Copy)]
        pub enum Error {
            $($variant = $code,)*
        }

        pub fn name(status: Status) -> Option<&'static CStr> {
            match status {
                0 => Some(c"CUDA_SUCCESS"),
                $($code => Some($name),)*
                // Only libraries in front of this one return these.
                304 => Some(c"CUDA_ERROR_OPERATING_SYSTEM"),
                800 => Some(c"CUDA_ERROR_NOT_PERMITTED"),
                _ => None,
            }
        }
    };
}

errors! {
    InvalidValue = 1, c"CUDA_ERROR_INVALID_VALUE";
    OutOfMemory = 2, c"CUDA_ERROR_OUT_OF_MEMORY";
    NotInitialized = 3, c"CUDA_ERROR_NOT_INITIALIZED";
    DeviceUnavailable = 46, c"CUDA_ERROR_DEVICE_UNAVAILABLE";
    NoDevice = 100, c"CUDA_ERROR_NO_DEVICE";
    InvalidDevice = 101, c"CUDA_ERROR_INVALID_DEVICE";
    InvalidContext = 201, c"CUDA_ERROR_INVALID_CONTEXT";
    JitCompilerNotFound = 221, c"CUDA_ERROR_JIT_COMPILER_NOT_FOUND";
    InvalidHandle = 400, c"CUDA_ERROR_INVALID_HANDLE";
    IllegalState = 401, c"CUDA_ERROR_ILLEGAL_STATE";
    NotReady = 600, c"CUDA_ERROR_NOT_READY";
    IllegalAddress = 700, c"CUDA_ERROR_ILLEGAL_ADDRESS";
    NotSupported = 801, c"CUDA_ERROR_NOT_SUPPORTED";
    SystemNotReady = 802, c"CUDA_ERROR_SYSTEM_NOT_READY";
    SystemDriverMismatch = 803, c"CUDA_ERROR_SYSTEM_DRIVER_MISMATCH";
    MpsConnectionFailed = 805, c"CUDA_ERROR_MPS_CONNECTION_FAILED";
    MpsRpcFailure = 806, c"CUDA_ERROR_MPS_RPC_FAILURE";
    MpsServerNotReady = 807, c"CUDA_ERROR_MPS_SERVER_NOT_READY";
    MpsMaxClientsReached = 808, c"CUDA_ERROR_MPS_MAX_CLIENTS_REACHED";
    MpsClientTerminated = 810, c"CUDA_ERROR_MPS_CLIENT_TERMINATED";
    CaptureUnsupported = 900, c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED";
    CaptureInvalidated = 901, c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED";
    Unknown = 999, c"CUDA_ERROR_UNKNOWN";
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::OutOfMemory => Self::OutOfMemory,
            Refusal::Unavailable => Self::DeviceUnavailable,
            Refusal::NoContext => Self::InvalidContext,
            Refusal::ServerGone => Self::MpsRpcFailure,
            Refusal::TooManyClients => Self::MpsMaxClientsReached,
            Refusal::ServerNotReady => Self::MpsServerNotReady,
            Refusal::Terminated => Self::MpsClientTerminated,
            Refusal::Faulted => Self::IllegalAddress,
            _ => Self::Unknown,
        }
    }
}

pub fn status(result: Result<(), Error>) -> Status {
    result.map_or_else(|error| error as Status, |()| 0)
}

//! The values of `nvmlReturn_t`, and their messages.

use std::ffi::{c_char, c_uint};

use nvidia_sim_protocol::Refusal;

pub type Status = c_uint;

macro_rules! errors {
    ($($variant:ident = $code:literal, $message:literal;)*) => {
        pub enum Error {
            $($variant = $code,)*
        }

        #[unsafe(no_mangle)]
        extern "C" fn nvmlErrorString(status: Status) -> *const c_char {
            match status {
                0 => c"Success".as_ptr(),
                $($code => $message.as_ptr(),)*
                _ => nvmlErrorString(Error::Unknown as Status),
            }
        }
    };
}

errors! {
    Uninitialized = 1, c"Uninitialized";
    InvalidArgument = 2, c"Invalid Argument";
    NotSupported = 3, c"Not Supported";
    NoPermission = 4, c"Insufficient Permissions";
    NotFound = 6, c"Not Found";
    InsufficientSize = 7, c"Insufficient Size";
    DriverNotLoaded = 9, c"Driver Not Loaded";
    Timeout = 10, c"Timeout";
    LibraryNotFound = 12, c"NVML Shared Library Not Found";
    GpuIsLost = 15, c"GPU is lost";
    ResetRequired = 16, c"GPU requires reset";
    InUse = 19, c"In use by another client";
    InsufficientResources = 23, c"Insufficient Resources";
    ArgumentVersionMismatch = 25, c"Argument Version Mismatch";
    Unknown = 999, c"Unknown Error";
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::NotLoaded => Self::DriverNotLoaded,
            Refusal::NoPermission => Self::NoPermission,
            Refusal::NotSupported => Self::NotSupported,
            Refusal::Invalid => Self::InvalidArgument,
            Refusal::Lost => Self::GpuIsLost,
            Refusal::ResetRequired => Self::ResetRequired,
            Refusal::InUse => Self::InUse,
            Refusal::NoRoom => Self::InsufficientResources,
            _ => Self::Unknown,
        }
    }
}

pub fn status(result: Result<(), Error>) -> Status {
    result.map_or_else(|error| error as Status, |()| 0)
}

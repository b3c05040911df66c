//! Resizing a claim that is allocated: what its owner asks for, and how far that has come.

mod grant;
mod request;
#[cfg(feature = "crd")]
mod status;

pub use self::grant::{ResizeAnswer, Unresizable};
pub use self::request::{
    COMPUTE_ANNOTATION, InvalidSize, MEMORY_ANNOTATION, ResizeRequest, ShareSize,
};
#[cfg(feature = "crd")]
pub use self::status::{RESIZE_REFUSED, ResizeState, ResizeStatus};

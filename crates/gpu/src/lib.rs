//! NVIDIA's driver: its files, NVML, `nvidia-smi` and MPS control. No other crate touches them.
#![forbid(unsafe_code)]

mod container;
mod error;
mod installation;
mod mps;
mod nvml;
mod programs;
mod root;
mod time_slice;
mod topology;

pub use container::{ContainerFiles, DeviceNode, FileMount};
pub use error::Error;
pub use installation::Installation;
pub use mps::{MpsDaemon, MpsPlan};
pub use nvml::{ComputeMode, Nvml};
pub use programs::Programs;
pub use root::Root;

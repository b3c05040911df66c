//! NVIDIA's driver: its files, NVML, `nvidia-smi` and MPS control. No other crate touches them.
#![deny(unsafe_code)]

mod container;
mod error;
mod installation;
mod kernel;
mod library;
mod loader_cache;
mod mps;
mod nvml;
mod programs;
mod root;
mod time_slice;

pub use container::{ContainerFiles, DeviceNode, FileMount, Hook, HookArgs, ShmPart, Stage};
pub use error::Error;
pub use installation::Installation;
pub use library::Library;
pub use loader_cache::LoaderCache;
pub use mps::{MpsControl, MpsDaemon, MpsPlan};
pub use nvml::{Activity, ComputeMode, GpuEvent, Listener, Nvml, ProcessActivity, Work};
pub use programs::Programs;
pub use root::Root;

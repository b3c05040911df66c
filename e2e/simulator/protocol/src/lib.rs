//! What the simulated libraries and programs share: their messages to the kernel module and to the
//! MPS daemon, and the rules for which GPUs a process may use.

pub mod access;
mod channel;
mod control;
mod device;
mod driver;
mod failure;
mod health;
mod mig;
mod model;
pub mod mps;
mod samples;
mod state;

pub use channel::Channel;
pub use control::Control;
pub use device::{Device, Target};
pub use driver::{Driver, MpsClient, Refusal, Request, SOCKET, own_file};
pub use failure::Failure;
pub use health::{Event, EventKind, Fabric, Health, Recovery};
pub use mig::{
    COMPUTE_PROFILES, ComputeInstance, GpuInstance, InstanceId, Mig, MigChange, Profile,
};
pub use model::{Model, Spec};
pub use samples::{MOST_SAMPLES, Period, Samples};
pub use state::{
    ComputeMode, DriverVersion, Fault, Gpu, MpsDefaults, MpsServer, Process, State, Timeslice,
};

pub const MIB: u64 = 1 << 20;
/// What a context takes before its first allocation. Real ones take a few hundred MiB.
pub const CONTEXT_BYTES: u64 = 256 * MIB;

//! What a test can do to a GPU, as `nvidia-sim gpu` takes it.

use serde::{Deserialize, Serialize};

use crate::{Fabric, Recovery};

#[derive(Debug, Serialize, Deserialize, clap::Subcommand)]
pub enum Control {
    /// Turn MIG mode on, with any reset that it takes
    EnableMig,
    /// Destroy every instance and turn MIG mode off, with any reset that it takes
    DisableMig,
    /// Make a GPU instance with one compute instance that fills it
    CreateInstance {
        /// Such as 1g.10gb
        profile: String,
        /// Its first memory slice
        start: u32,
        /// Leave out the compute instance
        #[arg(long)]
        bare: bool,
    },
    /// Make each NVML call that changes MIG take this long
    DelayMig { milliseconds: u64 },
    /// Raise an XID, with the harm that it stands for
    Xid {
        number: u32,
        /// The id of the GPU instance that it is in
        #[arg(long)]
        instance: Option<u32>,
        /// Also fault the MPS servers there
        #[arg(long)]
        fault_mps: bool,
    },
    /// Raise a single-bit ECC error
    EccError {
        /// A double-bit one instead, which brings XID 48
        #[arg(long)]
        double: bool,
    },
    /// Set the recovery action that the driver recommends
    Recovery { action: Recovery },
    /// Set how far the fabric manager has got with the GPU
    Fabric { state: Fabric },
    /// Make it a vGPU, as a guest sees it, with the MIG mode and instances that it has now
    Virtualize,
    /// Have a process hold memory for graphics alone, as a desktop does; 0 lets go
    Draw { pid: u32, mib: u64 },
    /// Take the GPU off the bus, with no event
    Lose,
    /// Make the GPU healthy, and change nothing else
    Heal,
    /// Heal an idle GPU, destroy its instances and apply its pending MIG mode
    Reset,
    /// Put the GPU's MPS servers in FAULT until their present clients have exited
    FaultMps {
        /// For as long as the servers run
        #[arg(long)]
        stuck: bool,
    },
}

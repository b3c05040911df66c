//! The node's own record, on its disk, of the claims that it holds and of what it changed for them.
//! The ledger, by contrast, is in the API server and says what the controller has granted.

mod contents;
mod spec;
mod store;

pub use contents::{Checkpoint, Claim, OriginalSettings, Phase, Setup, instances};
pub use spec::{Daemon, SetupSpec, client_plan};
pub use store::{CheckpointStore, Loss};

//! Chooses GPUs for a pod's claims, or says why none fit.
//!
//! Nothing here knows Kubernetes' client, a runtime or a clock: the same input gives the same answer.
#![forbid(unsafe_code)]

mod explain;
mod fit;
mod node;
mod search;
mod want;

pub use explain::NoFit;
pub use node::{Conflict, Node};
pub use search::{Placement, place};
pub use want::{Pod, Want};

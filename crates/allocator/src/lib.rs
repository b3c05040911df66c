//! Chooses a node and GPUs for a pod's claims, or says why none fit.
//!
//! Nothing here knows Kubernetes' client, a runtime or a clock: the same input gives the same answer.
//!
//! A decision has two stages. One cheap pass ranks every node by the best that it could offer
//! (`rank`), and then the nodes are searched exactly, best first (`search`).
#![forbid(unsafe_code)]

mod allowance;
mod ask;
mod cluster;
mod decision;
mod effort;
mod explain;
mod fingerprint;
mod fit;
mod gpu_set;
mod interned;
mod mig;
mod misfit;
mod node;
mod pick;
mod policy;
mod rank;
mod search;
mod selection;
mod site;
mod slot;
mod taint;
mod topology;
mod units;
mod want;

pub use cluster::{Cluster, NodeId, Placement, Supposed};
pub use effort::Effort;
pub use explain::{Largest, NoFit, Size};
pub use interned::Interned;
pub use node::{Conflict, Node};
pub use taint::CompiledRule;
pub use units::{UnitKind, Units};
pub use want::{Claim, Constraint, Count, Pod, Relation, Resources, Want, Written};

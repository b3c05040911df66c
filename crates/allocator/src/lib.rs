//! Chooses a node and GPUs for a pod's claims, or says why none fit.
//!
//! Nothing here knows Kubernetes' client, a runtime or a clock: the same input gives the same answer.
//!
//! A decision has two stages. One cheap pass ranks every node by the best that it could offer
//! (`rank`), and then the nodes are searched exactly, best first (`search`).
#![forbid(unsafe_code)]

mod allowance;
mod assignment;
mod cluster;
mod decision;
mod effort;
mod explain;
mod filter;
mod filter_reason;
mod fingerprint;
mod gpu_set;
mod gpu_state;
mod growth;
mod interned;
mod mig;
mod node;
mod node_info;
mod pod;
mod policy;
mod query;
mod rank;
mod search;
mod selection;
mod taint;
mod topology;
mod units;

pub use cluster::{Cluster, NodeId, NodeOverride, Placement};
pub use effort::Effort;
pub use explain::{Largest, NoFit, Size};
pub use growth::{NoGrowth, check_growth};
pub use interned::Interned;
pub use node::{Conflict, Node};
pub use pod::{Claim, ConfigSources, Constraint, Count, Pod, Relation, Resources, Subrequest};
pub use taint::CompiledRule;
pub use units::{UnitKind, Units};

//! Carries what the cluster says to the node, and the node's status back.

pub mod maintenance;
pub mod rebuild;
pub mod status;
mod unloading;

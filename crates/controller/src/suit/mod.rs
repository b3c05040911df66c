//! Whether a node suits a pod, by kube-scheduler's hard rules. This is pure, like the allocator.
//!
//! The scheduler keeps the last word, so a rule that is missing here costs a retry and no more.

mod beside;
mod filter;
mod labels;
mod residents;
mod rules;
#[cfg(test)]
mod tests;

pub use beside::{HostPort, OtherResources};
pub use filter::{Filter, Surroundings, Unsuited};
pub use labels::{Labels, NodeTerms, Selector};
pub use residents::{Profile, Resident, Residents};
pub use rules::{PodTerm, Rules};

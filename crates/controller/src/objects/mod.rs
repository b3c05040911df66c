//! The little that the controller keeps of each API object, converted once on the way in.

mod budget;
mod claim;
mod class;
mod config;
mod container;
mod disruption;
mod extended;
mod ledger;
mod node;
mod pod;
mod quota;
mod resources;
mod rival;
mod scale_down;
mod scheduling;
mod volume;

use std::fmt;

use kube::api::ObjectMeta;

pub use budget::Budget;
pub use claim::{Allocation, Claim, ClaimState, Device, GENERATED, VOID_GRANT};
pub use class::Class;
pub use config::gpu_config;
pub use container::Container;
pub use disruption::DisruptionBudget;
pub use extended::{EXTENDED_NAME, ExtendedName, ExtendedNames, NamedClass, is_extended_resource};
pub use ledger::{Ledger, MigProfiles};
pub use node::Node;
pub use pod::{DEFAULT_GRACE, Pod, PodClaim, PodRef, Verdict};
pub use quota::{ORIGIN, Origin, Quota};
pub use rival::{Foothold, Slice};
pub use scale_down::{Protection, ScaleDownAnnotations};
pub use scheduling::Attempt;
pub use volume::{Volume, VolumeClaim};

/// An object's name. The namespace is empty for a cluster-scoped one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self {
            namespace: namespace.into(),
            name: name.into(),
        }
    }

    pub fn of(metadata: &ObjectMeta) -> Self {
        Self {
            namespace: metadata.namespace.clone().unwrap_or_default(),
            name: metadata.name.clone().unwrap_or_default(),
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace.as_str() {
            "" => f.write_str(&self.name),
            namespace => write!(f, "{namespace}/{}", self.name),
        }
    }
}

/// An object's resourceVersion, which orders a write's reply among the watch's events.
fn version(metadata: &ObjectMeta) -> u64 {
    metadata
        .resource_version
        .as_deref()
        .and_then(|version| version.parse().ok())
        .unwrap_or(0)
}

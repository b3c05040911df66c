//! The controller's own small forms of API objects, of changes to them, and of writes.
//!
//! An object is converted once, on the way in, and only the fields that some decision needs are kept.

mod autoscaler;
mod change;
mod claim;
mod class;
mod container;
mod eviction;
mod extended;
mod interval;
mod key;
mod labels;
mod ledger;
mod node;
mod other_system;
mod pod;
mod pod_info;
mod quota;
mod replacement;
mod report;
mod resize;
mod resources;
mod rules;
mod scheduling;
mod volume;
mod write;

pub use autoscaler::{KeptFrom, NodeUpdate, ScaleDownAnnotations, node_of_slice, slice_name};
pub use change::{Change, Delta, KINDS};
pub use claim::{Allocation, Claim, ClaimState, Device, VOID_GRANT};
pub use class::{Class, OwnClass, gpu_config};
pub use container::{Container, all_containers};
pub use eviction::{DisruptionBudget, Evicted, Eviction, EvictionCause};
pub use extended::{EXTENDED_NAME, ExtendedName, ExtendedNames, NamedClass, is_extended_resource};
pub use interval::Interval;
pub use key::{Key, PodRef};
pub use labels::{Labels, NodeTerms};
pub use ledger::{Generation, Ledger, MigProfiles};
pub use node::{CORDON, Node};
pub use other_system::{OtherGpus, Slice};
pub use pod::{Pod, PodClaim, REPLACES_IDLE};
pub use pod_info::{PodInfo, PodOnNode, Termination, release_deadline};
pub use quota::{Budget, GENERATED, ORIGIN, Origin, ResourceQuota};
pub use replacement::{LATE_GRANT, Replacement};
pub use report::{Condition, Event, Reason, Subject};
pub use resize::{RecordResize, Resizing};
pub use resources::{OtherResources, amount_of};
pub use rules::{PodTerm, Rules, Spread};
pub use scheduling::Attempt;
pub use volume::{Volume, VolumeClaim};
pub use write::{
    Allocate, DAEMON_BUDGET, DRAINABLE_LABEL, Edit, Failure, Outcome, PodPatch, Status, Write,
};

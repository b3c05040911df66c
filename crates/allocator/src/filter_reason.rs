//! Why a GPU cannot take a request.

use aliquot_api::STRATEGIES_ANNOTATION;

use crate::gpu_state::FIRST_MULTI_USER_BRANCH;

/// [`Self::end`] relies on the order of the variants. Those before `InUse` do not depend on what is
/// booked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub(crate) enum FilterReason {
    #[error("not matched by its selectors")]
    Unselected,
    #[error("on which a selector fails")]
    SelectorFailed,
    #[error("without an attribute that a constraint names")]
    NoAttribute,
    #[error("on a node whose annotation {STRATEGIES_ANNOTATION} does not allow it")]
    Forbidden,
    #[error("fixed in MIG mode")]
    MigOn,
    #[error("without MIG")]
    NoMig,
    #[error("fixed out of MIG mode (entering it needs a reset)")]
    MigOff,
    #[error("on which no MIG instance can be made (kubectl aliquot doctor says why)")]
    MigRefused,
    #[error("without that MIG profile")]
    NoProfile,
    #[error("on which that MIG profile has less than its memory or compute")]
    ProfileTooSmall,
    #[error("on which an admin's MIG instances leave no place for it")]
    AdminsInstances,
    #[error("without MPS (it needs Volta or later, the driver's MPS programs, and exclusive use)")]
    NoMps,
    #[error("without multi-user MPS (it needs driver {FIRST_MULTI_USER_BRANCH} or later)")]
    NoMultiUser,
    #[error("whose time slice cannot be set (kubectl aliquot doctor says why)")]
    NoInterval,
    #[error("too small")]
    TooSmall,
    #[error("on which the claim would have less than its MPS memory limit")]
    LimitAboveShare,
    #[error("on which the claim's maxMemory would be less than its memory")]
    MaxBelowShare,
    #[error("already held by the same container")]
    Excluded,
    #[error("on a node with an annotation that is not understood")]
    Misannotated,
    #[error("cordoned")]
    Cordoned,
    #[error("tainted")]
    Tainted,
    #[error("unhealthy")]
    Unhealthy,
    #[error("under an MPS daemon that cannot serve")]
    MpsFailure,
    #[error("used by a process that no claim accounts for")]
    UsedFromOutside,
    #[error("in use")]
    InUse,
    #[error("shared in another mode")]
    OtherMode,
    #[error("shared by claims that differ from it in managedMemory")]
    OtherMemory,
    #[error("under an MPS daemon for another namespace, user or set of GPUs")]
    OtherDaemon,
    #[error("with the most claims that a GPU takes")]
    Crowded,
    #[error("without a free place for such a MIG instance")]
    NoPlace,
    #[error("short of memory")]
    Memory,
    #[error("short of compute")]
    Compute,
    #[error("kept for a waiting pod of higher priority")]
    Held,
    #[error("on a node that is short of CPU")]
    NodeCpu,
    #[error("on a node that is short of main memory")]
    NodeMemory,
    #[error("on a node that takes no more pods")]
    NodePods,
    #[error("on a node that has no pod slot left for an MPS daemon")]
    NoDaemonSlot,
}

impl FilterReason {
    /// What would end this reason, as the words after "until". `None` if waiting would not end it.
    pub fn end(self) -> Option<&'static str> {
        match self {
            _ if self >= Self::NodeCpu => Some("another pod has left"),
            _ if self >= Self::InUse => Some("another claim lets go"),
            _ if self >= Self::Misannotated => Some("a GPU is back in service"),
            _ => None,
        }
    }
}

pub(crate) fn ensure(holds: bool, otherwise: FilterReason) -> Result<(), FilterReason> {
    if holds { Ok(()) } else { Err(otherwise) }
}

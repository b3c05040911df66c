//! Where a pod is in its life. Only [`cycle`](super::cycle) moves a pod from one phase to the next.
//!
//! A change to a pod, to one of its claims or to a class ends any phase. Each phase that waits for
//! something else says what ends it.

use std::time::Instant;

use aliquot_api::Allowance;

use super::search::Diagnosis;
use crate::model::Reason;
use crate::request::Requests;

#[derive(Default)]
pub enum Phase {
    /// There is nothing to do: the pod is gated or ending, one of its claims or volumes does not exist
    /// yet, or it has no claim on Aliquot's classes. A change to a volume ends this too.
    #[default]
    Inactive,
    /// Its namespace has used up its part of the allocator's time. Each tick gives it more.
    Throttled,
    /// Its budgets cannot be counted until its namespace has been seen and every ledger is fenced.
    AwaitingBudgets { is_told: bool },
    /// An earlier leader preempted for it on a node that has an outage. That ends, or is given up on.
    AwaitingNode,
    /// A claim or a budget is invalid, or an entitlement is missing. Someone has to change that.
    Invalid(Reason),
    /// No scheduler of its name has answered. One does, or the pod's next chance comes.
    NoScheduler,
    /// It does not fit, and may hold GPUs. The [`hints`](super::hints) say what may change that.
    Unschedulable(Box<Waiting>),
    /// Its victims are leaving. They go, or their deadline passes and the plan is made again.
    Preempting(Box<Waiting>),
    /// Its grants are booked, and on their way to the ledger and its claims. Each write has a timeout.
    Assumed,
    /// An allocation is being taken back from one of its claims.
    Deallocating,
    /// It has its GPUs. Its scheduler binds it, or the [`binding`](super::binding) times out.
    Binding(Binding),
    /// It has its GPUs and its node.
    Bound,
}

/// What is remembered of a pod that does not fit, in order to know when to try it again.
pub struct Waiting {
    pub requests: Requests,
    pub diagnosis: Diagnosis,
    /// What its budgets and quotas left when it was tried.
    pub remaining: Allowance,
    /// The snapshot's version when it was tried.
    pub tried_at: u64,
}

#[derive(derive_new::new)]
pub struct Binding {
    /// When the pod got its GPUs, or the last other thing that its scheduler waited for.
    pub since: Instant,
    #[new(default)]
    pub was_provisioning: bool,
}

impl Phase {
    pub fn awaits_budgets(&self) -> bool {
        matches!(self, Self::AwaitingBudgets { .. })
    }
    pub fn waiting(&self) -> Option<&Waiting> {
        match self {
            Self::Unschedulable(waiting) | Self::Preempting(waiting) => Some(waiting),
            _ => None,
        }
    }

    /// The reason in the pod's condition, if it has been told that it waits.
    pub fn reason(&self) -> Option<Reason> {
        match self {
            Self::AwaitingBudgets { is_told: true } => Some(Reason::CountingBudgets),
            Self::Invalid(reason) => Some(*reason),
            Self::NoScheduler => Some(Reason::NoScheduler),
            _ => Some(self.waiting()?.diagnosis.reason),
        }
    }
}

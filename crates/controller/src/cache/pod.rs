use std::cmp::Reverse;
use std::ops::Deref;
use std::time::Instant;

use crate::model::{Pod, Reason};

/// A pod that has claims, with what the cache has seen of its past.
#[derive(Clone)]
pub struct CachedPod {
    pod: Pod,
    /// Orders the pods that were created in the same second.
    arrival: u64,
    pub arrived: Instant,
    /// When its scheduler was last seen to change its mind.
    pub attempted: Instant,
    pub bound_by: BoundBy,
}

/// A pod's priority, its age and its arrival. The least is scheduled first.
pub type QueueOrder = (Reverse<i32>, i64, u64);

/// How a pod comes by its node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BoundBy {
    Scheduler,
    /// It was created with a `nodeName`, as its replacement would be.
    Creator,
    /// It was bound before this leader began.
    Unknown,
}

/// Only a pod that a scheduler places is given these reasons.
const OF_SCHEDULED_PODS: [Reason; 3] =
    [Reason::WrongNode, Reason::NodeRejected, Reason::NoScheduler];

impl CachedPod {
    /// `is_new` is false for a pod that comes from the first list.
    pub(super) fn new(pod: Pod, arrival: u64, is_new: bool, now: Instant) -> Self {
        let is_scheduled =
            pod.node.is_none() || OF_SCHEDULED_PODS.iter().any(|it| pod.was_told(*it));
        let bound_by = match (is_scheduled, is_new) {
            (true, _) => BoundBy::Scheduler,
            (false, true) => BoundBy::Creator,
            (false, false) => BoundBy::Unknown,
        };
        Self {
            pod,
            arrival,
            arrived: now,
            attempted: now,
            bound_by,
        }
    }

    /// Returns whether the pod has changed in more than what its scheduler, its kubelet and Aliquot
    /// report on it.
    pub(super) fn update(&mut self, new: Pod, now: Instant) -> bool {
        if self.pod.attempt != new.attempt {
            self.attempted = now;
        }
        self.pod.attempt = new.attempt;
        self.pod.has_started = new.has_started;
        self.pod.condition.clone_from(&new.condition);
        std::mem::replace(&mut self.pod, new) != self.pod
    }

    pub fn order(&self) -> QueueOrder {
        (Reverse(self.priority), self.created, self.arrival)
    }
}

impl Deref for CachedPod {
    type Target = Pod;

    fn deref(&self) -> &Pod {
        &self.pod
    }
}

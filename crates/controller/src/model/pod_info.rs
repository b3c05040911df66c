//! What is kept of every pod on a node, whether or not it has claims.

use std::sync::Arc;

use aliquot_allocator::Resources;
use aliquot_api::MPS_DAEMON_LABEL;

use super::container::HostPort;
use super::labels::Labels;
use super::resources::OtherResources;
use super::rules::PodTerm;

/// Kubernetes' default for `terminationGracePeriodSeconds`.
pub(super) const DEFAULT_GRACE: i64 = 30;

/// The seconds that a node gets, after a pod's grace period, to kill the pod and release its GPUs.
const MARGIN: i64 = 30;

/// Preemption waits no longer than this for a pod to end, if evicting another is quicker. Otherwise
/// any tenant could keep urgent pods waiting for as long as it liked.
const LONG_GRACE: i64 = 300;

/// What other pods' placement depends on. Replicas share one of these, and so are matched only once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PodInfo {
    pub namespace: String,
    pub labels: Labels,
    pub cpu_millis: u64,
    pub memory_bytes: u64,
    pub other_resources: OtherResources,
    pub host_ports: Box<[HostPort]>,
    pub anti_affinity: Vec<PodTerm>,
    /// When it was deleted, in seconds since the epoch.
    pub terminating_since: Option<i64>,
    /// How long it has to end, once it is deleted.
    pub grace_seconds: i64,
    /// kube-scheduler has preempted it.
    pub is_victim: bool,
    pub has_claims: bool,
    pub priority: i32,
    /// It is critical, static or a DaemonSet's, so it is never preempted or moved.
    pub is_immovable: bool,
    /// It is static or a DaemonSet's, so a drain leaves it alone.
    pub outlasts_drain: bool,
    /// `None` unless it is labelled as the kubelet plugin's.
    pub plugin_is_ready: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodOnNode {
    pub uid: Box<str>,
    /// In seconds since the epoch.
    pub created: i64,
    pub info: Arc<PodInfo>,
}

/// How far along a terminating pod is. This follows from the pod alone, so all leaders agree on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Termination {
    OnTime,
    /// The pod is within its grace period, but that is a long one.
    Slow,
    /// The pod should have gone by now, so no plan counts on its room.
    Overdue,
}

impl PodInfo {
    pub fn is_preemptible_by(&self, priority: i32) -> bool {
        !self.is_immovable && self.priority < priority
    }

    pub fn resources(&self) -> Resources {
        Resources {
            cpu_millis: self.cpu_millis,
            memory_bytes: self.memory_bytes,
            // An MPS daemon is counted from the grants that need it, which exist before its pod.
            pods: (!self.labels.contains_key(MPS_DAEMON_LABEL)).into(),
        }
    }

    pub fn is_terminating(&self) -> bool {
        self.terminating_since.is_some()
    }

    pub fn has_long_grace(&self) -> bool {
        self.grace_seconds > LONG_GRACE
    }

    /// When a terminating pod turns slow, and when it turns overdue.
    pub fn deadlines(&self) -> Option<[i64; 2]> {
        let start = self.terminating_since? + MARGIN;
        let graces = [self.grace_seconds.min(LONG_GRACE), self.grace_seconds];
        Some(graces.map(|grace| start.saturating_add(grace)))
    }

    pub fn termination(&self, now: i64) -> Option<Termination> {
        Some(match self.deadlines()? {
            [slow, _] if now < slow => Termination::OnTime,
            [_, overdue] if now < overdue => Termination::Slow,
            _ => Termination::Overdue,
        })
    }
}

/// When a node should have released the GPUs of a pod that is gone from the API server. A pod that
/// was deleted by force may run on for its grace period. `pod` is `None` if this leader never saw it.
pub fn release_deadline(pod: Option<&PodInfo>, now: i64) -> i64 {
    let since = pod.and_then(|pod| pod.terminating_since).unwrap_or(now);
    let grace = pod.map_or(DEFAULT_GRACE, |pod| pod.grace_seconds.min(LONG_GRACE));
    (since + grace).max(now) + MARGIN
}

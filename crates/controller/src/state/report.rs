//! Tells a pod's owner why it has no GPUs. A sound pod that never had to wait costs no write.

use kube::runtime::events::EventType;

use super::State;
use super::displace::WRONG_NODE;
use super::outages::PLUGIN_UNAVAILABLE;
use crate::objects::{Key, PodClaim, PodRef, Verdict};
use crate::writes::{Failure, News, Subject, Write};

/// Why a pod may have to wait.
pub const REASONS: &[&str] = &[
    "InvalidClaim",
    "NoRoom",
    "Preempting",
    "NodeRejected",
    PLUGIN_UNAVAILABLE,
    "NoScheduler",
    WRONG_NODE,
    "OverBudget",
    "OverQuota",
    "InvalidBudget",
    "CountingBudgets",
    "NotEntitled",
    "OverClassMaximum",
];

/// One pod's condition. One write is under way at a time, so they cannot land out of order.
#[derive(Debug)]
pub struct Reports {
    written: Option<Verdict>,
    wanted: Option<Verdict>,
    writing: bool,
}

impl Reports {
    pub fn new(written: Option<Verdict>) -> Self {
        Self {
            wanted: written.clone(),
            written,
            writing: false,
        }
    }
}

impl State {
    pub(super) fn report_waiting(&mut self, pod: &Key, reason: &'static str, message: String) {
        self.told_to_wait.insert(pod.clone(), reason);
        self.census = None;
        self.report(
            pod,
            Verdict {
                allocated: false,
                reason: reason.into(),
                message,
            },
        );
    }

    pub(super) fn report_allocated(&mut self, pod: &Key) {
        if self
            .pods
            .get(pod)
            .is_some_and(|entry| entry.reports.wanted.is_some())
        {
            let message = "the pod's claims have their GPUs".into();
            self.report(
                pod,
                Verdict {
                    allocated: true,
                    reason: "Allocated".into(),
                    message,
                },
            );
        }
    }

    /// Kubernetes runs a pod whose containers name none of its claims, and says nothing.
    pub(super) fn report_unused(&mut self, key: &Key) {
        let pod = &self.pods[key].pod;
        if let Some(PodClaim { alias, .. }) = pod.claims.first()
            && pod.containers.is_empty()
        {
            self.writes.push(Write::Tell(Box::new(News {
                about: Subject::Pod(pod.reference(key)),
                type_: EventType::Warning,
                reason: "ClaimUnused".into(),
                message: format!(
                    "the pod holds GPUs, but no container sees them; \
                     give one resources.claims: [{{name: {alias}}}]"
                ),
            })));
        }
    }

    pub(super) fn reported(&mut self, pod: &PodRef, result: Result<Verdict, Failure>) {
        let Some(entry) = self.pod_mut(pod) else {
            return;
        };
        entry.reports.writing = false;
        if let Ok(verdict) = result {
            entry.reports.written = Some(verdict);
        }
        if let Some(wanted) = entry.reports.wanted.clone() {
            self.report(&pod.key, wanted);
        }
    }

    fn report(&mut self, key: &Key, verdict: Verdict) {
        let Some(entry) = self.pods.get_mut(key) else {
            return;
        };
        let reports = &mut entry.reports;
        reports.wanted = Some(verdict.clone());
        if reports.writing || reports.written == reports.wanted {
            return;
        }
        reports.writing = true;
        let new_reason = reports
            .written
            .as_ref()
            .is_none_or(|old| old.reason != verdict.reason);
        self.writes.push(Write::Report {
            pod: entry.pod.reference(key),
            verdict,
            new_reason,
        });
    }
}

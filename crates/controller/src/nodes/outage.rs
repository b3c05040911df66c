//! A time during which a node can prepare no claim, because its kubelet or its plugin is away.
//!
//! Such a node gets no new claims from the first moment. Whatever costs a write or a pod waits for
//! a later [`Stage`], since most outages are restarts that end within seconds.

use std::time::{Duration, Instant};

use aliquot_api::{ClosedFor, Closure};

/// The kubelet takes up to 12 s to find that a plugin hangs, so people hear of it within 30 s.
const ANNOUNCE_AFTER: Duration = Duration::from_secs(15);

/// This is long enough to replace a plugin's pod, with the pull of its image.
const GIVE_UP_AFTER: Duration = Duration::from_secs(30);

#[derive(derive_new::new)]
pub struct Outage {
    pub cause: Cause,
    #[new(value = "Stage::New")]
    pub stage: Stage,
    since: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Cause {
    #[error("its kubelet is not ready")]
    Kubelet,
    #[error("its kubelet plugin has no pod")]
    NoPod,
    #[error("its kubelet plugin is not ready")]
    Unready,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The node takes no new claims, and nothing else has changed.
    New,
    /// The ledger says so, and pods that are not bound yet are placed again.
    Announced,
    /// Pods that would fit the node may preempt elsewhere, and those that are stuck on it are moved.
    GivenUp,
}

impl Outage {
    /// Returns whether the outage has reached its next stage.
    pub(super) fn advance(&mut self, now: Instant) -> bool {
        self.stage = match self.stage {
            Stage::New if self.since + ANNOUNCE_AFTER <= now => Stage::Announced,
            Stage::Announced if self.since + GIVE_UP_AFTER <= now => Stage::GivenUp,
            _ => return false,
        };
        true
    }

    pub(super) fn closure(&self) -> Closure {
        let fix = match self.cause {
            Cause::Kubelet => "see kubectl describe node, and the kubelet's log",
            Cause::NoPod => "see the events of the DaemonSet aliquot-kubelet-plugin",
            Cause::Unready => "see the events and the log of the plugin's pod",
        };
        Closure {
            reason: ClosedFor::PluginUnavailable,
            cause: self.cause.to_string(),
            fix: fix.into(),
        }
    }

    /// Until when a pod that fits the node waits for it, and evicts nobody elsewhere.
    pub fn awaited_until(&self) -> Option<Instant> {
        (self.stage != Stage::GivenUp).then(|| self.since + GIVE_UP_AFTER)
    }
}

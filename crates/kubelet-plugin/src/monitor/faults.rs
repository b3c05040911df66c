//! Which of the driver's events count against a GPU, and for how long.

use std::collections::BTreeMap;
use std::time::Duration;

use aliquot_api::GpuUuid;
use aliquot_gpu::GpuEvent;
use tokio::time::Instant;

use crate::args::HealthRules;

/// The longest that events keep a GPU unhealthy. After this long in health, its backoff is reset.
const MAX_BACKOFF: Duration = Duration::from_secs(3600);

impl HealthRules {
    fn is_fatal(&self, xid: u64) -> bool {
        // For these, NVIDIA's catalogue says to restart the application, or to do nothing.
        let is_applications = matches!(xid, 8 | 11 | 13 | 25 | 31 | 32 | 39..=41 | 60 | 68..=72 | 75..=77 | 80 | 82..=86 | 88 | 89 | 94 | 96..=105 | 126..=135 | 139);
        let is_harmless = [37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 121, 137, 141]
            .contains(&xid)
            || matches!(xid, 152 | 153 | 157 | 160..=165 | 174 | 176);
        // XID 45 is the clean-up after another. XID 154 announces advice, which the next scan reads.
        let is_sequel = matches!(xid, 45 | 154);
        self.fatal_xids.contains(&xid)
            || !(is_applications || is_harmless || is_sequel || self.ignored_xids.contains(&xid))
    }
}

#[derive(Default)]
pub struct Faults(BTreeMap<GpuUuid, Fault>);

struct Fault {
    reason: String,
    backoff: Duration,
    until: Instant,
}

impl Faults {
    pub fn record(&mut self, rules: &HealthRules, gpu: GpuUuid, event: GpuEvent, now: Instant) {
        let reason = match event {
            GpuEvent::Xid(xid) if rules.is_fatal(xid) => format!("the driver reported XID {xid}"),
            GpuEvent::Xid(_) => return,
            GpuEvent::DoubleBitEcc => "its memory had an uncorrectable ECC error".into(),
        };
        // One failure sets off many events, and the first names its cause.
        let (reason, backoff) = match self.0.remove(&gpu) {
            Some(fault) if now < fault.until => (fault.reason, fault.backoff),
            Some(fault) if now < fault.until + MAX_BACKOFF => (
                reason,
                (fault.backoff * 2).min(MAX_BACKOFF).max(fault.backoff),
            ),
            _ => (reason, Duration::from_secs(rules.recovery_seconds.into())),
        };
        let fault = Fault {
            reason,
            backoff,
            until: now + backoff,
        };
        self.0.insert(gpu, fault);
    }

    /// The GPUs that events have made unhealthy, each with the reason, and when the next recovers.
    pub fn current(&self, now: Instant) -> (BTreeMap<GpuUuid, String>, Option<Instant>) {
        let current = self.0.iter().filter(|(_, fault)| now < fault.until);
        let next = current.clone().map(|(_, fault)| fault.until).min();
        let reasons = current.map(|(gpu, fault)| (gpu.clone(), fault.reason.clone()));
        (reasons.collect(), next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(ignored: &[u64], fatal: &[u64]) -> HealthRules {
        HealthRules {
            ignored_xids: ignored.into(),
            fatal_xids: fatal.into(),
            recovery_seconds: 30,
        }
    }

    #[test]
    fn an_applications_fault_is_not_the_gpus_unless_the_admin_says_so() {
        let xids = [31, 94, 79, 109, 999];
        let fatal = |rules: HealthRules| xids.map(|xid| rules.is_fatal(xid));
        assert_eq!(fatal(rules(&[], &[])), [false, false, true, true, true]);
        assert_eq!(
            fatal(rules(&[109], &[94])),
            [false, true, true, false, true]
        );
    }

    #[test]
    fn notices_among_the_newest_xids_are_harmless_and_their_neighbours_are_not() {
        let harmless = (162..=177).filter(|xid| !rules(&[], &[]).is_fatal(*xid));
        assert_eq!(Vec::from_iter(harmless), [162, 163, 164, 165, 174, 176]);
    }

    #[test]
    fn a_relapse_doubles_the_backoff_but_a_burst_does_not() {
        let (start, mut faults) = (Instant::now(), Faults::default());
        let mut fail = |at, xid| {
            let now = start + Duration::from_secs(at);
            faults.record(
                &rules(&[], &[]),
                GpuUuid::new("GPU-0"),
                GpuEvent::Xid(xid),
                now,
            );
            let (reasons, until) = faults.current(now);
            (
                reasons.into_values().collect::<String>(),
                (until.unwrap() - start).as_secs(),
            )
        };
        let said = |xid| format!("the driver reported XID {xid}");
        assert_eq!(fail(0, 79), (said(79), 30));
        assert_eq!(fail(1, 48), (said(79), 31));
        assert_eq!(fail(100, 48), (said(48), 160));
        assert_eq!(fail(9000, 48), (said(48), 9030));
    }
}

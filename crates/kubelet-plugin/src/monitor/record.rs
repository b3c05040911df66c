//! What is remembered of one share from sample to sample, and the rule for when it is at work.
//!
//! A share is idle only for as long as something shows that it did no work. Where nothing can tell,
//! it counts as at work.

use std::time::{Duration, SystemTime};

use aliquot_api::Sharing;
use aliquot_gpu::Work;
use aliquot_shim::ShareUse;
use serde::{Deserialize, Serialize};

use super::share::Share;

/// Idle time is kept across a gap in what is seen of up to this long, which covers an upgrade.
const LONGEST_GAP: Duration = Duration::from_secs(600);

/// What one round of samples shows of a share.
#[derive(Clone, Debug, Default)]
pub struct Sighting {
    /// The bytes that its processes hold, if it is known which those are.
    pub memory: Option<u64>,
    pub pids: Vec<u32>,
    /// One of its pods has yet to start a container.
    pub is_starting: bool,
    /// What has run on its GPU or its MIG instance, if the driver says.
    pub work: Option<Work>,
    pub shim: Option<ShareUse>,
}

/// Later releases read this, so a new field needs a default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub peak: Option<u64>,
    /// When it was last seen at work.
    pub worked: SystemTime,
    /// When it was last known whether it works. The fields below are from then.
    pub seen: SystemTime,
    idle: Duration,
    memory: Option<u64>,
    last_launch: Option<SystemTime>,
    /// Its GPU has not been quiet since its last launch.
    may_have_kernels: bool,
    /// The last round showed whether it works.
    #[serde(skip)]
    is_current: bool,
}

impl Record {
    pub fn new(now: SystemTime) -> Self {
        Self {
            peak: None,
            worked: now,
            seen: now,
            idle: Duration::ZERO,
            memory: None,
            last_launch: None,
            may_have_kernels: false,
            is_current: false,
        }
    }

    /// `None` while nothing can tell.
    pub fn idle(&self) -> Option<Duration> {
        self.is_current.then_some(self.idle)
    }

    pub fn update(&mut self, share: &Share<'_>, sighting: &Sighting, now: SystemTime) {
        let Sighting { memory, shim, .. } = *sighting;
        self.peak = self.peak.max(memory).max(shim.map(|it| it.peak));
        self.is_current = false;
        let Some(work) = sighting.work.as_ref().filter(|_| memory.is_some()) else {
            return;
        };
        // The times are only compared, because the shim's come late, and a tenant may write any.
        let last_launch = shim.and_then(|it| it.last_launch);
        let has_launched = last_launch != self.last_launch;
        self.may_have_kernels = has_launched || (self.may_have_kernels && work.is_busy);
        let gap = now.duration_since(self.seen).unwrap_or_default();
        if has_launched
            || sighting.is_starting
            || memory != self.memory
            || self.may_have_done(work, share, sighting)
            || gap > LONGEST_GAP
        {
            (self.idle, self.worked) = (Duration::ZERO, now);
        } else {
            self.idle += gap.min(work.seen_for);
        }
        (self.seen, self.memory, self.last_launch) = (now, memory, last_launch);
        self.is_current = !work.seen_for.is_zero();
    }

    /// Whether some of `work` may be the share's, although its shim has noted no launch.
    fn may_have_done(&self, work: &Work, share: &Share<'_>, sighting: &Sighting) -> bool {
        let is_alone = share.request.whole || share.booking.mig.is_some();
        let Some(shim) = sighting.shim.filter(|it| !is_alone && !it.is_old) else {
            return work.is_busy;
        };
        // The driver counts an MPS client's kernels as its server's, and one of them may be long.
        let is_client = matches!(share.request.sharing, Sharing::Mps(_));
        sighting.pids.iter().any(|pid| work.pids.contains(pid))
            || (is_client && self.may_have_kernels && shim.is_unsynchronized)
    }
}

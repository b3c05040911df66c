//! Every share's [`Record`], and from those the grants that are idle.
//!
//! The records are kept in a file in the run directory, so they outlast the plugin but not a reboot,
//! which no container outlasts either. So the file is never synced.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::{Duration, SystemTime};

use aliquot_api::{GpuUuid, GrantId};
use tracing::warn;

use super::record::{Record, Sighting};
use super::share::{Share, ShareId};
use crate::checkpoint::{Checkpoint, Claim};
use crate::error::{Error, already_gone};

const FILE: &str = "usage.json";
const DRAFT: &str = ".usage.json";

/// Each grant that has been idle for its timeout, with when it last worked, in seconds since the epoch.
pub type IdleGrants = BTreeMap<GrantId, i64>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct History(BTreeMap<ShareId, Record>);

impl History {
    /// A file that cannot be read counts as empty, which only makes every share start out at work.
    /// This blocks.
    pub fn load(dir: &Path) -> Self {
        let read =
            || -> io::Result<Vec<_>> { Ok(serde_json::from_slice(&fs::read(dir.join(FILE))?)?) };
        let records = read().unwrap_or_else(|error| {
            if error.kind() != ErrorKind::NotFound {
                warn!(%error, "cannot read the shares' idle times and peaks, so they start anew");
            }
            Vec::new()
        });
        Self(records.into_iter().collect())
    }

    /// A node that has no shares is left with no file. This blocks.
    pub fn save(&self, dir: &Path) -> Result<(), Error> {
        let [path, draft] = [FILE, DRAFT].map(|name| dir.join(name));
        let remove = |path| fs::remove_file(path).or_else(already_gone);
        let save = || {
            if self.0.is_empty() {
                return remove(&path).and_then(|()| remove(&draft));
            }
            fs::write(&draft, serde_json::to_vec(&Vec::from_iter(&self.0))?)?;
            fs::rename(&draft, &path)
        };
        save().map_err(Error::io("write", &path))
    }

    pub fn get(&self, share: &Share<'_>) -> Option<&Record> {
        self.0.get(&share.id())
    }

    /// For how long one of the GPU's shares has gone unseen, at the most.
    pub fn unseen_for(&self, gpu: &GpuUuid, now: SystemTime) -> Duration {
        let records = self.0.iter().filter(|((.., on), _)| on == gpu);
        let gaps = records.filter_map(|(_, record)| now.duration_since(record.seen).ok());
        gaps.max().unwrap_or_default()
    }

    /// Takes in a round of samples, and forgets the shares that are no longer prepared.
    pub fn update(
        &mut self,
        checkpoint: &Checkpoint,
        sight: impl Fn(&Share<'_>) -> Sighting,
        now: SystemTime,
    ) {
        let records = Share::all(checkpoint).map(|share| {
            let id = share.id();
            let mut record = self.0.remove(&id).unwrap_or_else(|| Record::new(now));
            record.update(&share, &sight(&share), now);
            (id, record)
        });
        self.0 = records.collect();
    }

    /// A grant is idle once each GPU of each of its requests has been idle for that request's timeout.
    pub fn idle_grants(&self, checkpoint: &Checkpoint) -> IdleGrants {
        let worked = |share: Share<'_>| {
            let (record, timeout) = (self.get(&share)?, share.request.idle_timeout_seconds?);
            (record.idle()?.as_secs() >= timeout.into()).then_some(record.worked)
        };
        let entry = |claim: &Claim| {
            let worked: Option<Vec<_>> = Share::of(claim).map(worked).collect();
            let last = worked?.into_iter().max()?;
            let last = last.duration_since(SystemTime::UNIX_EPOCH).ok()?;
            Some((claim.grant_id.clone(), last.as_secs().cast_signed()))
        };
        // Nothing measures what a request with admin access does.
        let is_measured = |claim: &&Claim| !claim.grant.requests.iter().any(|it| it.admin);
        checkpoint
            .prepared()
            .filter(is_measured)
            .filter_map(entry)
            .collect()
    }
}

//! Making and undoing one setup, under the locks of its GPUs.

use std::collections::BTreeMap;

use aliquot_api::{GpuUuid, GrantedRequest};
use aliquot_gpu::ComputeMode;
use tokio::time::Instant;
use tracing::info;

use super::refusals::Direction;
use super::{Machine, Node};
use crate::checkpoint::{Checkpoint, Found, Setup};
use crate::error::Error;
use crate::need::Need;

impl<M: Machine> Node<M> {
    /// Puts the request's GPUs in the state that it needs. Returns the ID of its daemon, if it has
    /// one, once that is ready. No GPU is locked during that wait.
    pub(super) async fn set_up(
        &self,
        request: &GrantedRequest,
        deadline: Instant,
    ) -> Result<Option<String>, Error> {
        let mut daemon = None;
        for need in Need::of(request) {
            let id = self.enter(&need).await?;
            daemon = id.filter(|_| need.daemon().is_some()).zip(Some(need));
        }
        if let Some((id, need)) = &daemon {
            self.await_daemon(id, need, deadline).await?;
        }
        Ok(daemon.map(|(id, _)| id))
    }

    /// Undoes the setup for `need` now, unless a claim uses it.
    pub(super) async fn abandon(&self, need: &Need) -> Result<(), Error> {
        if let Some(id) = self.store.read(|checkpoint| matching(checkpoint, need)) {
            self.undo(&id).await?;
        }
        Ok(())
    }

    /// Undoes a setup, unless a claim uses it. Returns whether it is gone.
    pub(super) async fn undo(&self, id: &str) -> Result<bool, Error> {
        let Some(setup) = self
            .store
            .read(|checkpoint| checkpoint.setups.get(id).cloned())
        else {
            return Ok(true);
        };
        let _gpus = self.gpus.lock(setup.need.gpus()).await;
        let key = id.to_owned();
        let begin = self.store.update(move |checkpoint| {
            let unused = !checkpoint.is_used(&setup.need);
            Ok(checkpoint.setups.get_mut(&key).map(|setup| {
                setup.undoing |= unused;
                setup.clone()
            }))
        });
        match begin.await? {
            None => return Ok(true),
            Some(setup) if setup.undoing => {
                let undone = self.machine.undo(id, &setup).await;
                self.note_change(&setup.need, Direction::Undo, undone)?;
            }
            Some(_) => return Ok(false),
        }
        let key = id.to_owned();
        self.store
            .update(move |checkpoint| Ok(checkpoint.setups.remove(&key)))
            .await?;
        info!(setup = id, "put the GPUs back as they were");
        Ok(true)
    }

    /// Makes the setup for `need`, clearing unused ones out of its way. Returns its ID, or `None`
    /// if the GPU is in that state already.
    pub(super) async fn enter(&self, need: &Need) -> Result<Option<String>, Error> {
        loop {
            let lock = self.gpus.lock(need.gpus()).await;
            self.keep_mig_mode(need).await?;
            self.freshen(need).await?;
            let Some(obstacle) = self.store.read(|checkpoint| obstacle(checkpoint, need)) else {
                let made = self.make(need).await;
                return self.note_change(need, Direction::Make, made);
            };
            // It may span other GPUs, whose locks cannot be added to these.
            drop(lock);
            if !self.undo(&obstacle).await? {
                return Err(Error::Occupied);
            }
        }
    }

    /// A GPU that would not leave MIG mode need not, if that mode is wanted again.
    async fn keep_mig_mode(&self, need: &Need) -> Result<(), Error> {
        let Need::MigMode { .. } = need else {
            return Ok(());
        };
        let need = need.clone();
        let keep = self.store.update(move |checkpoint| {
            let equal = checkpoint
                .setups
                .values_mut()
                .filter(|setup| setup.need == need);
            equal.for_each(|setup| setup.undoing = false);
            Ok(())
        });
        keep.await
    }

    /// Rids the daemon for `need` of what earlier claims left, or else has it replaced. The caller
    /// holds the locks of its GPUs.
    pub(super) async fn freshen(&self, need: &Need) -> Result<(), Error> {
        let soiled = |c: &Checkpoint| matching(c, need).filter(|id| c.setups[id].soiled);
        let Some(id) = self.store.read(soiled) else {
            return Ok(());
        };
        let is_fresh = self.machine.reset(&id).await;
        let record = self.store.update(move |checkpoint| {
            checkpoint.setups.entry(id).and_modify(|setup| {
                setup.soiled = !is_fresh;
                setup.undoing |= !is_fresh;
            });
            Ok(())
        });
        record.await
    }

    async fn make(&self, need: &Need) -> Result<Option<String>, Error> {
        let id = match self.store.read(|checkpoint| matching(checkpoint, need)) {
            Some(id) => id,
            None => {
                let found = self.machine.observe(need).await?;
                if changes_nothing(need, &found) {
                    return Ok(None);
                }
                self.record_setup(need.clone(), found).await?
            }
        };
        let shm_size = self.store.read(|checkpoint| checkpoint.shm_size(need));
        let applied = self.machine.apply(&id, need, shm_size).await;
        applied.inspect_err(|error| self.note_failure(need, error))?;
        Ok(Some(id))
    }

    async fn record_setup(
        &self,
        need: Need,
        found: BTreeMap<GpuUuid, Found>,
    ) -> Result<String, Error> {
        // Never reused, so that a Deployment that is going away is not taken for a new one.
        let id = uuid::Uuid::new_v4().simple().to_string()[..12].to_owned();
        let record = self.store.update(move |checkpoint| {
            // A daemon that starts early has no claim yet, and so has not been checked against the
            // claims that needed no setup.
            if (checkpoint.requests().flat_map(Need::of))
                .any(|other| other != need && other.overlaps(&need))
            {
                return Err(Error::Occupied);
            }
            info!(setup = id, ?need, "setting GPUs up");
            checkpoint.setups.insert(
                id.clone(),
                Setup {
                    need,
                    found,
                    undoing: false,
                    soiled: false,
                },
            );
            Ok(id)
        });
        record.await
    }
}

pub(super) fn matching(checkpoint: &Checkpoint, need: &Need) -> Option<String> {
    let mut setups = checkpoint.setups.iter();
    setups
        .find(|(_, setup)| setup.need == *need && !setup.undoing)
        .map(|(id, _)| id.clone())
}

/// A setup that is in the way. Instances come before the mode that they rest on.
fn obstacle(checkpoint: &Checkpoint, need: &Need) -> Option<String> {
    let in_the_way = (checkpoint.setups.iter())
        .filter(|(_, setup)| setup.need.overlaps(need) && (setup.need != *need || setup.undoing));
    let first = in_the_way.min_by_key(|(_, setup)| matches!(setup.need, Need::MigMode { .. }));
    first.map(|(id, _)| id.clone())
}

fn changes_nothing(need: &Need, found: &BTreeMap<GpuUuid, Found>) -> bool {
    let is_as_needed = |found: &Found| {
        let compute_mode = found
            .compute_mode
            .filter(|mode| *mode != ComputeMode::Default);
        Found {
            compute_mode,
            ..*found
        } == Found::default()
    };
    need.daemon().is_none() && found.values().all(is_as_needed)
}

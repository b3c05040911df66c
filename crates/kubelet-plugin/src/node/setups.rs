//! Making and undoing one setup, under the locks of its GPUs.

use std::collections::BTreeMap;

use aliquot_api::{GpuUuid, GrantedRequest};
use aliquot_gpu::ComputeMode;
use tokio::time::Instant;
use tracing::info;

use super::refusals::Direction;
use super::{Machine, Node};
use crate::checkpoint::{Checkpoint, OriginalSettings, Setup, SetupSpec};
use crate::error::Error;

impl<M: Machine> Node<M> {
    /// Puts the request's GPUs in the state that it needs. Returns the ID of its daemon, if it has
    /// one, once that is ready. No GPU is locked during that wait.
    pub(super) async fn set_up(
        &self,
        request: &GrantedRequest,
        deadline: Instant,
    ) -> Result<Option<String>, Error> {
        let mut daemon = None;
        for spec in SetupSpec::of(request) {
            let id = self.enter(&spec).await?;
            daemon = id.filter(|_| spec.daemon().is_some()).zip(Some(spec));
        }
        if let Some((id, spec)) = &daemon {
            self.await_daemon(id, spec, deadline).await?;
        }
        Ok(daemon.map(|(id, _)| id))
    }

    /// Undoes the setup for `spec` now, unless a claim uses it.
    pub(super) async fn abandon(&self, spec: &SetupSpec) -> Result<(), Error> {
        if let Some(id) = self.store.read(|checkpoint| matching(checkpoint, spec)) {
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
        let _gpus = self.gpus.lock(setup.spec.gpus()).await;
        let key = id.to_owned();
        let begin = self.store.update(move |checkpoint| {
            let unused = !checkpoint.is_used(&setup.spec);
            Ok(checkpoint.setups.get_mut(&key).map(|setup| {
                setup.undoing |= unused;
                setup.clone()
            }))
        });
        match begin.await? {
            None => return Ok(true),
            Some(setup) if setup.undoing => {
                let undone = self.machine.undo(id, &setup).await;
                self.note_change(&setup.spec, Direction::Undo, undone)?;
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

    /// Makes the setup for `spec`, clearing unused ones out of its way. Returns its ID, or `None`
    /// if the GPU is in that state already.
    pub(super) async fn enter(&self, spec: &SetupSpec) -> Result<Option<String>, Error> {
        loop {
            let lock = self.gpus.lock(spec.gpus()).await;
            self.keep_mig_mode(spec).await?;
            self.freshen(spec).await?;
            let Some(obstacle) = self.store.read(|checkpoint| obstacle(checkpoint, spec)) else {
                let created = self.make(spec).await;
                return self.note_change(spec, Direction::Make, created);
            };
            // It may span other GPUs, whose locks cannot be added to these.
            drop(lock);
            if !self.undo(&obstacle).await? {
                return Err(Error::Occupied);
            }
        }
    }

    /// A GPU that would not leave MIG mode need not, if that mode is wanted again.
    async fn keep_mig_mode(&self, spec: &SetupSpec) -> Result<(), Error> {
        let SetupSpec::MigMode { .. } = spec else {
            return Ok(());
        };
        let spec = spec.clone();
        let keep = self.store.update(move |checkpoint| {
            let equal = checkpoint
                .setups
                .values_mut()
                .filter(|setup| setup.spec == spec);
            equal.for_each(|setup| setup.undoing = false);
            Ok(())
        });
        keep.await
    }

    /// Rids the daemon for `spec` of what earlier claims left, or else has it replaced. The caller
    /// holds the locks of its GPUs.
    pub(super) async fn freshen(&self, spec: &SetupSpec) -> Result<(), Error> {
        let needs_reset = |c: &Checkpoint| matching(c, spec).filter(|id| c.setups[id].needs_reset);
        let Some(id) = self.store.read(needs_reset) else {
            return Ok(());
        };
        let is_fresh = self.machine.reset(&id).await;
        let record = self.store.update(move |checkpoint| {
            checkpoint.setups.entry(id).and_modify(|setup| {
                setup.needs_reset = !is_fresh;
                setup.undoing |= !is_fresh;
            });
            Ok(())
        });
        record.await
    }

    async fn make(&self, spec: &SetupSpec) -> Result<Option<String>, Error> {
        let id = match self.store.read(|checkpoint| matching(checkpoint, spec)) {
            Some(id) => id,
            None => {
                let original = self.machine.observe(spec).await?;
                if changes_nothing(spec, &original) {
                    return Ok(None);
                }
                self.record_setup(spec.clone(), original).await?
            }
        };
        let shm_size = self.store.read(|checkpoint| checkpoint.shm_size(spec));
        let applied = self.machine.apply(&id, spec, shm_size).await;
        applied.inspect_err(|error| self.note_failure(spec, error))?;
        Ok(Some(id))
    }

    async fn record_setup(
        &self,
        spec: SetupSpec,
        original: BTreeMap<GpuUuid, OriginalSettings>,
    ) -> Result<String, Error> {
        // Never reused, so that a Deployment that is going away is not taken for a new one.
        let id = uuid::Uuid::new_v4().simple().to_string()[..12].to_owned();
        let record = self.store.update(move |checkpoint| {
            // A daemon that starts early has no claim yet, and so has not been checked against the
            // claims that needed no setup.
            if (checkpoint.requests().flat_map(SetupSpec::of))
                .any(|other| other != spec && other.overlaps(&spec))
            {
                return Err(Error::Occupied);
            }
            info!(setup = id, ?spec, "setting GPUs up");
            checkpoint.setups.insert(
                id.clone(),
                Setup {
                    spec,
                    original,
                    undoing: false,
                    needs_reset: false,
                },
            );
            Ok(id)
        });
        record.await
    }
}

pub(super) fn matching(checkpoint: &Checkpoint, spec: &SetupSpec) -> Option<String> {
    let mut setups = checkpoint.setups.iter();
    setups
        .find(|(_, setup)| setup.spec == *spec && !setup.undoing)
        .map(|(id, _)| id.clone())
}

/// A setup that is in the way. Instances come before the mode that they rest on.
fn obstacle(checkpoint: &Checkpoint, spec: &SetupSpec) -> Option<String> {
    let in_the_way = (checkpoint.setups.iter())
        .filter(|(_, setup)| setup.spec.overlaps(spec) && (setup.spec != *spec || setup.undoing));
    let first = in_the_way.min_by_key(|(_, setup)| matches!(setup.spec, SetupSpec::MigMode { .. }));
    first.map(|(id, _)| id.clone())
}

fn changes_nothing(spec: &SetupSpec, original: &BTreeMap<GpuUuid, OriginalSettings>) -> bool {
    let is_as_needed = |original: &OriginalSettings| {
        let compute_mode = original
            .compute_mode
            .filter(|mode| *mode != ComputeMode::Default);
        OriginalSettings {
            compute_mode,
            ..*original
        } == OriginalSettings::default()
    };
    spec.daemon().is_none() && original.values().all(is_as_needed)
}

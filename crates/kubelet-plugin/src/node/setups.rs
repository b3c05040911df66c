//! Makes and undoes setups, each under the locks of its GPUs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aliquot_api::{GpuUuid, GrantedRequest};
use aliquot_gpu::ComputeMode;
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::info;

use super::locks::Locks;
use super::machine::Machine;
use super::outages::Outages;
use super::refusals::{Direction, Refusals};
use crate::checkpoint::{Checkpoint, CheckpointStore, OriginalSettings, Setup, SetupSpec};
use crate::error::Error;

/// The kubelet gives up on a call after 45 s. This leaves time to roll back and say why.
pub const SETUP_TIMEOUT: Duration = Duration::from_secs(38);

/// The pause of a background loop between tries to make or undo a setup.
pub const RETRY_DELAY: Duration = Duration::from_secs(2);

pub struct Setups<M> {
    machine: Arc<M>,
    store: CheckpointStore,
    gpus: Locks<GpuUuid>,
    outages: Outages,
    refusals: Refusals<M>,
}

impl<M: Machine> Setups<M> {
    pub fn new(machine: &Arc<M>, store: &CheckpointStore, changes: &watch::Sender<()>) -> Self {
        Self {
            machine: machine.clone(),
            store: store.clone(),
            gpus: Locks::new(),
            outages: Outages::new(changes.clone()),
            refusals: Refusals::new(machine.clone()),
        }
    }

    pub fn outages(&self) -> &Outages {
        &self.outages
    }

    pub fn refusals(&self) -> &Refusals<M> {
        &self.refusals
    }

    /// Puts the request's GPUs in the state that it needs. Returns the ID of its daemon, if it has
    /// one, once that is ready. No GPU is locked during that wait.
    pub async fn set_up(
        &self,
        request: &GrantedRequest,
        deadline: Instant,
    ) -> Result<Option<String>, Error> {
        let mut daemon = None;
        for spec in SetupSpec::of(request) {
            let id = self.ensure(&spec).await?;
            daemon = id.filter(|_| spec.daemon().is_some()).zip(Some(spec));
        }
        if let Some((id, spec)) = &daemon {
            let ready = self.machine.wait_until_ready(id, deadline).await;
            ready.inspect_err(|error| self.outages.note_failure(spec, error))?;
            self.outages.end(spec);
        }
        Ok(daemon.map(|(id, _)| id))
    }

    pub async fn reset_daemon(&self, spec: &SetupSpec) -> Result<(), Error> {
        let _gpus = self.gpus.lock(spec.gpus()).await;
        self.reset_locked(spec).await
    }

    pub async fn shrink_shm(&self, id: &str, spec: &SetupSpec) {
        let _gpus = self.gpus.lock(spec.gpus()).await;
        let size = self.store.read(|checkpoint| checkpoint.shm_size(spec));
        self.machine.shrink(id, size).await;
    }

    /// Undoes the setup for `spec` now, unless a claim uses it.
    pub async fn undo_spec(&self, spec: &SetupSpec) -> Result<(), Error> {
        if let Some(id) = self.store.read(|checkpoint| checkpoint.setup_for(spec)) {
            self.undo(&id).await?;
        }
        Ok(())
    }

    /// Undoes the setups for `specs`, last first. One that fails is left to the clean-up.
    pub async fn try_undo(&self, specs: &[SetupSpec]) {
        for spec in specs.iter().rev() {
            let _ = self.undo_spec(spec).await;
        }
    }

    /// Undoes a setup, unless a claim uses it. Returns whether it is gone.
    pub async fn undo(&self, id: &str) -> Result<bool, Error> {
        let Some(setup) = self.store.read(|c| c.setups.get(id).cloned()) else {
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
                self.refusals.note(&setup.spec, Direction::Undo, undone)?;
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
    pub async fn ensure(&self, spec: &SetupSpec) -> Result<Option<String>, Error> {
        loop {
            let lock = self.gpus.lock(spec.gpus()).await;
            self.keep_mig_mode(spec).await?;
            self.reset_locked(spec).await?;
            let Some(obstacle) = self.store.read(|checkpoint| obstacle(checkpoint, spec)) else {
                let made = self.make(spec).await;
                return self.refusals.note(spec, Direction::Make, made);
            };
            // The obstacle may span other GPUs, and taking more locks now could deadlock.
            drop(lock);
            if !self.undo(&obstacle).await? {
                return Err(Error::Occupied);
            }
        }
    }

    /// Stops undoing a GPU's MIG mode if that mode is wanted again, since the GPU may refuse to
    /// leave it.
    async fn keep_mig_mode(&self, spec: &SetupSpec) -> Result<(), Error> {
        let SetupSpec::MigMode { .. } = spec else {
            return Ok(());
        };
        let spec = spec.clone();
        let keep = self.store.update(move |checkpoint| {
            let equal = checkpoint.setups.values_mut().filter(|it| it.spec == spec);
            equal.for_each(|setup| setup.undoing = false);
            Ok(())
        });
        keep.await
    }

    /// Resets the daemon for `spec` if earlier claims have used it. If that fails, it is marked to
    /// be replaced. The caller holds the locks of its GPUs.
    async fn reset_locked(&self, spec: &SetupSpec) -> Result<(), Error> {
        let needs_reset = |c: &Checkpoint| c.setup_for(spec).filter(|id| c.setups[id].needs_reset);
        let Some(id) = self.store.read(needs_reset) else {
            return Ok(());
        };
        let is_reset = self.machine.reset(&id).await;
        let record = self.store.update(move |checkpoint| {
            checkpoint.setups.entry(id).and_modify(|setup| {
                setup.needs_reset = !is_reset;
                setup.undoing |= !is_reset;
            });
            Ok(())
        });
        record.await
    }

    async fn make(&self, spec: &SetupSpec) -> Result<Option<String>, Error> {
        let id = match self.store.read(|checkpoint| checkpoint.setup_for(spec)) {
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
        applied.inspect_err(|error| self.outages.note_failure(spec, error))?;
        Ok(Some(id))
    }

    async fn record_setup(
        &self,
        spec: SetupSpec,
        original: BTreeMap<GpuUuid, OriginalSettings>,
    ) -> Result<String, Error> {
        // IDs are never reused, so that a Deployment that is going away is not taken for a new one.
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
            let setup = Setup {
                spec,
                original,
                undoing: false,
                needs_reset: false,
            };
            checkpoint.setups.insert(id.clone(), setup);
            Ok(id)
        });
        record.await
    }
}

/// A setup that must be undone before `spec` is made. Instances come before their GPU's MIG mode.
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

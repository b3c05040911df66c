//! The GPUs that refuse a MIG change or a time-slice interval. The inventory says so, and such a GPU
//! is not offered to claims that ask for that change.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aliquot_api::{GpuUuid, Grant, Interval, Inventory, MigMode};
use tokio::sync::watch;
use tokio::time::Instant;

use super::machine::Machine;
use crate::checkpoint::SetupSpec;
use crate::driver::{MigRefusal, Refusal};
use crate::error::Error;

/// How long a GPU may be busy before that is a refusal. A process that exits lets go within seconds.
const BUSY_TIMEOUT: Duration = Duration::from_secs(15);

/// How long an interval must go on failing before that is a refusal. `nvidia-smi` fails in the same
/// way for a passing fault as for a card that has no adjustable time slice.
const INTERVAL_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Make,
    Undo,
}

pub struct Refusals<M> {
    machine: Arc<M>,
    changes: watch::Sender<Vec<Change>>,
}

/// A change that has failed each time since its first try.
struct Change {
    gpu: GpuUuid,
    spec: SetupSpec,
    direction: Direction,
    since: Instant,
    /// The GPU's reason, or `None` while the fault may still be transient.
    why: Option<String>,
}

impl<M: Machine> Refusals<M> {
    pub fn new(machine: Arc<M>) -> Self {
        let changes = watch::Sender::default();
        Self { machine, changes }
    }

    /// Notes whether making or undoing the setup for `spec` was refused, and returns `result`.
    pub fn note<T>(
        &self,
        spec: &SetupSpec,
        direction: Direction,
        result: Result<T, Error>,
    ) -> Result<T, Error> {
        let is_it = |change: &Change| {
            change.direction == direction
                && spec.gpus().contains(&change.gpu)
                && (change.spec == *spec || change.spec == mig_part(spec, &change.gpu))
        };
        match &result {
            Ok(_) if self.changes.borrow().iter().any(is_it) => {
                self.edit(|changes| changes.retain(|change| !is_it(change)));
            }
            Err(Error::MigRefused { gpu, why, is_busy }) => self.edit(|changes| {
                let earlier = (changes.extract_if(.., |it| it.gpu == *gpu && is_it(it))).next();
                let (since, counted) =
                    earlier.map_or((Instant::now(), false), |it| (it.since, it.why.is_some()));
                let counts = counted || !is_busy || since.elapsed() >= BUSY_TIMEOUT;
                changes.push(Change {
                    gpu: gpu.clone(),
                    spec: mig_part(spec, gpu),
                    direction,
                    since,
                    why: counts.then(|| why.clone()),
                });
            }),
            // A failure to restore the admin's interval is ignored, since no claim asks for that.
            Err(Error::IntervalRefused { gpu, why }) if direction == Direction::Make => {
                self.edit(|changes| {
                    let earlier = changes.iter().find(|it| is_it(it) && it.spec == *spec);
                    let since = earlier.map_or_else(Instant::now, |it| it.since);
                    changes.retain(|change| !is_it(change));
                    changes.push(Change {
                        gpu: gpu.clone(),
                        spec: spec.clone(),
                        direction,
                        since,
                        why: (since.elapsed() >= INTERVAL_TIMEOUT).then(|| why.clone()),
                    });
                });
            }
            _ => {}
        }
        result
    }

    /// Returns once some setup that was refused is waiting to be tried again.
    pub async fn until_any(&self) {
        let is_any = |all: &Vec<Change>| all.iter().any(|it| it.direction == Direction::Make);
        drop(self.changes.subscribe().wait_for(is_any).await);
    }

    /// The setups that could not be made, each with the GPU that refused.
    pub fn to_retry(&self) -> Vec<(GpuUuid, SetupSpec)> {
        let changes = self.changes.borrow();
        let refused = changes.iter().filter(|it| it.direction == Direction::Make);
        Vec::from_iter(refused.map(|it| (it.gpu.clone(), it.spec.clone())))
    }

    /// Whether any change has failed for long enough to count as refused.
    pub fn any_confirmed(&self) -> bool {
        self.changes.borrow().iter().any(|it| it.why.is_some())
    }

    pub fn forget(&self, spec: &SetupSpec) {
        self.edit(|changes| changes.retain(|change| change.spec != *spec));
    }

    fn edit(&self, edit: impl FnOnce(&mut Vec<Change>)) {
        self.changes.send_modify(edit);
        let mut refusals = BTreeMap::<_, Refusal>::new();
        for change in &*self.changes.borrow() {
            let Some(why) = change.why.clone() else {
                continue;
            };
            let refusal = refusals.entry(change.gpu.clone()).or_default();
            // Only a refused interval is noted with a spec that differs from its `mig_part`.
            if change.spec != mig_part(&change.spec, &change.gpu) {
                refusal.interval = Some(why);
                continue;
            }
            let refusal = refusal.mig.get_or_insert(MigRefusal {
                why,
                is_enabled: false,
            });
            // The GPU stays in MIG mode if it failed to leave that mode, or to destroy an instance.
            refusal.is_enabled |= change.spec.is_mig() == (change.direction == Direction::Undo);
        }
        self.machine.set_refusals(refusals);
    }
}

/// Strips `spec` down to the MIG change that it asks of `gpu`.
pub fn mig_part(spec: &SetupSpec, gpu: &GpuUuid) -> SetupSpec {
    let gpu = gpu.clone();
    match spec {
        SetupSpec::MigMode { .. } => SetupSpec::MigMode { gpu },
        SetupSpec::Instance { at, .. } => SetupSpec::Instance {
            gpu,
            at: at.clone(),
            daemon: None,
        },
        SetupSpec::TimeSlicing { .. } | SetupSpec::Mps(_) => SetupSpec::TimeSlicing {
            gpu,
            interval: Interval::Default,
        },
    }
}

/// The reason why one of `grant`'s GPUs refuses a change that the grant depends on, if one does.
pub fn refusal_of(grant: &Grant, inventory: &Inventory) -> Option<String> {
    let mut requests = grant.requests.iter().filter(|request| !request.admin);
    requests.find_map(|request| {
        request.gpus.iter().find_map(|(uuid, booking)| {
            let gpu = inventory.gpus.iter().find(|gpu| gpu.uuid == *uuid)?;
            let mig = gpu.mig.as_ref().filter(|mig| match &booking.mig {
                Some(at) => !mig.instances.contains(at),
                None => mig.mode == MigMode::On,
            });
            let interval = (gpu.no_interval.clone()).filter(|_| request.sharing.sets_interval());
            mig.and_then(|mig| mig.refusal.clone()).or(interval)
        })
    })
}

//! GPUs that refuse a MIG change or a time-slice interval, and the grants that they leave unprepared.
//!
//! Such a GPU is offered to claims that need the change again once it has worked. The plugin tries it
//! by itself, so that no pod has to find out.

use std::collections::BTreeMap;
use std::time::Duration;

use aliquot_api::{ClaimUid, GpuUuid, Grant, GrantId, Interval, Inventory, MigMode};
use tokio::time::{Instant, sleep};

use super::{Machine, Node};
use crate::checkpoint::{Phase, SetupSpec};
use crate::driver::{MigRefusal, Refusal};
use crate::error::Error;

/// How long a GPU may be busy before that is a refusal. A process that exits lets go within seconds.
const BUSY_PATIENCE: Duration = Duration::from_secs(15);

/// How long an interval must go on failing before that is a refusal. `nvidia-smi` fails in the same
/// way for a passing fault as for a card that has no adjustable time slice.
const INTERVAL_PATIENCE: Duration = Duration::from_secs(2);

/// The pause between tries of a refused change doubles, from the first of these to the second.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Make,
    Undo,
}

#[derive(Default)]
pub struct Refusals {
    changes: Vec<Change>,
    /// The grants that the controller is to take back, each with its GPU's reason.
    pub grants: BTreeMap<GrantId, String>,
}

/// A change that has failed each time since its first try.
struct Change {
    gpu: GpuUuid,
    spec: SetupSpec,
    direction: Direction,
    since: Instant,
    /// `None` while the fault may yet pass.
    why: Option<String>,
}

impl<M: Machine> Node<M> {
    /// Learns from making or undoing the setup for `spec`, and passes the result on.
    pub(super) fn note_change<T>(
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
            Ok(_) if self.refusals.borrow().changes.iter().any(is_it) => {
                self.edit_changes(|changes| changes.retain(|change| !is_it(change)));
            }
            Err(Error::MigRefused { gpu, why, is_busy }) => self.edit_changes(|changes| {
                let earlier = changes
                    .extract_if(.., |it| it.gpu == *gpu && is_it(it))
                    .next();
                let (since, counted) =
                    earlier.map_or((Instant::now(), false), |it| (it.since, it.why.is_some()));
                let counts = counted || !is_busy || since.elapsed() >= BUSY_PATIENCE;
                changes.push(Change {
                    gpu: gpu.clone(),
                    spec: mig_part(spec, gpu),
                    direction,
                    since,
                    why: counts.then(|| why.clone()),
                });
            }),
            // No claim needs the admin's interval back, so a failure to restore it rules none out.
            Err(Error::IntervalRefused { gpu, why }) if direction == Direction::Make => {
                self.edit_changes(|changes| {
                    let earlier = changes.iter().find(|it| is_it(it) && it.spec == *spec);
                    let since = earlier.map_or_else(Instant::now, |it| it.since);
                    changes.retain(|change| !is_it(change));
                    changes.push(Change {
                        gpu: gpu.clone(),
                        spec: spec.clone(),
                        direction,
                        since,
                        why: (since.elapsed() >= INTERVAL_PATIENCE).then(|| why.clone()),
                    });
                });
            }
            _ => {}
        }
        result
    }

    /// Tries the refused changes again, and undoes those that work. Never returns.
    ///
    /// A setup that cannot be undone is tried again with the other unused ones.
    pub(super) async fn retry_refused(&self) {
        let (mut refusals, mut pause) = (self.refusals.subscribe(), FIRST_PAUSE);
        let to_make = |all: &Refusals| {
            let changes = all
                .changes
                .iter()
                .filter(|it| it.direction == Direction::Make);
            Vec::from_iter(changes.map(|it| (it.gpu.clone(), it.spec.clone())))
        };
        loop {
            if to_make(&refusals.borrow_and_update()).is_empty() {
                pause = FIRST_PAUSE;
                let _ = refusals.changed().await;
                continue;
            }
            sleep(pause).await;
            if refusals.borrow().changes.iter().any(|it| it.why.is_some()) {
                pause = LONGEST_PAUSE.min(pause * 2);
            }
            let changes = to_make(&refusals.borrow());
            for (gpu, spec) in changes {
                self.retry(&gpu, spec).await;
            }
        }
    }

    async fn retry(&self, gpu: &GpuUuid, spec: SetupSpec) {
        let Ok(inventory) = self.machine.inventory() else {
            return;
        };
        if is_moot(&inventory, gpu, &spec) {
            return self.edit_changes(|changes| changes.retain(|change| change.spec != spec));
        }
        // A pod that is on its way has the GPU first, unless it needs the same change.
        let is_granted = (self.grants.borrow().values())
            .filter(|grant| !grant.releasing)
            .flat_map(|grant| grant.requests.iter().flat_map(SetupSpec::of))
            .any(|other| other.overlaps(&spec) && other != spec && mig_part(&other, gpu) != spec);
        if is_granted || !self.is_open() {
            return;
        }
        let mode = SetupSpec::MigMode { gpu: gpu.clone() };
        let base = Some(mode).filter(|mode| spec.depends_on(mode));
        let specs = Vec::from_iter(base.into_iter().chain([spec]));
        for spec in &specs {
            if self.enter(spec).await.is_err() {
                break;
            }
        }
        for spec in specs.iter().rev() {
            // What is left is undone with the other unused setups.
            let _ = self.abandon(spec).await;
        }
    }

    fn edit_changes(&self, edit: impl FnOnce(&mut Vec<Change>)) {
        self.refusals.send_modify(|all| edit(&mut all.changes));
        let mut refusals = BTreeMap::<_, Refusal>::new();
        for change in &self.refusals.borrow().changes {
            let Some(why) = change.why.clone() else {
                continue;
            };
            let refusal = refusals.entry(change.gpu.clone()).or_default();
            // Only the change of an interval is more than the MIG part of its need.
            if change.spec != mig_part(&change.spec, &change.gpu) {
                refusal.interval = Some(why);
                continue;
            }
            let refusal = refusal.mig.get_or_insert(MigRefusal {
                why,
                is_enabled: false,
            });
            // Leaving MIG mode is what failed, or destroying an instance.
            refusal.is_enabled |= change.spec.is_mig() == (change.direction == Direction::Undo);
        }
        self.machine.set_refusals(refusals);
    }

    /// Asks the controller to take the claim's grant back, if it needs a change that is refused.
    /// Returns whether it does.
    pub(super) fn give_up_grant(&self, uid: &ClaimUid, error: &Error) -> bool {
        let granted = match self.recorded(uid) {
            // It may have its instance, and containers that run there.
            Some(claim)
                if claim.phase == Phase::Prepared && !matches!(error, Error::MigRefused { .. }) =>
            {
                None
            }
            Some(claim) => Some((claim.grant_id, claim.grant)),
            None => (self.grants.borrow().iter())
                .find(|(_, grant)| grant.claim.uid == *uid && !grant.releasing)
                .map(|(id, grant)| (id.clone(), grant.clone())),
        };
        let Some((id, grant)) = granted else {
            return false;
        };
        let inventory = self.machine.inventory().unwrap_or_default();
        self.refusals.send_if_modified(|all| {
            all.grants
                .extend(refusal_of(&grant, &inventory).map(|refusal| (id.clone(), refusal)));
            all.grants.contains_key(&id)
        })
    }

    /// The controller may be taking such a grant back, so no container may start with it.
    pub(super) fn check_not_given_up(&self, id: &GrantId) -> Result<(), Error> {
        match self.refusals.borrow().grants.get(id).cloned() {
            Some(why) => Err(Error::GrantRefused(why)),
            None => Ok(()),
        }
    }

    /// For a claim that the node held all along, and has now set up again.
    pub(super) fn forget_refused_grant(&self, uid: &ClaimUid) {
        if let Some(claim) = self.recorded(uid) {
            (self.refusals).send_if_modified(|all| all.grants.remove(&claim.grant_id).is_some());
        }
    }
}

/// The least need that takes the same MIG change on `gpu`.
fn mig_part(spec: &SetupSpec, gpu: &GpuUuid) -> SetupSpec {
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

/// Whether the GPU has left the node, or an admin's instance or reserve rules the change out.
fn is_moot(inventory: &Inventory, uuid: &GpuUuid, spec: &SetupSpec) -> bool {
    let Some(gpu) = inventory.gpus.iter().find(|gpu| gpu.uuid == *uuid) else {
        return true;
    };
    if spec.is_mig() && gpu.reserved_memory.is_some() {
        return true;
    }
    let mut admins =
        (gpu.mig.iter()).flat_map(|mig| mig.instances.iter().chain(&mig.unusable_instances));
    admins.any(|theirs| match spec {
        SetupSpec::Instance { at, .. } => theirs.overlaps(at) && theirs != at,
        _ => !spec.is_mig(),
    })
}

/// Why some GPU does not change as it would have to for `grant`.
fn refusal_of(grant: &Grant, inventory: &Inventory) -> Option<String> {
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

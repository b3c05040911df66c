//! Tries the changes that GPUs have refused again, so that no pod has to find out whether they work
//! by now. A setup that cannot be undone is left to the clean-up instead.

use std::time::Duration;

use aliquot_api::{GpuUuid, GrantedRequest, Inventory};
use tokio::time::sleep;

use super::desired::{Availability, Desired};
use super::machine::Machine;
use super::refusals::mig_part;
use super::setups::Setups;
use crate::checkpoint::SetupSpec;

/// The pause between tries of a refused change doubles, from the first of these to the second.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// Never returns.
pub async fn refused_changes<M: Machine>(machine: &M, desired: &Desired, setups: &Setups<M>) {
    let (refusals, mut pause) = (setups.refusals(), FIRST_PAUSE);
    loop {
        if refusals.to_retry().is_empty() {
            pause = FIRST_PAUSE;
            refusals.until_any().await;
        }
        sleep(pause).await;
        if refusals.any_confirmed() {
            pause = LONGEST_PAUSE.min(pause * 2);
        }
        for (gpu, spec) in refusals.to_retry() {
            match machine.inventory() {
                Ok(inventory) if is_moot(&inventory, &gpu, &spec) => refusals.forget(&spec),
                Ok(_) => retry(desired, setups, &gpu, spec).await,
                Err(_) => {}
            }
        }
    }
}

/// Makes the setup, and undoes it at once.
async fn retry<M: Machine>(desired: &Desired, setups: &Setups<M>, gpu: &GpuUuid, spec: SetupSpec) {
    // A pod that is on its way has the GPU first, unless it asks for the same change.
    let conflicts = |request: &GrantedRequest| {
        let mut others = SetupSpec::of(request).into_iter();
        others.any(|other| other.overlaps(&spec) && other != spec && mig_part(&other, gpu) != spec)
    };
    if desired.any_live(conflicts) || !desired.is(Availability::Open) {
        return;
    }
    let mode = SetupSpec::MigMode { gpu: gpu.clone() };
    let base = Some(mode).filter(|mode| spec.depends_on(mode));
    let specs = Vec::from_iter(base.into_iter().chain([spec]));
    for spec in &specs {
        if setups.ensure(spec).await.is_err() {
            break;
        }
    }
    setups.try_undo(&specs).await;
}

/// Whether the GPU has left the node, or an admin's instance or reservation rules the change out.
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

//! Reviews of the objects that limit pods: GpuBudgets, LimitRanges and Kueue's Workloads.

use aliquot_api::GpuBudget;
use serde::Deserialize;

use super::cluster::Cluster;
use super::extended::bounded_classes;
use super::review::{Admitted, Subject, Verdict};

/// A missing class gets only a warning, since it may be applied next.
pub fn check_budget(cluster: &Cluster, subject: &Subject) -> Verdict {
    let budget = GpuBudget::deserialize(&subject.object)?;
    let limits = budget.limits().map_err(anyhow::Error::msg)?;
    let missing =
        (limits.classes()).filter(|name| !cluster.class(name).is_some_and(|it| it.is_ours()));
    let warnings = missing.map(|name| {
        format!(
            "spec.limits.classes: Aliquot has no DeviceClass {name:?}; until it has, \
             this namespace and those below it get no more GPUs"
        )
    });
    Ok(Admitted::default().warning(warnings))
}

/// Moves the bounds by which Kubernetes would refuse every pod whose limits become a claim.
pub fn move_bounds(cluster: &Cluster, range: &Subject) -> Verdict {
    let classes = bounded_classes(cluster, &range.object);
    let dialects = cluster.dialects.with_classes(classes);
    let moved = dialects.move_bounds(&range.object, Some(&range.dialect))?;
    let warning = "min and maxLimitRequestRatio of GPU resources were moved to items of type \
                   aliquot.dev/*, and hold for the pods that Aliquot serves";
    let warning = (moved != range.object).then(|| warning.into());
    Ok(Admitted::changed(&range.object, &moved).warning(warning))
}

/// Puts back the limits that have become a claim, so that Kueue counts them.
pub fn count_for_kueue(cluster: &Cluster, workload: &Subject) -> Verdict {
    let counted = cluster.dialects.with_recorded_limits(&workload.object);
    Ok(Admitted::changed(&workload.object, &counted))
}

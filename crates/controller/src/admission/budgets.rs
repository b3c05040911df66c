//! Reviews of budgets.

use aliquot_api::GpuBudget;
use serde::Deserialize;

use super::cluster::Cluster;
use super::review::{Admitted, Subject};

/// A class that is missing is only warned of, since it may be applied next.
pub fn check(cluster: &Cluster, subject: &Subject) -> anyhow::Result<Admitted> {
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
    Ok(Admitted {
        warnings: warnings.collect(),
        ..Admitted::default()
    })
}

//! A budget's status, and the allowance that tells a namespace what its budgets leave it.

use aliquot_api::{Allowance, AllowanceSpec, BudgetStatus, BudgetSummary, Measure};

use super::catalog::OwnRooms;
use crate::cluster::Cluster;
use crate::model::Key;
use crate::quota::Ceiling;

pub fn status(key: &Key, cluster: &Cluster) -> Option<BudgetStatus> {
    let (quotas, tenants) = (&cluster.quotas, cluster.quotas.tenants());
    let (_, limits) = (tenants.budgets(&key.namespace)).find(|(name, _)| ***name == *key.name)?;
    let limits = limits.clone().unwrap_or_default();
    let used = |measure: &Measure| quotas.used(&key.namespace, measure);
    let summary = |measure: &Measure| {
        let most = limits.get(measure).map(|most| measure.show(most));
        let used = measure.show(used(measure));
        format!("{used}/{}", most.as_deref().unwrap_or("-"))
    };
    let totals = [Measure::Memory, Measure::Compute, Measure::Gpus];
    let [memory, compute, gpus] = totals.each_ref().map(summary);
    let limited = limits.iter().map(|(measure, _)| measure);
    let classes =
        (limits.classes()).map(|name| format!("{name}={}", summary(&Measure::Class(name.into()))));
    let measures = totals.into_iter().chain(limited);
    Some(BudgetStatus {
        used: measures.map(|m| (m.clone(), used(&m))).collect(),
        summary: BudgetSummary {
            memory,
            compute,
            gpus,
            classes: Vec::from_iter(classes).join(","),
        },
        problem: problem(&key.namespace, cluster),
    })
}

fn problem(namespace: &str, cluster: &Cluster) -> Option<String> {
    let broken = cluster.quotas.broken(namespace, &cluster.cache);
    broken.map(|broken| broken.to_string())
}

/// Returns `None` if the allowance would say nothing.
pub fn allowance(
    namespace: &str,
    own_rooms: &OwnRooms,
    cluster: &Cluster,
) -> Option<AllowanceSpec> {
    let (quotas, tenants) = (&cluster.quotas, cluster.quotas.tenants());
    let ceilings = quotas.ceilings(namespace);
    let least = |amount: fn(&Ceiling) -> u64| {
        Allowance::from_iter(ceilings.iter().map(|it| (it.measure.clone(), amount(it))))
    };
    let spec = AllowanceSpec {
        limits: least(|it| it.most).iter().collect(),
        remaining: least(Ceiling::left).iter().collect(),
        entitlements: tenants.entitlements(namespace),
        problem: problem(namespace, cluster),
        own_room: (own_rooms.get(namespace).cloned()).unwrap_or_default(),
    };
    (spec != AllowanceSpec::default()).then_some(spec)
}

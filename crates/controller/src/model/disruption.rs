use k8s_openapi::api::policy::v1::PodDisruptionBudget;

use super::labels::Selector;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DisruptionBudget {
    /// `None` covers no pod, and an empty selector covers all of the namespace's.
    pub pods: Option<Selector>,
    /// How many of them may be evicted now.
    pub allowed: usize,
    pub is_managed_by_helm: bool,
}

impl From<PodDisruptionBudget> for DisruptionBudget {
    fn from(budget: PodDisruptionBudget) -> Self {
        // The API server allows no eviction until the status has caught up with the spec.
        let current = |seen: Option<i64>| seen >= budget.metadata.generation;
        let status = (budget.status).filter(|status| current(status.observed_generation));
        let allowed = status.and_then(|status| status.disruptions_allowed?.try_into().ok());
        let manager =
            (budget.metadata.labels.as_ref()).and_then(|it| it.get("app.kubernetes.io/managed-by"));
        Self {
            pods: (budget.spec.and_then(|spec| spec.selector)).map(Selector::from),
            is_managed_by_helm: manager.is_some_and(|it| it == "Helm"),
            allowed: allowed.unwrap_or(0),
        }
    }
}

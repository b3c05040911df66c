//! GpuBudgets, ResourceQuotas on extended resources, and what those need to know of a claim's pod.

use std::collections::{BTreeMap, BTreeSet};

use aliquot_api::{Allowance, BudgetStatus, GpuBudget, Quantity};
use aliquot_dialect::CLAIM_ALIAS;
use k8s_openapi::api::core::v1::{self as core, ScopedResourceSelectorRequirement as Requirement};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity as Written;
use serde::{Deserialize, Serialize};

/// The annotation of a claim that was made for one pod.
pub const GENERATED: &str = "resource.kubernetes.io/pod-claim-name";

/// The annotation in which a claim that was made from limits has its [`Origin`].
pub const ORIGIN: &str = "aliquot.dev/origin";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ResourceQuota {
    /// By key, for those that could name an extended resource.
    pub hard: BTreeMap<String, u64>,
    /// What Kubernetes counts under those keys, which is the pods that another system serves.
    pub used: BTreeMap<String, u64>,
    /// A pod must meet them all.
    pub scopes: Vec<Requirement>,
}

/// The pod that a claim was made for. It is kept with the claim, which other pods can keep in use
/// after that one has gone. A claim of 0.1.0's has the default, which every quota counts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Origin {
    /// The names of its limits.
    pub resources: BTreeSet<String>,
    /// The scopes that it was in.
    scopes: BTreeSet<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    priority_class: Option<String>,
}

impl ResourceQuota {
    pub fn covers(&self, origin: &Origin) -> bool {
        origin.scopes.is_empty() || self.scopes.iter().all(|scope| origin.meets(scope))
    }
}

impl From<core::ResourceQuota> for ResourceQuota {
    fn from(quota: core::ResourceQuota) -> Self {
        let spec = quota.spec.unwrap_or_default();
        let named = spec.scopes.into_iter().flatten().map(|name| Requirement {
            operator: "Exists".into(),
            scope_name: name,
            values: None,
        });
        let selected = spec.scope_selector.and_then(|all| all.match_expressions);
        Self {
            hard: amounts(spec.hard),
            used: amounts(quota.status.and_then(|status| status.used)),
            scopes: named.chain(selected.into_iter().flatten()).collect(),
        }
    }
}

/// The API server has checked them, so one that cannot be read is too large to be.
fn amounts(list: Option<BTreeMap<String, Written>>) -> BTreeMap<String, u64> {
    let extended = (list.into_iter().flatten()).filter(|(key, _)| key.contains('/'));
    let read = |Written(text)| text.parse().ok().and_then(Quantity::units);
    let amounts = extended.map(|(key, amount)| (key, read(amount).unwrap_or(u64::MAX)));
    amounts.collect()
}

impl Origin {
    /// `None` unless the claim with these annotations was made from its pod's limits.
    pub fn of(annotations: &BTreeMap<String, String>) -> Option<Self> {
        annotations.get(GENERATED).filter(|it| *it == CLAIM_ALIAS)?;
        let written = annotations.get(ORIGIN);
        Some((written.and_then(|text| serde_json::from_str(text).ok())).unwrap_or_default())
    }

    pub fn new(pod: &core::Pod, resources: BTreeSet<String>) -> Self {
        let spec = pod.spec.clone().unwrap_or_default();
        let class = pod.status.as_ref().and_then(|s| s.qos_class.as_deref());
        let is_best_effort = class == Some("BestEffort");
        let is_terminating = spec.active_deadline_seconds.is_some();
        let priority_class = spec.priority_class_name.filter(|name| !name.is_empty());
        let crosses = spec.affinity.is_some_and(crosses_namespaces);
        let scopes = [
            ("Terminating", is_terminating),
            ("NotTerminating", !is_terminating),
            ("BestEffort", is_best_effort),
            ("NotBestEffort", !is_best_effort),
            ("PriorityClass", priority_class.is_some()),
            ("CrossNamespacePodAffinity", crosses),
        ];
        let scopes = scopes.into_iter().filter(|(_, is_in)| *is_in);
        Self {
            resources,
            scopes: scopes.map(|(name, _)| name.into()).collect(),
            priority_class,
        }
    }

    /// Kubernetes allows an operator other than `Exists` only for the scope `PriorityClass`.
    fn meets(&self, scope: &Requirement) -> bool {
        let is_in = self.scopes.contains(&scope.scope_name);
        let mut values = scope.values.iter().flatten();
        let is_listed = is_in && values.any(|name| Some(name) == self.priority_class.as_ref());
        match scope.operator.as_str() {
            "In" => is_listed,
            "NotIn" => !is_listed,
            "DoesNotExist" => !is_in,
            _ => is_in,
        }
    }
}

fn crosses_namespaces(affinity: core::Affinity) -> bool {
    let near = affinity.pod_affinity.unwrap_or_default();
    let apart = affinity.pod_anti_affinity.unwrap_or_default();
    let required = [
        near.required_during_scheduling_ignored_during_execution,
        apart.required_during_scheduling_ignored_during_execution,
    ];
    let preferred = [
        near.preferred_during_scheduling_ignored_during_execution,
        apart.preferred_during_scheduling_ignored_during_execution,
    ];
    let preferred = preferred.into_iter().flatten().flatten();
    let mut terms = (required.into_iter().flatten().flatten())
        .chain(preferred.map(|weighted| weighted.pod_affinity_term));
    terms.any(|term| {
        term.namespace_selector.is_some() || term.namespaces.is_some_and(|all| !all.is_empty())
    })
}

#[derive(Clone, Debug)]
pub struct Budget {
    /// The error says why they cannot be read.
    pub limits: Result<Allowance, String>,
    pub status: Option<BudgetStatus>,
}

impl From<GpuBudget> for Budget {
    fn from(budget: GpuBudget) -> Self {
        let (limits, status) = (budget.limits(), budget.status);
        Self { limits, status }
    }
}

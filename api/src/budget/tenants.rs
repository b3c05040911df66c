//! The tree of namespaces, with their budgets and entitlements.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::{Allowance, Grant};

/// The label that names a namespace's parent.
pub const PARENT_LABEL: &str = "aliquot.dev/parent";

/// The prefix of the label that gives an entitlement to a namespace. Only the value `"true"` counts.
pub const ENTITLEMENT_PREFIX: &str = "entitlement.aliquot.dev/";

/// What a namespace says of its place in the tree.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tenant {
    parent: Option<String>,
    entitlements: BTreeSet<String>,
    is_being_deleted: bool,
}

impl Tenant {
    pub fn new(labels: &BTreeMap<String, String>, is_being_deleted: bool) -> Self {
        let set = labels.iter().filter(|(_, value)| *value == "true");
        let entitlements = set.filter_map(|(key, _)| key.strip_prefix(ENTITLEMENT_PREFIX));
        Self {
            parent: labels.get(PARENT_LABEL).filter(|p| !p.is_empty()).cloned(),
            entitlements: entitlements.map(str::to_owned).collect(),
            is_being_deleted,
        }
    }
}

/// Why a namespace's limits cannot be determined. Such a namespace gets no more GPUs.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Broken {
    /// A namespace that is being deleted counts as missing, since its budgets are deleted before it
    /// is.
    #[error("namespace {0}, which an {PARENT_LABEL} label names, is missing or being deleted")]
    Missing(String),
    #[error("the {PARENT_LABEL} labels form a cycle through namespace {0}")]
    Cycle(String),
    #[error("GpuBudget {budget} cannot be read: {problem}")]
    Unreadable { budget: String, problem: String },
    /// The name may be a misspelling of a real class, which would then have no limit.
    #[error("GpuBudget {budget} limits {class:?}, but Aliquot has no DeviceClass of that name")]
    NoClass { budget: String, class: String },
}

#[derive(Debug, Default)]
pub struct Tenants {
    namespaces: HashMap<String, Tenant>,
    /// By namespace, and then by name. No inner map is empty.
    budgets: HashMap<String, BTreeMap<String, Result<Allowance, String>>>,
}

impl Tenants {
    /// Returns whether that changed anything.
    pub fn set_namespace(&mut self, name: &str, tenant: Option<Tenant>) -> bool {
        let changed = self.namespaces.remove(name) != tenant;
        self.namespaces.extend(tenant.map(|t| (name.into(), t)));
        changed
    }

    /// Takes a budget's limits, or why they cannot be read. Returns whether that changed anything.
    pub fn set_budget(
        &mut self,
        namespace: &str,
        name: &str,
        limits: Option<Result<Allowance, String>>,
    ) -> bool {
        let mut budgets = self.budgets.remove(namespace).unwrap_or_default();
        let changed = budgets.remove(name) != limits;
        budgets.extend(limits.map(|limits| (name.into(), limits)));
        if !budgets.is_empty() {
            self.budgets.insert(namespace.into(), budgets);
        }
        changed
    }

    pub fn has_budgets(&self) -> bool {
        !self.budgets.is_empty()
    }

    /// Whether it exists, and is not being deleted.
    pub fn is_active(&self, namespace: &str) -> bool {
        (self.namespaces.get(namespace)).is_some_and(|tenant| !tenant.is_being_deleted)
    }

    /// The namespace and then its ancestors, each once, as far as they can be followed.
    pub fn lineage<'a>(&'a self, namespace: &'a str) -> Vec<&'a str> {
        lineage(namespace, |name| self.parent(name))
    }

    /// The namespaces in its lineage that have budgets.
    pub fn payers<'a>(&'a self, namespace: &'a str) -> Vec<&'a str> {
        let mut line = self.lineage(namespace);
        line.retain(|namespace| self.budgets.contains_key(*namespace));
        line
    }

    /// The namespaces whose budgets pay for the grant.
    pub fn payers_of<'a>(&'a self, grant: &'a Grant) -> BTreeSet<&'a str> {
        let namespace = &grant.claim.namespace;
        let former = grant
            .ancestors
            .iter()
            .filter(|_| self.is_cut_off(namespace));
        let lines = former.chain([namespace]);
        lines.flat_map(|name| self.payers(name)).collect()
    }

    /// Whether the namespace's chain of parents ends in a missing namespace or a cycle.
    pub fn is_cut_off(&self, namespace: &str) -> bool {
        let line = self.lineage(namespace);
        let top = line.last().and_then(|top| self.namespaces.get(*top));
        top.is_none_or(|top| top.parent.is_some())
    }

    /// The namespace's own budgets, by name.
    pub fn budgets(
        &self,
        namespace: &str,
    ) -> impl Iterator<Item = (&String, &Result<Allowance, String>)> {
        self.budgets.get(namespace).into_iter().flatten()
    }

    pub fn broken(&self, namespace: &str, is_class: impl Fn(&str) -> bool) -> Option<Broken> {
        let line = self.lineage(namespace);
        if let Some(missing) = line[1..].iter().find(|name| !self.is_active(name)) {
            return Some(Broken::Missing((*missing).into()));
        }
        if let Some(again) = line.last().and_then(|top| self.parent(top)) {
            return Some(Broken::Cycle(again.into()));
        }
        line.iter().find_map(|namespace| {
            self.budgets(namespace).find_map(|(name, limits)| {
                let budget = || format!("{namespace}/{name}");
                Some(match limits {
                    Err(problem) => Broken::Unreadable {
                        budget: budget(),
                        problem: problem.clone(),
                    },
                    Ok(limits) => Broken::NoClass {
                        class: limits.classes().find(|class| !is_class(class))?.into(),
                        budget: budget(),
                    },
                })
            })
        })
    }

    /// The entitlements that the namespace and all its ancestors have.
    pub fn entitlements(&self, namespace: &str) -> BTreeSet<String> {
        let each = self.lineage(namespace).into_iter().map(|name| {
            let tenant = self.namespaces.get(name);
            tenant.map(|t| t.entitlements.clone()).unwrap_or_default()
        });
        each.reduce(|below, above| &below & &above)
            .unwrap_or_default()
    }

    fn parent(&self, namespace: &str) -> Option<&str> {
        self.namespaces.get(namespace)?.parent.as_deref()
    }
}

/// A namespace and then its ancestors, each once, since the labels may form a cycle.
pub fn lineage<T: PartialEq>(namespace: T, parent: impl Fn(&T) -> Option<T>) -> Vec<T> {
    let mut line = vec![namespace];
    while let Some(next) = line.last().and_then(&parent).filter(|p| !line.contains(p)) {
        line.push(next);
    }
    line
}

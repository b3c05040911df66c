//! The catalog as one namespace sees it.

use aliquot_api::{Allowance, AllowanceSpec, CatalogEntry, CatalogSpec, Measure};
use anyhow::Context;
use serde::Serialize;

#[derive(Serialize)]
pub struct Report {
    pub namespace: String,
    /// `None` if the user may not read the namespace's allowance.
    #[serde(flatten)]
    pub allowance: Option<AllowanceSpec>,
    pub classes: Vec<Class>,
    #[serde(skip)]
    pub remaining: Allowance,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Class {
    #[serde(flatten)]
    pub entry: CatalogEntry,
    pub budget: Budget,
    /// How many more units the budget pays for. `None` if there is no limit, or if it is unknown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remaining_budget: Option<u64>,
    /// The most units that one pod could get now.
    pub largest_order: u64,
    /// What a unit costs on each model.
    #[serde(skip)]
    pub costs: Vec<Allowance>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Budget {
    Unlimited,
    Available,
    Spent,
    /// The budget would not pay for one unit even if nothing were in use.
    TooSmall,
    NotEntitled,
    /// A budget of the namespace or an ancestor cannot be read, or the parent labels are broken.
    Blocked,
    /// The user may not read the allowance, or no GPU shows what a unit would cost.
    Unknown,
}

impl Report {
    pub fn new(
        namespace: &str,
        catalog: CatalogSpec,
        allowance: Option<AllowanceSpec>,
    ) -> anyhow::Result<Self> {
        let remaining = allowance.as_ref().map(|a| a.remaining.read()).transpose();
        let remaining = (remaining.context("cannot read the allowance")?).unwrap_or_default();
        let class = |entry| Class::new(entry, allowance.as_ref(), &remaining);
        let classes = catalog.classes.into_iter().map(class);
        Ok(Self {
            namespace: namespace.into(),
            classes: classes.collect::<anyhow::Result<_>>()?,
            allowance,
            remaining,
        })
    }
}

impl Class {
    fn new(
        mut entry: CatalogEntry,
        allowance: Option<&AllowanceSpec>,
        remaining: &Allowance,
    ) -> anyhow::Result<Self> {
        if let Some(room) = allowance.and_then(|own| own.own_room.get(&entry.name)) {
            entry.free = entry.free.saturating_add(room.free);
            entry.max_free_per_node = entry.max_free_per_node.max(room.max_free_per_node);
        }
        let costs = entry.units.iter().map(|unit| unit.cost.read());
        let costs = costs.collect::<Result<Vec<_>, _>>();
        let costs = costs.with_context(|| format!("cannot read class {}", entry.name))?;
        let needed = entry.listing.entitlement.as_ref();
        let (budget, left) = match allowance {
            None => (Budget::Unknown, None),
            Some(own) if own.problem.is_some() => (Budget::Blocked, Some(0)),
            Some(own) if needed.is_some_and(|needed| !own.entitlements.contains(needed)) => {
                (Budget::NotEntitled, Some(0))
            }
            Some(own) => match affordable(&entry.name, &costs, remaining) {
                None if costs.is_empty() && !remaining.is_unlimited() => (Budget::Unknown, None),
                None => (Budget::Unlimited, None),
                Some(0) if affordable(&entry.name, &costs, &own.limits.read()?) == Some(0) => {
                    (Budget::TooSmall, Some(0))
                }
                Some(0) => (Budget::Spent, Some(0)),
                left => (Budget::Available, left),
            },
        };
        let bounds = left.into_iter().chain(entry.listing.max_per_pod);
        Ok(Self {
            largest_order: bounds.fold(entry.max_free_per_node, u64::min),
            entry,
            budget,
            remaining_budget: left,
            costs,
        })
    }
}

/// How many units `remaining` pays for, on the model where they cost least. `None` means no limit.
fn affordable(class: &str, costs: &[Allowance], remaining: &Allowance) -> Option<u64> {
    let on_each_model = costs.iter().map(|cost| {
        let by_measure = cost.iter();
        by_measure
            .filter_map(|(measure, each)| remaining.get(&measure)?.checked_div(each))
            .min()
    });
    let by_cost = on_each_model.collect::<Option<Vec<_>>>();
    let by_cost = by_cost.and_then(|counts| counts.into_iter().max());
    let by_class = remaining.get(&Measure::Class(class.into()));
    by_cost.into_iter().chain(by_class).min()
}

//! Budgets: what grants cost, what limits that, and the tree of namespaces that limits apply to.

mod amounts;
#[cfg(feature = "crd")]
mod object;
mod tenants;
mod written;

pub use amounts::{Allowance, Charge, Measure};
#[cfg(feature = "crd")]
pub use object::{BudgetSpec, BudgetStatus, BudgetSummary, GpuBudget};
pub use tenants::{Broken, ENTITLEMENT_PREFIX, PARENT_LABEL, Tenant, Tenants, lineage};
pub use written::Amounts;

use aliquot_api::{Allowance, BudgetStatus, GpuBudget};

#[derive(Clone, Debug)]
pub struct Budget {
    /// Or why they cannot be read.
    pub limits: Result<Allowance, String>,
    pub status: Option<BudgetStatus>,
}

impl Budget {
    /// Stands in for one that cannot be decoded, which must not pass for no budget.
    pub fn unreadable(problem: String) -> Self {
        Self {
            limits: Err(problem),
            status: None,
        }
    }
}

impl From<GpuBudget> for Budget {
    fn from(budget: GpuBudget) -> Self {
        Self {
            limits: budget.limits(),
            status: budget.status,
        }
    }
}

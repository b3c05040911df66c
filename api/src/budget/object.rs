//! `GpuBudget`.

use kube::CustomResource;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{Allowance, Amounts};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "aliquot.dev",
    version = "v1alpha1",
    kind = "GpuBudget",
    namespaced,
    status = "BudgetStatus",
    doc = "The most that a namespace, and all the namespaces below it, may hold together.",
    printcolumn = r#"{"name": "Memory", "type": "string", "jsonPath": ".status.summary.memory"}"#,
    printcolumn = r#"{"name": "Compute", "type": "string", "jsonPath": ".status.summary.compute"}"#,
    printcolumn = r#"{"name": "GPUs", "type": "string", "jsonPath": ".status.summary.gpus"}"#,
    printcolumn = r#"{"name": "Classes", "type": "string", "jsonPath": ".status.summary.classes"}"#,
    printcolumn = r#"{"name": "Problem", "type": "string", "jsonPath": ".status.problem"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
pub struct BudgetSpec {
    /// What is left out has no limit.
    #[schemars(extend("minProperties" = 1), transform = check_memory)]
    pub limits: Amounts,
}

/// Makes the API server refuse a typo such as `6GB` or `6144`, which would block every namespace
/// under the budget.
fn check_memory(limits: &mut Schema) {
    let Some(memory) = limits.pointer_mut("/properties/memory") else {
        return;
    };
    *memory = json!({
        "description": memory["description"],
        "maxLength": 64,
        "nullable": true,
        "x-kubernetes-int-or-string": true,
        "x-kubernetes-validations": [{
            "rule": "type(self) == int ? self == 0 || self >= 1048576 : isQuantity(self) && \
                (quantity(self) == quantity('0') || !quantity(self).isLessThan(quantity('1Mi')))",
            "message": "write 0, or a size from 1Mi up in Kubernetes' units, such as 160Gi",
        }],
    });
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BudgetStatus {
    /// What the namespace and those below it hold.
    pub used: Amounts,
    pub summary: BudgetSummary,
    /// Why those namespaces get no more GPUs, whatever the limits say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

/// Use against limit, for `kubectl get`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BudgetSummary {
    pub memory: String,
    pub compute: String,
    pub gpus: String,
    pub classes: String,
}

impl GpuBudget {
    /// The budget's limits, or why they cannot be read.
    pub fn limits(&self) -> Result<Allowance, String> {
        (self.spec.limits.read()).map_err(|error| format!("spec.limits.{error}"))
    }
}

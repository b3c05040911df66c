//! `AliquotConfig`, the cluster's defaults.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{ManagedMemory, Policies};

/// What applies to a claim that does not say. A grant keeps the defaults that it was made under.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "aliquot.dev",
    version = "v1alpha1",
    kind = "AliquotConfig",
    doc = "Aliquot's defaults. A cluster has at most one, named default."
)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterDefaults {
    pub placement: Policies,
    pub managed_memory: ManagedMemory,
    /// The most claims on one GPU. The default is 48, which is also the most under MPS.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 1, max = 128))]
    pub max_claims_per_gpu: Option<u32>,
}

impl AliquotConfig {
    /// The only name that the API server accepts for an AliquotConfig.
    pub const NAME: &str = "default";
}

//! What the controller publishes for tenants, who can read neither the ledgers nor the budgets of
//! their ancestors.

use std::collections::{BTreeMap, BTreeSet};

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Amounts, InvalidConfig, InvalidValue};

/// The longest annotation that is kept, in characters. One object holds every class's text, so no
/// class may fill it.
const LONGEST_TEXT: usize = 1024;

/// Only the controller writes this.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "aliquot.dev",
    version = "v1alpha1",
    kind = "GpuCatalog",
    doc = "The classes that take orders, and how much of each is free. A cluster has one, named default."
)]
pub struct CatalogSpec {
    pub classes: Vec<CatalogEntry>,
    /// Some node's driver is so old that MPS hides a pod's own `/dev/shm` there.
    #[serde(
        default,
        rename = "mpsHidesShm",
        skip_serializing_if = "std::ops::Not::not"
    )]
    pub mps_hides_shm: bool,
}

/// One DeviceClass. A unit of it is what a request for one GPU gets, if it adds no config.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CatalogEntry {
    pub name: String,
    /// A second name by which a container's limits may ask for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub extended_resource_name: Option<String>,
    #[serde(flatten)]
    pub listing: Listing,
    /// How many units would fit now.
    #[schemars(with = "i64")]
    pub free: u64,
    #[schemars(with = "i64")]
    pub max_free_per_node: u64,
    /// What a unit is on each model of GPU that has it.
    pub units: Vec<CatalogUnit>,
}

/// What an admin says of a class, in its annotations.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Listing {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub display_name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// The most units that one pod may hold.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i64>")]
    pub max_per_pod: Option<u64>,
    /// What a namespace must be entitled to, in order to use the class.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entitlement: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CatalogUnit {
    pub model: String,
    /// Whole, TimeSlicing, MPS or MIG.
    pub strategy: String,
    /// Its MIG profile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile: Option<String>,
    /// What it takes of a budget.
    pub cost: Amounts,
}

/// Only the controller writes this.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "aliquot.dev",
    version = "v1alpha1",
    kind = "GpuAllowance",
    namespaced,
    doc = "What a namespace may still take. One with a budget over it, an entitlement or room under an MPS daemon of its own has one, named default.",
    printcolumn = r#"{"name": "Memory", "type": "string", "jsonPath": ".spec.remaining.memory"}"#,
    printcolumn = r#"{"name": "Compute", "type": "string", "jsonPath": ".spec.remaining.compute"}"#,
    printcolumn = r#"{"name": "GPUs", "type": "string", "jsonPath": ".spec.remaining.gpus"}"#,
    printcolumn = r#"{"name": "Problem", "type": "string", "jsonPath": ".spec.problem"}"#
)]
pub struct AllowanceSpec {
    /// The least that the budgets of the namespace and its ancestors leave. What is left out has no
    /// limit.
    pub remaining: Amounts,
    /// The lowest of those budgets' limits, which is what would remain if nothing were in use.
    #[serde(default)]
    pub limits: Amounts,
    /// The entitlements that the namespace and all its ancestors have.
    #[schemars(with = "Vec<String>")]
    pub entitlements: BTreeSet<String>,
    /// Why the namespace gets no more GPUs, whatever remains.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    /// By class, the room under the namespace's own MPS daemons, which the catalog leaves out.
    #[serde(
        default,
        rename = "ownRoom",
        skip_serializing_if = "BTreeMap::is_empty"
    )]
    pub own_room: BTreeMap<String, OwnRoom>,
}

/// The units of one class that only one namespace can have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct OwnRoom {
    /// How many would fit now, beyond those in the catalog.
    #[schemars(with = "i64")]
    pub free: u64,
    /// The most that would fit on one node that has such a daemon, the catalog's included.
    #[schemars(with = "i64")]
    pub max_free_per_node: u64,
}

impl Listing {
    /// Reads a DeviceClass's annotations. One that is empty is not set.
    pub fn of(annotations: &BTreeMap<String, String>) -> Result<Self, InvalidConfig> {
        const MAX_PER_POD: &str = "aliquot.dev/max-per-pod";
        let text = |key: &str| {
            let text = annotations.get(key)?.trim();
            (!text.is_empty()).then(|| text.chars().take(LONGEST_TEXT).collect::<String>())
        };
        let max_per_pod = text(MAX_PER_POD).map(|most| {
            most.parse::<u32>().map(u64::from).map_err(|_| {
                InvalidConfig::field(
                    MAX_PER_POD,
                    InvalidValue::new(&most, "is not a whole number"),
                )
            })
        });
        Ok(Self {
            display_name: text("aliquot.dev/display-name"),
            description: text("aliquot.dev/description"),
            max_per_pod: max_per_pod.transpose()?,
            entitlement: text("aliquot.dev/entitlement"),
        })
    }
}

impl GpuCatalog {
    pub const NAME: &str = "default";
}

impl GpuAllowance {
    pub const NAME: &str = "default";
}

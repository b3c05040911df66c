//! `NodeAllocationState`, the ledger of one node.

use std::collections::{BTreeMap, BTreeSet};

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use crate::{Grant, GrantId, Inventory, ResizeAnswer};

/// Who holds what on the node. Only the controller writes this.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "aliquot.dev",
    version = "v1alpha1",
    kind = "NodeAllocationState",
    shortname = "nas",
    status = "LedgerStatus",
    doc = "The ledger of one node: its GPUs, and the claims that hold them.",
    printcolumn = r#"{"name": "Driver", "type": "string", "jsonPath": ".status.driver.version"}"#,
    printcolumn = r#"{"name": "Problem", "type": "string", "jsonPath": ".status.problem"}"#,
    printcolumn = r#"{"name": "Closed", "type": "string", "jsonPath": ".spec.closed.reason"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
pub struct LedgerSpec {
    #[serde(default)]
    pub grants: BTreeMap<GrantId, Grant>,
    /// A leader changes this value so that every write that was decided earlier fails with a
    /// conflict.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fence: Option<String>,
    /// Present while the node takes no new claims.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub closed: Option<Closure>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Closure {
    pub reason: ClosedFor,
    pub cause: String,
    pub fix: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ClosedFor {
    DriverUpgrade,
    GpusAdvertised,
    GpusHeld,
    MigManager,
    PluginUnavailable,
    ScaleDown,
}

/// What the node has and has done. Only its kubelet plugin writes this.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LedgerStatus {
    #[serde(flatten, deserialize_with = "inventory_or_problem")]
    pub inventory: Inventory,
    /// The grants that are set up for containers.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    #[schemars(with = "Vec<GrantId>")]
    pub prepared: BTreeSet<GrantId>,
    /// The releasing grants that the node does not hold, and will never prepare.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    #[schemars(with = "Vec<GrantId>")]
    pub released: BTreeSet<GrantId>,
    /// The grants that cannot be prepared, because a GPU refuses the MIG change that they need.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    #[schemars(with = "Vec<GrantId>")]
    pub refused: BTreeSet<GrantId>,
    /// The answers for the grants that are being resized.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub resized: BTreeMap<GrantId, ResizeAnswer>,
    /// The grants that have been idle for their `idleTimeout`, each with when it was last seen at
    /// work, in seconds since the epoch.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub idle: BTreeMap<GrantId, i64>,
    /// The NVIDIA driver is to be unloaded, so the pods that hold GPUs have to go.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub vacating: bool,
}

/// Reads an invalid inventory as a `problem`. Otherwise a node could make its ledger unreadable, and
/// so hide its grants from their tenants' budgets.
fn inventory_or_problem<'de, D: Deserializer<'de>>(status: D) -> Result<Inventory, D::Error> {
    let unreadable = |error| Inventory {
        problem: Some(format!("the node's status cannot be read: {error}")),
        ..Inventory::default()
    };
    Ok(Inventory::deserialize(status).unwrap_or_else(unreadable))
}

//! The little that `inspect` needs of each Node, without its large status.

use std::collections::BTreeMap;

use aliquot_api::ENABLED_LABEL;
use k8s_openapi::api::core::v1::Node;
use kube::Client;
use serde::Deserialize;
use serde_json::Value;

use crate::lists::{self, Row};

pub type Nodes = BTreeMap<String, NodeState>;

pub struct NodeState {
    pub is_ready: bool,
    pub is_cordoned: bool,
    pub is_enabled: bool,
    pub annotations: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Object {
    metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    name: String,
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
}

/// Reads nodes without Aliquot's label too, since such a node keeps its ledger.
pub async fn read(client: &Client, node: Option<&str>) -> anyhow::Result<Nodes> {
    let rows = lists::rows::<Node, Object>(client, None, lists::named(node), "Metadata").await?;
    let nodes = rows.into_iter().map(|Row { cells, object }| {
        let Metadata {
            name,
            labels,
            annotations,
        } = object.metadata;
        // Such as `Ready,SchedulingDisabled`.
        let status = cells.get(1).and_then(Value::as_str).unwrap_or_default();
        let state = NodeState {
            is_ready: status.starts_with("Ready"),
            is_cordoned: status.ends_with("SchedulingDisabled"),
            is_enabled: labels
                .get(ENABLED_LABEL)
                .is_some_and(|value| value == "true"),
            annotations,
        };
        (name, state)
    });
    Ok(nodes.collect())
}

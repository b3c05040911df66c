//! Reads the ledgers, which are all that most commands need to know of GPUs and claims.

use aliquot_api::{ENABLED_LABEL, Gpu, GpuUuid, LedgerSpec, LedgerStatus, NodeAllocationState};
use anyhow::Context;
use kube::Client;
use serde::Deserialize;

use crate::lists;

/// A `NodeAllocationState` without its metadata, which can be larger than the rest.
#[derive(Deserialize)]
pub struct Ledger {
    metadata: Named,
    #[serde(default)]
    pub spec: LedgerSpec,
    #[serde(default)]
    pub status: LedgerStatus,
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

impl Ledger {
    pub fn node(&self) -> &str {
        &self.metadata.name
    }

    pub fn gpus(&self) -> &[Gpu] {
        &self.status.inventory.gpus
    }

    /// `None` for a GPU that the node no longer has.
    pub fn gpu(&self, uuid: &GpuUuid) -> Option<&Gpu> {
        self.gpus().iter().find(|gpu| gpu.uuid == *uuid)
    }
}

/// The ledger of `node`, if it has one, or else all of them, by name.
pub async fn list(client: &Client, node: Option<&str>) -> anyhow::Result<Vec<Ledger>> {
    let params = lists::named(node);
    let mut ledgers = lists::partly::<NodeAllocationState, Ledger>(client, None, params).await?;
    ledgers.sort_by(|a, b| a.node().cmp(b.node()));
    Ok(ledgers)
}

/// Like [`list`], but it is an error if `node` has no ledger.
pub async fn read(client: &Client, node: Option<&str>) -> anyhow::Result<Vec<Ledger>> {
    let ledgers = list(client, node).await?;
    if let Some(node) = node {
        ledgers.first().with_context(|| {
            format!("Aliquot serves no node {node}; it serves those labelled {ENABLED_LABEL}=true")
        })?;
    }
    Ok(ledgers)
}

#[cfg(test)]
pub mod fixture {
    //! A small cluster for tests, with an example of every state.

    use super::Ledger;

    pub fn ledgers() -> Vec<Ledger> {
        serde_saphyr::from_str(include_str!("../tests/ledgers.yaml")).unwrap()
    }
}

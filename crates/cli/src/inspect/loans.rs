//! What shares have borrowed. That changes too often for a ledger, so the plugins are asked.

use std::collections::BTreeMap;

use aliquot_api::{ClaimUid, GpuUuid, NodeUsage};
use kube::Client;

use crate::cluster::Connection;
use crate::installation::Installation;
use crate::ledgers::Ledger;
use crate::proxy::Proxy;

/// Bytes, by claim, request and GPU.
#[derive(Default)]
pub struct Loans(BTreeMap<(ClaimUid, String, GpuUuid), u64>);

impl Loans {
    /// Asks only the nodes on which a share may borrow, and fails only if none of them answers.
    pub async fn read(
        connection: &Connection,
        client: &Client,
        ledgers: &[Ledger],
        node: Option<&str>,
    ) -> anyhow::Result<Self> {
        let lenders = Vec::from_iter(ledgers.iter().filter(|ledger| {
            let requests = ledger.spec.grants.values().flat_map(|it| &it.requests);
            (requests.flat_map(|it| it.gpus.values())).any(|it| it.max_memory.is_some())
        }));
        if lenders.is_empty() {
            return Ok(Self::default());
        }
        let installation = Installation::find(client).await?;
        let proxy = Proxy::new(connection, &installation.namespace).await?;
        let (token, plugins) = tokio::try_join!(proxy.token(), installation.plugins(node))?;
        let questions = lenders.iter().map(|it| (it.node(), NodeUsage::PATH.into()));
        let mut answers = proxy.ask(&plugins, &token, questions).await;
        if answers.iter().all(Result::is_err) {
            answers.swap_remove(0)?;
        }
        Ok(Self::new(answers.into_iter().flatten()))
    }

    pub fn new(usages: impl IntoIterator<Item = NodeUsage>) -> Self {
        let shares = usages.into_iter().flat_map(|usage| usage.shares);
        let loans = shares.filter_map(|it| {
            Some((
                (it.claim.uid, it.request, it.gpu),
                it.borrowed_memory_bytes?,
            ))
        });
        Self(loans.collect())
    }

    /// `None` unless the share may borrow, and its node has answered.
    pub fn of(&self, claim: &ClaimUid, request: &str, gpu: &GpuUuid) -> Option<u64> {
        self.0
            .get(&(claim.clone(), request.into(), gpu.clone()))
            .copied()
    }

    /// The sum on each GPU.
    pub fn by_gpu(&self) -> BTreeMap<&GpuUuid, u64> {
        let mut sums = BTreeMap::<_, u64>::new();
        for ((.., gpu), bytes) in &self.0 {
            let sum = sums.entry(gpu).or_default();
            *sum = sum.saturating_add(*bytes);
        }
        sums
    }
}

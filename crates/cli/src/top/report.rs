//! What `top` finds. `-o json` prints this as it is.

use aliquot_api::{GpuUuid, NodeUsage, ShareUsage, Use};
use serde::Serialize;

use crate::failure;
use crate::ledgers::Ledger;
use crate::share::bytes;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub gpus: Vec<Gpu>,
    pub shares: Vec<Share>,
    pub silent_nodes: Vec<Silence>,
    pub idle_after_seconds: u64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Gpu {
    pub node: String,
    pub index: u32,
    pub uuid: GpuUuid,
    pub bookable_memory_bytes: u64,
    /// What is granted to the claims that are prepared.
    pub granted: Use,
    /// `None` until it has been measured, and while the driver does not answer.
    pub used: Option<Use>,
    /// `None` unless one of its shares may borrow.
    pub borrowed_memory_bytes: Option<u64>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Share {
    pub node: String,
    /// `None` if the node no longer has the GPU.
    pub index: Option<u32>,
    #[serde(flatten)]
    pub usage: ShareUsage,
    pub idle: bool,
    /// A `memory` that would have held its peak.
    pub enough_memory_bytes: Option<u64>,
}

#[derive(Serialize)]
pub struct Silence {
    pub node: String,
    pub error: String,
}

impl Report {
    pub fn new<'a>(
        answers: impl Iterator<Item = (&'a Ledger, anyhow::Result<NodeUsage>)>,
        namespace: Option<&str>,
        idle_after_seconds: u64,
    ) -> Self {
        let mut report = Self {
            idle_after_seconds,
            ..Self::default()
        };
        for (ledger, answer) in answers {
            match answer {
                Ok(usage) => report.add(ledger, usage),
                Err(error) => report.silent_nodes.push(Silence {
                    node: ledger.node().into(),
                    error: failure::describe(&error),
                }),
            }
        }
        report
            .shares
            .retain(|share| namespace.is_none_or(|only| only == share.usage.claim.namespace));
        report.shares.sort_by(|a, b| a.order().cmp(&b.order()));
        report
    }

    fn add(&mut self, ledger: &Ledger, usage: NodeUsage) {
        self.gpus.extend(ledger.gpus().iter().map(|gpu| {
            let shares = usage.shares.iter().filter(|share| share.gpu == gpu.uuid);
            let granted = shares.clone().map(|share| share.granted);
            Gpu {
                node: ledger.node().into(),
                index: gpu.index,
                uuid: gpu.uuid.clone(),
                bookable_memory_bytes: bytes(gpu.bookable_memory),
                granted: Use {
                    memory_bytes: granted.clone().map(|granted| granted.memory_bytes).sum(),
                    compute_percent: granted
                        .filter_map(|granted| granted.compute_percent)
                        .reduce(u32::saturating_add),
                },
                used: usage.gpus.get(&gpu.uuid).copied(),
                borrowed_memory_bytes: (shares.filter_map(|share| share.borrowed_memory_bytes))
                    .reduce(u64::saturating_add),
            }
        }));
        self.shares
            .extend(usage.shares.into_iter().map(|usage| Share {
                node: ledger.node().into(),
                index: ledger.gpu(&usage.gpu).map(|gpu| gpu.index),
                idle: usage.idle_seconds >= Some(self.idle_after_seconds),
                enough_memory_bytes: enough(&usage),
                usage,
            }));
    }
}

/// The peak, rounded up to a size that a table shows exactly, but never above a size that has held it.
fn enough(usage: &ShareUsage) -> Option<u64> {
    let peak = usage.peak_memory_bytes.filter(|peak| *peak > 0)?;
    let step = if peak < 1 << 30 { 128 << 20 } else { 512 << 20 };
    let (rounded, granted) = (
        peak.checked_next_multiple_of(step)?,
        usage.granted.memory_bytes,
    );
    Some(if peak <= granted {
        rounded.min(granted)
    } else {
        rounded
    })
}

impl Share {
    fn order(&self) -> impl Ord + '_ {
        let ShareUsage {
            claim,
            request,
            pods,
            ..
        } = &self.usage;
        (&claim.namespace, pods, &claim.name, request, self.index)
    }
}

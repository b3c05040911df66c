//! What a node's GPUs are really doing. The plugin serves this; it is never stored.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{ClaimRef, GpuUuid};

/// The port on which both programs serve their probes and metrics.
pub const HTTP_PORT: u16 = 9410;

/// Carries a token through the API server's pod proxy, which removes `Authorization`. The token's
/// audience must be [`DRIVER`](crate::DRIVER), so that the node can use it nowhere else.
pub const TOKEN_HEADER: &str = "aliquot-token";

/// The ServiceAccount, in Aliquot's namespace, that may read the plugins' usage and checks.
pub const CLI_ACCOUNT: &str = "aliquot-cli";

/// The plugin's answer at [`NodeUsage::PATH`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeUsage {
    /// The GPUs that have been measured recently.
    pub gpus: BTreeMap<GpuUuid, Use>,
    /// One for each GPU of each prepared request.
    pub shares: Vec<ShareUsage>,
}

impl NodeUsage {
    pub const PATH: &str = "/usage";
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ShareUsage {
    pub claim: ClaimRef,
    pub request: String,
    /// The names of the pods on this node that use the claim.
    pub pods: Vec<String>,
    pub gpu: GpuUuid,
    pub granted: Use,
    /// `None` until it has been measured, and where the driver cannot tell.
    pub used: Option<Use>,
    /// The part of its memory that is above what it was granted. `None` unless it may borrow.
    pub borrowed_memory_bytes: Option<u64>,
    /// The most that it has held since it was prepared.
    pub peak_memory_bytes: Option<u64>,
    /// For how long it has been seen to do no work. `None` while nothing can tell.
    pub idle_seconds: Option<u64>,
    pub idle_timeout_seconds: Option<u32>,
}

/// An amount of one GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Use {
    pub memory_bytes: u64,
    /// `None` where none is granted, or where the driver cannot tell, as under MIG.
    pub compute_percent: Option<u32>,
}

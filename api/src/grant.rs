//! A grant: one claim's GPUs on one node, with every default and percentage already resolved.
//!
//! Grants are stored in ledgers, claims and checkpoints, so every later release must read them.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Bytes, ClaimUid, GpuUuid, MigPlacement, Mode, Percent, Sharing};

/// What one claim holds on a node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Grant {
    pub claim: ClaimRef,
    pub requests: Vec<GrantedRequest>,
    /// The ancestors of the claim's namespace when the grant was made. Their budgets go on paying
    /// for it while the tree of namespaces is broken.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ancestors: Vec<String>,
    /// The claim no longer needs the grant. The GPUs stay booked until the node has released them
    /// too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub releasing: bool,
    /// When the node should have released the GPUs, in seconds since the epoch. After that, no pod
    /// that can preempt waits for them.
    #[serde(default, rename = "releaseBy", skip_serializing_if = "Option::is_none")]
    pub release_by: Option<i64>,
    /// Present while it is being resized. Its request then books the larger of the two sizes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resize: Option<Box<Resize>>,
}

/// A change of a grant's size that is under way.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Resize {
    pub from: BTreeMap<GpuUuid, Booking>,
    pub to: BTreeMap<GpuUuid, Booking>,
    /// What the node's answer is to name. Until there is one, the room is only booked, and `to` is
    /// the same as `from`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i64>")]
    pub attempt: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ClaimRef {
    pub namespace: String,
    pub name: String,
    pub uid: ClaimUid,
}

impl fmt::Display for ClaimRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// What one of a claim's requests holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct GrantedRequest {
    /// `request`, or `request/alternative` for one of a `firstAvailable` list.
    pub name: String,
    /// Its DeviceClass.
    #[serde(default)]
    pub class: String,
    /// The request has admin access: it sees its GPUs whoever else uses them, and books nothing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub admin: bool,
    /// The UID of the pod's controller. Its replicas prefer different GPUs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<String>,
    /// No other request may use these GPUs.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub whole: bool,
    /// The claim or its class chose whether it has managed memory, so the cluster's default did not
    /// apply.
    #[serde(
        default,
        rename = "setsManagedMemory",
        skip_serializing_if = "std::ops::Not::not"
    )]
    pub sets_managed_memory: bool,
    /// Once it has been idle for this long, its pods give way to any pod that waits.
    #[serde(
        default,
        rename = "idleTimeoutSeconds",
        skip_serializing_if = "Option::is_none"
    )]
    #[schemars(with = "Option<i64>")]
    pub idle_timeout_seconds: Option<u32>,
    pub sharing: Sharing,
    /// By UUID, which is also the order in which MPS clients number them.
    pub gpus: BTreeMap<GpuUuid, Booking>,
}

/// What a request holds of one GPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Booking {
    /// Real memory. With managed memory, it bounds only what cannot page.
    pub memory: Bytes,
    /// The most that it may use while the GPU has room. What is above `memory` is borrowed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_memory: Option<Bytes>,
    /// The GPU's bookable memory, of which budgets count `memory` as a part.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bookable: Option<Bytes>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compute: Option<Percent>,
    /// Under MPS, the most that one process may allocate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub process_memory_limit: Option<Bytes>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub managed: Option<ManagedBooking>,
    /// The MIG instance that it has to itself. `memory` and `compute` are then its profile's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mig: Option<MigPlacement>,
}

/// What a request with managed memory may use of one GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ManagedBooking {
    /// All of its memory, whether on the GPU or paged out.
    pub memory: Bytes,
    #[schemars(with = "i64")]
    pub quantum_seconds: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MpsClient {
    pub audience: Audience,
    /// The most of a GPU's threads that one process may use.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub thread_percentage: Option<Percent>,
    /// What this request adds to the size of its containers' `/dev/shm`.
    pub shm_size: Bytes,
    /// The pod states no user, so its processes may run as any user that the daemon admits.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub any_user: bool,
}

/// Whom an MPS daemon serves. Its clients share each other's faults.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Audience {
    /// `cluster`, `namespace/<name>` or `claim/<uid>`.
    pub scope: String,
    /// The clients' UID. A multi-user daemon has none. Root's daemon admits other users too, where
    /// the driver allows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i64>")]
    pub user: Option<u32>,
    /// The daemon runs as root, and its claims forbid it to admit other users.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub root_only: bool,
}

/// The request in a name that is `request` or `request/alternative`.
pub fn request_of(name: &str) -> &str {
    name.split_once('/').map_or(name, |(request, _)| request)
}

/// Whether an entry in the `requests` of a config or a constraint stands for the request `name`.
/// A request's own name stands for all its alternatives.
pub fn names_request(entry: &str, name: &str) -> bool {
    entry == name || entry == request_of(name)
}

impl GrantedRequest {
    /// The name by which containers ask for it.
    pub fn request_name(&self) -> &str {
        request_of(&self.name)
    }

    pub fn is_managed(&self) -> bool {
        self.gpus.values().any(|booking| booking.managed.is_some())
    }

    pub fn is_mig(&self) -> bool {
        self.gpus.values().any(|booking| booking.mig.is_some())
    }

    /// Whether the cluster's default decided if it has managed memory.
    pub fn follows_managed_default(&self) -> bool {
        let is_time_sliced = matches!(self.sharing, Sharing::TimeSlicing { .. });
        is_time_sliced && !self.whole && !self.is_mig() && !self.admin && !self.sets_managed_memory
    }

    /// The mode that the request needs its GPUs in.
    pub fn mode(&self) -> Mode {
        self.mode_with(|client| (client.audience.clone(), self.gpus.keys().cloned().collect()))
    }

    /// [`Self::mode`], for a caller that identifies MPS daemons in its own way.
    pub fn mode_with<Mps, Mig: Default>(
        &self,
        daemon: impl FnOnce(&MpsClient) -> Mps,
    ) -> Mode<Mps, Mig> {
        match &self.sharing {
            _ if self.whole => Mode::Whole,
            _ if self.is_mig() => Mode::Mig(Mig::default()),
            Sharing::TimeSlicing { interval } if self.is_managed() => Mode::Managed(*interval),
            Sharing::TimeSlicing { interval } => Mode::TimeSliced(*interval),
            Sharing::Mps(client) => Mode::Mps(daemon(client)),
        }
    }
}

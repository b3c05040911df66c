use std::collections::BTreeMap;

use aliquot_api::{Bytes, ClaimRef, ClaimUid, GpuUuid, Grant, GrantId, Inventory, MigPlacement};
use tokio::time::Instant;

use crate::checkpoint::{OriginalSettings, Setup, SetupSpec};
use crate::cluster::events::Event;
use crate::driver::Refusal;
use crate::error::Error;

/// Everything outside the checkpoint that the node reads or changes.
///
/// Each change looks at the real state first, so it can run twice, or again after a reboot.
pub trait Machine {
    async fn live_grant(&self, claim: &ClaimUid) -> Result<(GrantId, Grant), Error>;

    /// Fails while the NVIDIA driver is absent, or too incomplete for any GPU.
    fn inventory(&self) -> Result<Inventory, Error>;

    /// Fails if a process that no claim accounts for runs on one of the GPUs.
    async fn check_vacant(&self, gpus: Vec<GpuUuid>) -> Result<(), Error>;

    async fn instances(&self, gpu: &GpuUuid) -> Result<Vec<MigPlacement>, Error>;

    /// Makes the inventory say that these GPUs refuse changes.
    fn set_refusals(&self, refusals: BTreeMap<GpuUuid, Refusal>);

    /// The settings that `spec` would change, as they are now.
    async fn observe(&self, spec: &SetupSpec)
    -> Result<BTreeMap<GpuUuid, OriginalSettings>, Error>;

    /// Changes the settings and starts the daemon, if there is one, without waiting for it.
    async fn apply(&self, id: &str, spec: &SetupSpec, shm_size: Bytes) -> Result<(), Error>;

    async fn wait_until_ready(&self, id: &str, deadline: Instant) -> Result<(), Error>;

    /// Returns once a daemon is not serving its clients, with the reason.
    async fn failure(&self, id: &str) -> String;

    /// Records the event on the pods that use `claims`.
    fn record_event(&self, claims: &[ClaimRef], event: Event);

    /// Restarts an idle daemon without its clients' files. Returns whether that worked.
    async fn reset(&self, id: &str) -> bool;

    /// Makes a daemon's `/dev/shm` smaller, if it can.
    async fn shrink(&self, id: &str, shm_size: Bytes);

    async fn undo(&self, id: &str, setup: &Setup) -> Result<(), Error>;

    /// Writes the grant's CDI spec and limits. `daemons` has the ID of each request's daemon, if any.
    async fn publish(&self, grant: &Grant, daemons: &[Option<String>]) -> Result<(), Error>;

    /// Gives the claim's running processes the grant's limits, if the claim is published. If that
    /// fails, some of its GPUs may have the new limits.
    async fn resize(&self, grant: &Grant) -> Result<(), Error>;

    async fn unpublish(&self, claim: &ClaimUid) -> Result<(), Error>;
}

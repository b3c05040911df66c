//! What the checkpoint holds: the node's claims, and the setups that were made for them.
//!
//! Every change is written here before it is made. Later releases must be able to read this file.

use std::collections::BTreeMap;
use std::ops::Not;

use aliquot_api::{
    Bytes, ClaimUid, GpuUuid, Grant, GrantId, GrantedRequest, Interval, MigPlacement, ResizeAnswer,
    Sharing,
};
use aliquot_gpu::ComputeMode;
use serde::{Deserialize, Serialize};

use super::spec::SetupSpec;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub claims: BTreeMap<ClaimUid, Claim>,
    /// The setups by their IDs. No two [overlap](SetupSpec::overlaps).
    pub setups: BTreeMap<String, Setup>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Claim {
    pub grant_id: GrantId,
    pub grant: Grant,
    pub phase: Phase,
    /// The last answer to a resize, which must not change once the controller may have read it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resized: Option<ResizeAnswer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// No container can be using the claim yet.
    Preparing,
    Prepared,
}

/// A change to some GPUs, which may be only partly made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    #[serde(rename = "need")]
    pub spec: SetupSpec,
    #[serde(rename = "found")]
    pub original: BTreeMap<GpuUuid, OriginalSettings>,
    /// The setup may be partly undone, so nothing can use it again.
    pub undoing: bool,
    /// The daemon still has its last claims' files and state, so no other claim can use it yet.
    #[serde(rename = "soiled", default, skip_serializing_if = "Not::not")]
    pub needs_reset: bool,
}

/// A GPU's settings before a setup. A setting that the setup leaves alone is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OriginalSettings {
    pub compute_mode: Option<ComputeMode>,
    pub interval: Option<Interval>,
    pub mig_mode: Option<bool>,
    /// The setup's MIG instance was not there before, so the plugin may destroy it.
    #[serde(default)]
    pub no_instance: bool,
}

impl Checkpoint {
    pub fn grants(&self) -> impl Iterator<Item = &Grant> {
        self.claims.values().map(|claim| &claim.grant)
    }

    pub fn requests(&self) -> impl Iterator<Item = &GrantedRequest> {
        self.grants().flat_map(|grant| &grant.requests)
    }

    /// The claims that containers may be using.
    pub fn prepared(&self) -> impl Iterator<Item = &Claim> {
        self.claims
            .values()
            .filter(|claim| claim.phase == Phase::Prepared)
    }

    pub fn prepared_instances(&self) -> Vec<(ClaimUid, GpuUuid, MigPlacement)> {
        let held = self.prepared().flat_map(|Claim { grant, .. }| {
            instances(grant).map(|(gpu, at)| (grant.claim.uid.clone(), gpu.clone(), at.clone()))
        });
        held.collect()
    }

    /// The ID of the setup that has this spec, unless that is being undone.
    pub fn setup_for(&self, spec: &SetupSpec) -> Option<String> {
        let mut setups = self.setups.iter();
        let (id, _) = setups.find(|(_, setup)| setup.spec == *spec && !setup.undoing)?;
        Some(id.clone())
    }

    /// Whether a claim uses the setup for `spec`, or another setup depends on it.
    pub fn is_used(&self, spec: &SetupSpec) -> bool {
        let mut setups = self.setups.values();
        self.users(spec).next().is_some() || setups.any(|setup| setup.spec.depends_on(spec))
    }

    /// Removes a claim, and marks each daemon or instance that only it used to be reset or undone.
    pub fn remove_claim(&mut self, uid: &ClaimUid) {
        let claim = self.claims.remove(uid);
        let requests = claim.iter().flat_map(|claim| &claim.grant.requests);
        let specs = requests.flat_map(SetupSpec::of);
        let left: Vec<_> = specs.filter(|spec| !self.is_used(spec)).collect();
        for setup in (self.setups.values_mut()).filter(|setup| left.contains(&setup.spec)) {
            match setup.spec {
                SetupSpec::Mps(_) if setup.spec.is_worth_keeping() => setup.needs_reset = true,
                SetupSpec::Mps(_) | SetupSpec::Instance { .. } => setup.undoing = true,
                SetupSpec::TimeSlicing { .. } | SetupSpec::MigMode { .. } => {}
            }
        }
    }

    /// Whether any claim or setup is on the GPU.
    pub fn accounts_for(&self, gpu: &GpuUuid) -> bool {
        self.requests().any(|it| it.gpus.contains_key(gpu))
            || self.setups.values().any(|it| it.original.contains_key(gpu))
    }

    /// Whether the instance is Aliquot's own, rather than an admin's.
    pub fn created(&self, gpu: &GpuUuid, instance: &MigPlacement) -> bool {
        self.setups.values().any(|setup| {
            matches!(&setup.spec, SetupSpec::Instance { at, .. } if at == instance)
                && setup.original.get(gpu).is_some_and(|it| it.no_instance)
        })
    }

    /// The size of `/dev/shm` that a daemon's claims ask for together.
    pub fn shm_size(&self, spec: &SetupSpec) -> Bytes {
        let sizes = self.users(spec).map(|request| match &request.sharing {
            Sharing::Mps(client) => client.shm_size,
            Sharing::TimeSlicing { .. } => Bytes::ZERO,
        });
        sizes.sum()
    }

    fn users(&self, spec: &SetupSpec) -> impl Iterator<Item = &GrantedRequest> {
        self.requests().filter(|request| spec.serves(request))
    }
}

pub fn instances(grant: &Grant) -> impl Iterator<Item = (&GpuUuid, &MigPlacement)> {
    let bookings = grant.requests.iter().flat_map(|request| &request.gpus);
    bookings.filter_map(|(gpu, booking)| Some((gpu, booking.mig.as_ref()?)))
}

//! The node's own record: the claims that it holds and the changes that it has made.
//!
//! Every change is written here before it is made. Later releases must be able to read this file.

use std::collections::BTreeMap;

use aliquot_api::{
    Bytes, ClaimUid, GpuUuid, Grant, GrantId, GrantedRequest, Interval, MigPlacement, Sharing,
};
use aliquot_gpu::ComputeMode;
use serde::{Deserialize, Serialize};

use crate::need::Need;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub claims: BTreeMap<ClaimUid, Claim>,
    /// By ID. No two [overlap](Need::overlaps).
    pub setups: BTreeMap<String, Setup>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Claim {
    pub grant_id: GrantId,
    pub grant: Grant,
    pub phase: Phase,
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
    pub need: Need,
    pub found: BTreeMap<GpuUuid, Found>,
    /// It may be partly undone, so nothing can use it again.
    pub undoing: bool,
    /// Its daemon still has what its last claims left, so no other can use it yet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub soiled: bool,
}

/// A GPU's settings before a setup. One that the setup leaves alone is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Found {
    pub compute_mode: Option<ComputeMode>,
    pub interval: Option<Interval>,
    pub mig_mode: Option<bool>,
    /// The setup's MIG instance was not there, so it is ours to destroy.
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

    /// Whether a claim has the need, or another setup rests on it.
    pub fn is_used(&self, need: &Need) -> bool {
        self.users(need).next().is_some()
            || self.setups.values().any(|setup| setup.need.rests_on(need))
    }

    /// Removes a claim. No later one gets a daemon or an instance just as this one leaves it.
    pub fn remove_claim(&mut self, uid: &ClaimUid) {
        let claim = self.claims.remove(uid);
        let requests = claim.iter().flat_map(|claim| &claim.grant.requests);
        let needs = requests.flat_map(Need::of);
        let left: Vec<_> = needs.filter(|need| !self.is_used(need)).collect();
        for setup in (self.setups.values_mut()).filter(|setup| left.contains(&setup.need)) {
            match setup.need {
                Need::Mps(_) if setup.need.is_worth_keeping() => setup.soiled = true,
                Need::Mps(_) | Need::Instance { .. } => setup.undoing = true,
                Need::TimeSlicing { .. } | Need::MigMode { .. } => {}
            }
        }
    }

    /// Whether any claim or setup is on the GPU.
    pub fn accounts_for(&self, gpu: &GpuUuid) -> bool {
        self.requests()
            .any(|request| request.gpus.contains_key(gpu))
            || self
                .setups
                .values()
                .any(|setup| setup.found.contains_key(gpu))
    }

    /// Whether the instance is Aliquot's own, rather than an admin's.
    pub fn made(&self, gpu: &GpuUuid, instance: &MigPlacement) -> bool {
        self.setups.values().any(|setup| {
            matches!(&setup.need, Need::Instance { at, .. } if at == instance)
                && setup.found.get(gpu).is_some_and(|found| found.no_instance)
        })
    }

    /// The size of `/dev/shm` that a daemon's claims ask for together.
    pub fn shm_size(&self, need: &Need) -> Bytes {
        let sizes = self.users(need).map(|request| match &request.sharing {
            Sharing::Mps(client) => client.shm_size,
            Sharing::TimeSlicing { .. } => Bytes::ZERO,
        });
        sizes.sum()
    }

    fn users(&self, need: &Need) -> impl Iterator<Item = &GrantedRequest> {
        self.requests()
            .filter(|request| Need::of(request).contains(need))
    }
}

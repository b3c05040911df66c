//! One GPU of one prepared request, which is what the monitor measures.

use std::collections::BTreeMap;

use aliquot_api::{Booking, ClaimRef, GpuUuid, GrantId, GrantedRequest};

use crate::checkpoint::{Checkpoint, Claim};
use crate::cluster::pods::Pod;

/// The grant's ID, the request's place in the grant, and the GPU.
pub type ShareId = (GrantId, usize, GpuUuid);

pub struct Share<'a> {
    pub grant: &'a GrantId,
    pub claim: &'a ClaimRef,
    /// The request's place in the grant.
    pub index: usize,
    pub request: &'a GrantedRequest,
    pub gpu: &'a GpuUuid,
    pub booking: &'a Booking,
}

impl<'a> Share<'a> {
    pub fn all(checkpoint: &'a Checkpoint) -> impl Iterator<Item = Self> {
        checkpoint.prepared().flat_map(Self::of)
    }

    /// A request with admin access has none.
    pub fn of(claim: &'a Claim) -> impl Iterator<Item = Self> {
        let requests = claim.grant.requests.iter().enumerate();
        let requests = requests.filter(|(_, request)| !request.admin);
        requests.flat_map(move |(index, request)| {
            request.gpus.iter().map(move |(gpu, booking)| Self {
                grant: &claim.grant_id,
                claim: &claim.grant.claim,
                index,
                request,
                gpu,
                booking,
            })
        })
    }

    pub fn id(&self) -> ShareId {
        (self.grant.clone(), self.index, self.gpu.clone())
    }

    pub fn users<'p>(&self, pods: &'p BTreeMap<String, Pod>) -> Vec<&'p Pod> {
        let mut pods: Vec<_> = pods.values().filter(|pod| pod.uses(self.claim)).collect();
        pods.sort_by_key(|pod| &pod.name);
        pods
    }
}
